"""The shared contract, and the shapes at which the CPU kernels change their tiling."""

import itertools
import math

import pytest
import torch

from hf_paged.ops.operands import Linear, Norm, StateBatch
from hf_paged.ops.reference import ReferenceOps
from tests.ops.kernel_contract import WEIGHT_LAYOUTS, KernelContract, dense_linear, every_dtype, random_linear
from tests.ops.paged_case import PagedCase, assert_close, make_batch, randn

CPU = torch.device("cpu")


class TestCpu(KernelContract):
    @pytest.fixture
    def device(self):
        return CPU


@every_dtype
@pytest.mark.parametrize(
    ("layout", "out_features", "in_features"),
    [
        ("plain", 1100, 40), ("plain", 21, 67), ("plain", 8, 4100), ("plain", 358, 3720), ("sliced", 600, 72),
        ("plain", 1096, 40), ("plain", 360, 5208), ("sliced", 296, 2600),
        ("transposed", 4200, 24), ("transposed", 21, 67), ("transposed-sliced", 358, 330),
    ],
)  # fmt: skip
def test_a_product_does_not_depend_on_the_other_rows_or_the_threads(
    ops, set_threads, dtype, layout, out_features, in_features
):
    hidden = randn(301, in_features, dtype=dtype)
    linear = random_linear(out_features, in_features, dtype, bias=True)
    linear = linear._replace(weight=WEIGHT_LAYOUTS[layout](linear.weight))
    together = ops.logits(hidden, linear)
    assert_close(together, dense_linear(hidden, linear), torch.float32)
    assert torch.equal(ops.linear(hidden[:2], linear), together[:2].to(dtype))
    for rows in (*range(1, 15), 26, 50):
        set_threads(1 + rows % 3)
        assert torch.equal(ops.logits(hidden[-rows:], linear), together[-rows:])


@every_dtype
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_a_grouped_product_is_each_expert_s_own(ops, set_threads, dtype, layout):
    counts = 0, 1, 301, 0, 5, 2, 13
    hidden, weights = (
        randn(sum(counts), 72, dtype=dtype),
        WEIGHT_LAYOUTS[layout](randn(7, 300, 72, dtype=dtype, seed=1)),
    )
    alone = [ops.linear(rows, Linear(weight, None)) for rows, weight in zip(hidden.split(counts), weights, strict=True)]
    for num_threads in (1, 5):
        set_threads(num_threads)
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        assert torch.equal(ops.grouped_linear(hidden, starts, Linear(weights, None)), torch.cat(alone))


@pytest.mark.parametrize("layout", WEIGHT_LAYOUTS)
def test_nan_stays_in_its_row_and_feature(ops, layout):
    hidden, weight = randn(7, 21, dtype=torch.bfloat16), randn(11, 21, dtype=torch.bfloat16, seed=1)
    hidden[3, 0] = weight[5, 0] = torch.nan
    expected = torch.zeros(7, 11, dtype=torch.bool)
    expected[3] = expected[:, 5] = True
    assert torch.equal(ops.linear(hidden, Linear(WEIGHT_LAYOUTS[layout](weight), None)).isnan(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_every_16_bit_value_converts_and_rounds_as_in_torch(ops, dtype):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype).view(256, 256)
    for addend in (torch.zeros_like(values), values, values * 0.37, values.roll(1, 1)):
        total, expected = ops.add_norm(values, addend, Norm(None, None, 1e-5, False))[1], values + addend
        # The BF16 instructions flush float32's subnormals.
        flushed = torch.finfo(torch.float32).tiny if ops.isa == "avx512bf16" else 0
        torch.testing.assert_close(total.double(), expected.double(), atol=flushed, rtol=0, equal_nan=True)


def test_silu_is_accurate_over_its_whole_range(ops):
    gate = torch.linspace(-86, 100, 20_001)
    expected = torch.nn.functional.silu(gate.double())
    torch.testing.assert_close(ops.activate(gate, "silu").double(), expected, atol=0, rtol=1e-6)


def test_both_gelus_are_accurate_over_their_whole_range(ops):
    hidden = torch.linspace(-12, 12, 20_001)
    x = hidden.double()
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    for name, share in (("gelu", torch.erfc(-x / math.sqrt(2)) / 2), ("gelu_tanh", torch.sigmoid(2 * inner))):
        torch.testing.assert_close(ops.activate(hidden, name).double(), x * share, atol=1e-7, rtol=1e-6)


def test_logsumexp_keeps_the_small_terms_of_a_large_vocabulary(ops):
    logits = torch.full((1, 150_000), -17.0)
    logits[0, 0] = 0
    assert_close(ops.top_k(logits, 1, True).logsumexp, logits.double().logsumexp(-1), torch.float32)


@every_dtype
@pytest.mark.parametrize("heads", range(1, 8))
def test_every_tile_height(ops, dtype, heads):
    case = PagedCase(ops, CPU, dtype, heads, kv_heads=1, head_dim=112)
    case.step(a=1, b=110)
    case.step(a=1, b=1)


@every_dtype
@pytest.mark.parametrize(("key_dim", "value_dim", "block_size"), [(512, 512, 16), (576, 512, 16), (576, 568, 4)])
def test_the_widest_heads(ops, dtype, key_dim, value_dim, block_size):
    case = PagedCase(ops, CPU, dtype, 2, 1, key_dim, block_size, num_slots=600, value_dim=value_dim)
    case.fill("a", 520)
    case.step(a=3, b=5)


@every_dtype
@pytest.mark.parametrize("block_size", [1, 16])
def test_nothing_before_the_window_is_read_even_in_its_first_block(ops, dtype, block_size):
    for first in (1, 6, 16, 21):
        case = PagedCase(ops, CPU, dtype, block_size=block_size, window=9)
        case.fill("a", first + 8)
        unseen = torch.full((first, 2, 32), torch.nan, dtype=dtype)
        batch = make_batch([(case.tables["a"], 0, first)], block_size)
        ops.write_kv(unseen, unseen, unseen, case.blocks, case.LAYER, batch, None)
        case.step(a=4)


def test_a_stale_entry_may_name_another_sequence_s_block(ops):
    """Both tables are the same, but the shorter sequence's own first block is stale for the longer one."""
    case = PagedCase(ops, CPU, window=120)
    case.fill("a", 144)
    case.fork("a", "b", 128)
    (table, *rest), *a = case.grow("a", 1)
    b = case.grow("b", 1)
    case.run(((case.tables["b"][:1] + table[1:], *rest), *a), b)


@every_dtype
@pytest.mark.parametrize(
    ("head_dim", "block_size", "variant"),
    [
        (16, 16, {}), (16, 256, {}), (8, 4, {}), (8, 4, {"window": 131}), (16, 16, {"chunk": 519}),
        (16, 16, {"window": 600, "soft_cap": 2.0, "sinks": True, "alibi": True}),
    ],
)  # fmt: skip
def test_attention_does_not_depend_on_the_batch_or_the_threads(ops, set_threads, dtype, head_dim, block_size, variant):
    """Shared spans, chunks that straddle a segment, and contexts that are split across threads, or not."""
    case = PagedCase(ops, CPU, dtype, 3, 1, head_dim, block_size, num_slots=2048, **variant)
    case.fill("a", 1030)
    for child, length in {"b": 1024, "c": 512, "d": 256}.items():
        case.fork("a", child, length)
    grown = [case.grow(name, count) for name, count in {"a": 1, "e": 3, "b": 2, "c": 1, "d": 270}.items()]
    set_threads(5)
    together = case.run(*grown)

    spans = [(table, at, at + 1) for (table, first, end), *_ in grown for at in range(first, end)]
    queries = torch.cat([query for *_, query, _ in grown])

    def attend(query, spans):
        return ops.attention(query, case.blocks, case.LAYER, make_batch(spans, block_size), case.params)

    batched = attend(queries, [span for span, *_ in grown])
    assert_close(batched, together, dtype)
    for row in (*range(9), *range(260, 266)):
        set_threads(1 + row % 2)
        assert torch.equal(attend(queries[row : row + 1], [spans[row]]), batched[row : row + 1])
    set_threads(1)
    assert torch.equal(attend(queries, spans), batched)


@every_dtype
def test_the_delta_rule_does_not_depend_on_the_chunks_or_the_threads(ops, set_threads, dtype):
    query, key = (randn(75, 2, 24, dtype=dtype, seed=seed) for seed in (1, 2))
    inputs = query, key, randn(75, 4, 72, dtype=dtype), -randn(75, 4, seed=3).abs() / 8, randn(75, 4, seed=4).sigmoid()

    def run(backend, cuts):
        states, outputs = randn(2, 4, 24, 72, seed=5), []
        for start, end in itertools.pairwise(cuts):
            # The first sequence has no tokens.
            batch = StateBatch(torch.tensor([0, 0, end - start]).int(), torch.tensor([0, 1]).int())
            outputs.append(backend.gated_delta_rule(*(part[start:end] for part in inputs), states, batch))
        return torch.cat(outputs), states

    set_threads(3)
    whole, expected = run(ops, [0, 75]), run(ReferenceOps(), [0, 75])
    assert_close(whole[0], expected[0], dtype)
    assert_close(whole[1], expected[1], torch.float32)
    set_threads(1)
    assert all(map(torch.equal, run(ops, [0, 1, 40, 73, 74, 75]), whole))
