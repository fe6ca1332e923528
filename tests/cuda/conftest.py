import pytest
import torch

from hf_paged.ops.cuda import CudaOps
from tests.cuda.emulation import EmulatedOps
from tests.cuda.stand_in import stand_in_card


@pytest.fixture(scope="session")
def emulated_ops():
    """`CudaOps` on CPU tensors, running the CUDA sources in the emulator."""
    return EmulatedOps()


@pytest.fixture
def card():
    """A stand-in for `cuda:0`, with its counts."""
    with stand_in_card() as card:
        yield card


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.cuda_emulated), pytest.param("real", marks=pytest.mark.gpu)]
)
def any_ops(request):
    """The backend and its device: in the emulator, and then on a real card."""
    if request.param == "real":
        return CudaOps(), torch.device("cuda", 0)
    return request.getfixturevalue("emulated_ops"), torch.device("cpu")
