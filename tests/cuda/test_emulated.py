import pytest
import torch

from tests.ops.kernel_contract import KernelContract


class TestEmulated(KernelContract):
    orders_ties = False

    @pytest.fixture
    def ops(self, emulated_ops):
        return emulated_ops

    @pytest.fixture
    def device(self):
        return torch.device("cpu")
