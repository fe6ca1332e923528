"""The CUDA sources in the emulator. This shows their logic; it is no run on a card."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

from hf_paged.ops.operands import KVBlocks, Linear
from hf_paged.ops.selfcheck import HeadShape, find_mismatch
from tests.cuda.cuda_contract import AttentionCorners, CudaContract
from tests.cuda.emulation import Card
from tests.cuda.layer_contract import FewRowsCorners
from tests.cuda.quantized_contract import Int8Case, QuantizedCorners, every_scheme, quantized_linear
from tests.ops.described_layers import FAMILIES, Model, random_layers
from tests.ops.kernel_contract import WEIGHT_LAYOUTS, both_paths, dense_linear, random_norm
from tests.ops.paged_case import PagedCase, assert_close, randn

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


class TestTuring(FewRowsCorners, QuantizedCorners):
    @pytest.fixture
    def ops(self, emulated_ops):
        return emulated_ops.on(Card.SM75)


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


def test_tensor_cores_serve_wide_keys(emulated_ops, device):
    case = PagedCase(emulated_ops, device, torch.bfloat16, heads=1, kv_heads=1, head_dim=192, value_dim=128)
    assert emulated_ops.count("mma_instructions", lambda: case.step(a=1))


@pytest.mark.parametrize("span", [{"window": 60}, {"chunk": 64}], ids=["window", "chunk"])
@pytest.mark.parametrize("num_queries", [1, 20])
def test_work_does_not_grow_behind_a_window(emulated_ops, device, span, num_queries):
    def count(counter, context_len):
        case = PagedCase(emulated_ops, device, torch.float16, heads=1, kv_heads=1, head_dim=64, num_slots=1100, **span)
        case.fill("a", context_len)
        return emulated_ops.count(counter, lambda: case.step(a=num_queries))

    assert count("mma_instructions", 1024) == count("mma_instructions", 64)
    assert count("launches", 1024) == 2  # The write and one pass, with no splits to merge.


@both_paths
def test_every_kernel_passes_the_first_use_check(emulated_ops, device, dtype, head_dim):
    assert find_mismatch(emulated_ops, device, dtype, 16, [HeadShape(1, 1, head_dim, head_dim)]) is None


@pytest.mark.parametrize(
    ("card", "dtype", "layout", "counts", "num_launches", "is_grouped_by_torch"),
    [
        (Card.SM90_LARGE, torch.bfloat16, "plain", [2, 0, 10], 1, False),
        (Card.SM90_LARGE, torch.bfloat16, "plain", [3, 0, 10], 0, True),
        (Card.SM90_LARGE, torch.bfloat16, "transposed", [0, 13, 0], 0, True),
        (Card.SM90_LARGE, torch.bfloat16, "sliced", [3, 9, 1], 0, True),
        # These loop over the experts, and our matmul for few rows takes each that has dense rows of weights.
        (Card.SM90_LARGE, torch.bfloat16, "transposed-sliced", [3, 0, 10], 0, False),
        (Card.SM90_LARGE, torch.float16, "plain", [3, 0, 10], 2, False),
        (Card.SM80, torch.bfloat16, "plain", [3, 0, 10], 2, False),
    ],
)
def test_which_matmul_serves_the_experts(
    emulated_ops, monkeypatch, card, dtype, layout, counts, num_launches, is_grouped_by_torch
):
    ops, hidden = emulated_ops.on(card), randn(sum(counts), 16, dtype=dtype)
    weight, bias = randn(3, 24, 16, dtype=dtype, seed=1, scale=0.25), randn(3, 24, dtype=dtype, seed=2, scale=0.5)
    experts, starts = Linear(WEIGHT_LAYOUTS[layout](weight), bias), torch.tensor([0, *counts]).cumsum(0).int()
    grouped_mm = Mock(wraps=functional.grouped_mm)
    monkeypatch.setattr(functional, "grouped_mm", grouped_mm)

    def multiply():
        right = torch.cat(list(map(dense_linear, hidden.split(counts), map(Linear, weight, bias))))
        assert_close(ops.grouped_linear(hidden, starts, experts), right, dtype)

    assert ops.count("launches", multiply) == num_launches
    assert grouped_mm.called == is_grouped_by_torch


@every_scheme
@pytest.mark.parametrize(("rows", "uses_tensor_cores"), [(1, True), (32, True), (33, False)])
@pytest.mark.parametrize("autocasts", [False, True])
def test_quantized_weights_take_one_launch(emulated_ops, device, scheme, rows, uses_tensor_cores, autocasts):
    """Torch would pass the contract too. With many rows the launch expands the weights."""
    ops, dtype = emulated_ops, torch.float32 if autocasts else torch.bfloat16
    hidden, linear = randn(rows, 96, dtype=dtype), quantized_linear(scheme, (8, 96), dtype, device)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
        for multiply in ops.bind_linear(linear), ops.bind_logits(linear):
            assert ops.count("launches", partial(multiply, hidden)) == 1
            assert bool(ops.count("mma_instructions", partial(multiply, hidden))) == uses_tensor_cores


def test_quantized_experts_take_one_launch(emulated_ops, device):
    experts, starts = quantized_linear("int4-groups", (3, 8, 32), torch.float32, device), torch.arange(4).int()
    assert emulated_ops.count("launches", lambda: emulated_ops.grouped_linear(randn(3, 32), starts, experts)) == 1


@pytest.mark.parametrize(("head_dim", "expected"), [(64, True), (128, True), (80, False)])
def test_tensor_cores_serve_an_int8_cache(emulated_ops, device, head_dim, expected):
    case = Int8Case(emulated_ops, device, torch.bfloat16, head_dim=head_dim)
    assert bool(emulated_ops.count("mma_instructions", lambda: case.step(a=1))) == expected


def test_all_block_copies_take_one_launch(emulated_ops):
    blocks = KVBlocks([torch.zeros(4, heads, 2, 16) for heads in (1, 3, 1)], [8] * 3)
    pairs = torch.tensor([[0, 1], [2, 3]], dtype=torch.int32)
    assert emulated_ops.count("launches", lambda: emulated_ops.copy_blocks(blocks, pairs)) == 1


def test_rowwise_operations_take_one_launch_each(emulated_ops):
    """Torch stands in for them on unusual inputs, and would pass the contract too."""
    ops, rows, norm = emulated_ops, randn(2, 64), random_norm(64, torch.float32, True)
    assert ops.count("launches", lambda: ops.norm(rows, norm)) == 1
    assert ops.count("launches", lambda: ops.add_norm(rows, rows, norm)) == 1
    assert ops.count("launches", lambda: ops.activate(rows, "silu", rows)) == 1
    assert ops.count("launches", lambda: ops.activate(rows, "gelu")) == 1


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "opt"])
def test_a_layer_of_few_rows_takes_nine_launches(emulated_ops, family):
    """Torch multiplies nothing, and makes the last layer's sum alone."""
    shapes = FAMILIES[family]
    model = Model(emulated_ops.layer_stack(random_layers(shapes, torch.bfloat16)), shapes, torch.bfloat16)
    model.step({0: range(2)})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        launches = emulated_ops.count("launches", lambda: model.step({0: range(2, 3)}))
    calls = [event.name for event in profile.events()]
    assert launches == (10 if family == "opt" else 9) * len(shapes)  # Only a gate's activation joins its matmul.
    assert (calls.count("aten::linear"), calls.count("aten::add")) == (0, 1)


def test_a_refused_launch_raises(emulated_ops):
    ops = emulated_ops.on(Card.SM80)
    ops._stream = lambda device: (int(Card.SM80), 99)
    with pytest.raises(RuntimeError, match="CUDA failed in activate: the stream is not the current device's"):
        ops.activate(randn(1, 8), "relu")


def test_threads_launch_on_their_own_cards(emulated_ops, device):
    def run(card):
        PagedCase(emulated_ops.on(card), device, torch.bfloat16, head_dim=64).step(a=20, b=1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [*Card, *Card]))  # Twice, since the first look at a card makes it current.
