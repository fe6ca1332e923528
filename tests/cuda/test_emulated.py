"""The CUDA sources in the emulator. This shows their logic; it is no run on a card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_paged.ops.interface import KVBlocks
from tests.cuda.cuda_contract import AttentionCorners, CudaContract
from tests.cuda.emulation import Card
from tests.ops.kernel_contract import random_norm
from tests.ops.paged_case import PagedCase, randn

pytestmark = pytest.mark.cuda_emulated


@pytest.fixture
def device():
    return torch.device("cpu")


class TestAmpere(CudaContract):
    @pytest.fixture
    def ops(self, emulated_ops):
        return emulated_ops.on(Card.SM80)

    @pytest.fixture
    def capture(self, ops):
        return ops.capture


class TestOtherCards(AttentionCorners):
    @pytest.fixture(params=[Card.SM75, Card.SM90_LARGE], ids=lambda card: card.name)
    def ops(self, emulated_ops, request):
        return emulated_ops.on(request.param)


@pytest.mark.parametrize(
    ("card", "dtype", "head_dim", "expected"),
    [
        *((Card.SM80, torch.bfloat16, head_dim, True) for head_dim in (64, 80, 96, 128)),
        (Card.SM80, torch.float16, 64, True),
        (Card.SM80, torch.float16, 72, False),
        (Card.SM80, torch.float32, 64, False),
        (Card.SM75, torch.float16, 64, True),
        (Card.SM75, torch.bfloat16, 64, False),
        (Card.SM90_FROM_SM75_PTX, torch.bfloat16, 64, False),
    ],
)
def test_tensor_cores_serve_where_they_can(emulated_ops, device, card, dtype, head_dim, expected):
    ops = emulated_ops.on(card)
    case = PagedCase(ops, device, dtype, head_dim=head_dim)
    assert bool(ops.count("mma_instructions", lambda: case.step(a=20))) == expected
    assert bool(ops.count("mma_instructions", lambda: case.step(a=1))) == expected


def test_all_block_copies_take_one_launch(emulated_ops):
    blocks = KVBlocks([torch.zeros(4, 2, 1, 2, 8) for _ in range(3)])
    pairs = torch.tensor([[0, 1], [2, 3]], dtype=torch.int32)
    assert emulated_ops.count("launches", lambda: emulated_ops.copy_blocks(blocks, pairs)) == 1


def test_rowwise_operations_take_one_launch_each(emulated_ops):
    """Torch stands in for them on unusual inputs, and would pass the contract too."""
    ops, rows, norm = emulated_ops, randn(2, 64), random_norm(64, torch.float32, True)
    assert ops.count("launches", lambda: ops.norm(rows, norm)) == 1
    assert ops.count("launches", lambda: ops.add_norm(rows, rows, norm)) == 1
    assert ops.count("launches", lambda: ops.silu_mul(rows, rows)) == 1


def test_a_refused_launch_raises(emulated_ops):
    more_layers_than_a_grid_has_rows = KVBlocks([torch.zeros(2, 2, 1, 1, 8)] * 65536)
    with pytest.raises(RuntimeError, match="CUDA failed in copy_blocks: invalid grid"):
        emulated_ops.copy_blocks(more_layers_than_a_grid_has_rows, torch.tensor([[0, 1]], dtype=torch.int32))


def test_threads_launch_on_their_own_cards(emulated_ops, device):
    def run(card):
        PagedCase(emulated_ops.on(card), device, torch.bfloat16, head_dim=64).step(a=20, b=1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, Card))
