"""The shared contract, and the shapes at which the CPU kernels change their tiling."""

import pytest
import torch

from hf_paged.ops.operands import Linear, Norm
from tests.ops.kernel_contract import KernelContract, dense_linear, every_dtype, random_linear
from tests.ops.paged_case import PagedCase, assert_close, make_batch, randn

CPU = torch.device("cpu")


class TestCpu(KernelContract):
    @pytest.fixture
    def device(self):
        return CPU


@every_dtype
@pytest.mark.parametrize(("out_features", "in_features"), [(1100, 40), (21, 67), (8, 4100), (358, 3720)])
def test_a_product_does_not_depend_on_the_other_rows_or_the_threads(ops, set_threads, dtype, out_features, in_features):
    hidden = randn(301, in_features, dtype=dtype)
    linear = random_linear(out_features, in_features, dtype, bias=True)
    together = ops.logits(hidden, linear)
    assert_close(together, dense_linear(hidden, linear), torch.float32)
    assert torch.equal(ops.linear(hidden[:2], linear), together[:2].to(dtype))
    for rows in (*range(1, 15), 26, 50):
        set_threads(1 + rows % 3)
        assert torch.equal(ops.logits(hidden[-rows:], linear), together[-rows:])


def test_nan_stays_in_its_row_and_feature(ops):
    hidden, weight = randn(7, 21, dtype=torch.bfloat16), randn(11, 21, dtype=torch.bfloat16, seed=1)
    hidden[3, 0] = weight[5, 0] = torch.nan
    expected = torch.zeros(7, 11, dtype=torch.bool)
    expected[3] = expected[:, 5] = True
    assert torch.equal(ops.linear(hidden, Linear(weight, None)).isnan(), expected)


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
@pytest.mark.parametrize(("head_dim", "block_size"), [(16, 16), (16, 256), (8, 4)])
def test_attention_does_not_depend_on_the_batch_or_the_threads(ops, set_threads, dtype, head_dim, block_size):
    """Shared spans, chunks that straddle a segment, and contexts that are split across threads, or not."""
    case = PagedCase(ops, CPU, dtype, heads=3, kv_heads=1, head_dim=head_dim, block_size=block_size, num_slots=2048)
    case.step(a=1030)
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
