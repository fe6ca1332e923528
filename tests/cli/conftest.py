import pytest

from tests.cli.tiny_checkpoint import save_tiny_checkpoint


@pytest.fixture(scope="session")
def chat_model(checkpoint):
    return checkpoint


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """An OPT with no chat template."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("base_model"), "opt", chat_template=None)
