import pytest

from tests.cuda.emulation import EmulatedOps


@pytest.fixture(scope="session")
def emulated_ops():
    """`CudaOps` on CPU tensors, running the CUDA sources in the emulator."""
    return EmulatedOps()
