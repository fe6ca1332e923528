import signal
from pathlib import Path

import pytest
import torch

from tests.cli.tiny_checkpoint import save_tiny_checkpoint

# A shell has its background jobs ignore Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"))


def may_hold_gpu_tests(path):
    return any(path.is_relative_to(Path(__file__).parent / name) for name in ("cuda", "diagnostics", "distributed"))


def pytest_ignore_collect(collection_path, config):
    """A machine with a card need not have the packages that the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.is_file() and not may_hold_gpu_tests(collection_path):
        return True
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            assert may_hold_gpu_tests(item.path), f"`pytest -m gpu` would miss {item.nodeid}"
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason="needs a CUDA card, and torch sees none"))
