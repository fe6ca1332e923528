import pytest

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
