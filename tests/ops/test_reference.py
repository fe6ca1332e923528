import pytest
import torch

from hf_paged.ops.reference import ReferenceOps
from tests.ops.kernel_contract import KernelContract


class TestReference(KernelContract):
    orders_ties = False

    @pytest.fixture
    def ops(self):
        return ReferenceOps()

    @pytest.fixture
    def device(self):
        return torch.device("cpu")
