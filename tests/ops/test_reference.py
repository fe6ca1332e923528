import pytest
import torch

from hf_paged.ops.reference import ReferenceOps
from hf_paged.ops.selection import select_ops
from hf_paged.ops.selfcheck import HeadShape, find_mismatch
from tests.ops.kernel_contract import KernelContract, every_dtype


class TestReference(KernelContract):
    orders_ties = False

    @pytest.fixture
    def ops(self):
        return ReferenceOps()

    @pytest.fixture
    def device(self):
        return torch.device("cpu")


@every_dtype
@pytest.mark.parametrize("shapes", [[], [HeadShape(2, 1, 24, 16), HeadShape(1, 1, 8, 8)]], ids=["none", "two"])
def test_the_reference_passes_the_first_use_check(dtype, shapes):
    assert find_mismatch(ReferenceOps(), torch.device("cpu"), dtype, 16, shapes) is None


def test_a_device_without_kernels_gets_the_reference():
    with pytest.warns(UserWarning, match="no kernels for a model on meta"):
        assert select_ops("auto", {torch.device("meta")}, torch.float32, 16, []).name == "reference"
