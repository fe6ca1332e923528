import huggingface_hub.constants
import pytest

from tests.server.byte_model import byte_model, save_byte_model
from tests.server.live import serving


@pytest.fixture(autouse=True)
def _hub_client_may_reach_loopback(monkeypatch):
    """HF_HUB_OFFLINE makes `InferenceClient` refuse every URL, that of a test's own server too."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)


@pytest.fixture(scope="package")
def stock():
    return byte_model()


@pytest.fixture(scope="package")
def server():
    with serving(byte_model(), model_id="tiny", max_best_of=4) as client:
        yield client


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("byte_model"))
