import pytest
import torch

from tests.ops.cpu_builds import BUILDS, ops_for


@pytest.fixture(params=BUILDS)
def ops(request):
    """Each build of the CPU kernels."""
    return ops_for(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
