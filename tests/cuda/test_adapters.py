"""The LoRA kernels, against the loop that defines what adapters mean."""

import itertools

import pytest
import torch

from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.operands import AdapterBatch, Adapters, Linear, LowRank
from hf_paged.ops.reference import ReferenceOps
from tests.cuda.test_engine import any_card as any_card
from tests.ops.paged_case import TOLERANCES, assert_close, randn

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
RANKS = {"one": 1, "odd": 19, "whole": 16}
NAMES = [None, *RANKS, "absent"]  # None has two adapters at once.


def adapted(out_features, width, dtypes, device, ranks=RANKS):
    seeds, dtypes = itertools.count(out_features), itertools.cycle(dtypes)

    def term(rank, dtype):
        shapes = (rank, width), (out_features, rank), (out_features,)
        a, b, bias = (randn(*x, dtype=dtype, seed=next(seeds), scale=x[-1] ** -0.5).to(device) for x in shapes)
        return LowRank(Linear(a, None), Linear(b, bias if rank % 2 else None), 0.3 + rank / 10)

    terms = {name: (term(rank, next(dtypes)),) for name, rank in ranks.items()}
    terms[None] = sum(list(terms.values())[:2], ())
    return Linear(torch.empty(1, device=device).expand(out_features, width), None, Adapters(terms))


def both(ops, hidden, linears, names, choices, dtype):
    """What the kernels and the loop make of outputs that lie side by side in one buffer."""
    widths = [len(linear.weight) for linear in linears]
    results = randn(len(hidden), sum(widths), dtype=dtype, seed=1).to(hidden.device).repeat(2, 1, 1)
    for backend, result in zip((ops, ReferenceOps()), results, strict=True):
        backend.add_adapters(result.split(widths, dim=1), hidden, linears, AdapterBatch(names, choices))
    return results.cpu()


def random_choices(num_tokens, names, device):
    return torch.randint(len(names), (num_tokens,), generator=torch.Generator().manual_seed(0)).int().to(device)


@pytest.fixture
def ops(any_ops, monkeypatch):
    """It fails where it would fall back to the loop."""
    monkeypatch.setattr(any_ops[0], "linear", None)
    return any_ops[0]


@pytest.fixture
def device(any_ops):
    return any_ops[1]


@pytest.mark.parametrize(
    ("dtype", "adapter_dtypes", "output_dtype"),
    [(F32, [F32], F32), (BF16, [F32], BF16), (BF16, [BF16], BF16), (F16, [F16, F32, BF16], F16), (BF16, [BF16], F32)],
)
def test_each_token_gets_its_own_adapter(ops, device, dtype, adapter_dtypes, output_dtype):
    sizes = [(1, 8, (5,)), (45, 264, (300, 7, 130))]
    if device.type == "cuda":
        sizes += [(256, 4096, (4096, 1024, 1024)), (2001, 3072, (1024,))]
    for num_tokens, width, widths in sizes:
        linears = [adapted(size, width, adapter_dtypes, device) for size in widths]
        hidden = randn(num_tokens, width + 8, dtype=dtype).to(device)[:, :width]
        for names, choices in (NAMES, random_choices(num_tokens, NAMES, device)), ([None], None):
            got, want = both(ops, hidden, linears, names, choices, output_dtype)
            tolerance = max(TOLERANCES[each] for each in (output_dtype, *adapter_dtypes))
            torch.testing.assert_close(got, want, atol=tolerance * float(want.abs().max()), rtol=0)


@pytest.mark.parametrize("adapter_dtype", [F32, BF16])
def test_it_rounds_where_the_loop_does(ops, device, adapter_dtype):
    """With so short a row, the order of a sum seldom shows."""

    def run(backend, where):
        output, hidden = randn(20, 200, dtype=BF16).to(where), randn(20, 8, dtype=BF16, seed=1).to(where)
        batch = AdapterBatch(NAMES, random_choices(20, NAMES, where))
        backend.add_adapters([output], hidden, [adapted(200, 8, [adapter_dtype], where)], batch)
        return output.cpu()

    got, want = run(ops, device), run(ReferenceOps(), "cpu")
    assert (got == want).float().mean() > 0.99


def test_more_adapters_than_one_launch_holds(ops, device):
    ranks = {str(n): 1 + n % 3 for n in range(40)}
    names = [*(f"absent {n}" for n in range(70)), *ranks]
    linears = [adapted(9, 8, [F32], device, ranks), Linear(torch.empty(3, 8, device=device), None)]
    linears.append(adapted(4, 8, [F32], device, ranks))
    choices = torch.arange(60, len(names), dtype=torch.int32, device=device).flip(0)
    assert_close(*both(ops, randn(len(choices), 8).to(device), linears, names, choices, F32), F32)


def test_a_token_has_the_same_bits_whatever_shares_its_step(ops, device):
    linear, hidden = adapted(40, 520, [F32], device), randn(19, 520).to(device)
    hidden[1::2] = torch.nan
    together, alone = torch.zeros(2, 19, 40, device=device)
    ops.add_adapters([together], hidden, [linear], AdapterBatch(NAMES, torch.full((19,), 2).int().to(device)))
    for token in range(0, 19, 6):
        ops.add_adapters([alone[token : token + 1]], hidden[token : token + 1], [linear], AdapterBatch(["odd"]))
    assert torch.equal(together[::6], alone[::6])


def test_adapters_that_the_kernels_cannot_read_take_the_loop(any_ops):
    ops, device = any_ops
    for linear in adapted(6, 12, [F32], device), adapted(6, 8, [torch.float64], device):
        hidden = randn(5, linear.weight.shape[1]).to(device)
        assert not ops.batches_adapters(linear)
        assert_close(*both(ops, hidden, [linear], NAMES, random_choices(5, NAMES, device), F32), F32)


@pytest.mark.usefixtures("any_card")
def test_a_graph_follows_the_choices_and_the_weights():
    ops, device = CudaOps(), torch.device("cuda", 0)
    linear, hidden = adapted(24, 16, [F32], device), randn(11, 16).to(device)
    choices, (got, want) = torch.zeros(11, dtype=torch.int32, device=device), torch.zeros(2, 11, 24, device=device)
    ops.add_adapters([got], hidden, [linear], AdapterBatch(NAMES, choices))  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.add_adapters([got], hidden, [linear], AdapterBatch(NAMES, choices))
    choices.copy_(random_choices(11, NAMES, device))
    linear.adapters["odd"][0].b.weight.mul_(2)
    got.zero_()
    graph.replay()
    ReferenceOps().add_adapters([want], hidden, [linear], AdapterBatch(NAMES, choices))
    assert_close(got.cpu(), want.cpu(), F32)
