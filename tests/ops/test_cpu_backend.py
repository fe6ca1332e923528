"""Choosing a build, and refusing bad input before any memory is touched."""

import copy
import dataclasses
import sys

import pytest
import torch

from hf_paged.ops.cpu import CpuOps, supported_isas
from hf_paged.ops.operands import MLP, AttentionParams, KVBlocks, Linear, Norm, StateBatch
from tests.ops.paged_case import make_batch, randn

PARAMS = AttentionParams(1.0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def blocks():
    return KVBlocks([torch.zeros(4, 1, 16, 16)], [8])


def test_the_best_build_is_the_default_and_the_environment_overrides_it(monkeypatch):
    monkeypatch.delenv("HF_PAGED_CPU_ISA", raising=False)
    assert CpuOps().name == f"cpu-{supported_isas()[0]}"
    monkeypatch.setenv("HF_PAGED_CPU_ISA", "portable")
    assert CpuOps().name == "cpu-portable"


def test_an_unknown_build_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"no 'mmx' kernels .* portable"):
        CpuOps("mmx")


def test_a_missing_module_is_an_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "hf_paged._cpu", None)
    assert supported_isas() == []
    with pytest.raises(ImportError):
        CpuOps()


def test_large_products_go_to_torch_on_amx_unless_a_build_is_forced(monkeypatch):
    monkeypatch.delenv("HF_PAGED_CPU_ISA", raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    hidden, head = randn(64, 32, dtype=torch.bfloat16), Linear(randn(8, 32, dtype=torch.bfloat16, seed=1), None)

    def came_from_torch(logits):  # Only torch rounds them to bfloat16.
        return torch.equal(logits, logits.bfloat16().float())

    assert came_from_torch(CpuOps().logits(hidden, head))
    assert not came_from_torch(CpuOps().logits(hidden[:63], head))
    assert not came_from_torch(CpuOps(supported_isas()[0]).logits(hidden, head))


def test_a_copy_keeps_its_build():
    assert copy.deepcopy(CpuOps("portable")).name == "cpu-portable"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": ints(0, 64)}, "block 4 is outside a cache of 4"),
        ({"slots": ints(0, -2)}, "slot -2 is negative"),
        ({"slots": torch.tensor([0, 1])}, "slots must be torch.int32"),
        ({"block_tables": ints(0, 4)}, "block 4 is outside"),
        ({"block_tables": ints(-1, 1)}, "block -1 is negative"),
        ({"table_starts": ints(1)}, "needs 2 blocks from entry 1"),
        ({"table_starts": ints(-1)}, "from entry -1"),
        ({"context_lens": ints(33)}, "needs 3 blocks"),
        ({"context_lens": ints(2**31 - 1)}, "needs 134217728 blocks"),
        ({"context_lens": ints(1)}, "has 2 tokens but a context of 1"),
        ({"context_lens": ints(-5)}, "a context of -5"),
        ({"query_starts": ints(0, 3)}, "query_starts must rise"),
        ({"query_starts": ints(1, 2)}, "query_starts must rise"),
        ({"query_starts": ints(0, 5, 2), "context_lens": ints(9, 9), "table_starts": ints(0, 0)}, "must rise"),
    ],
)
def test_bad_indices_are_refused(blocks, change, message):
    batch, heads = dataclasses.replace(make_batch([([0, 1], 16, 18)], 16), **change), randn(2, 1, 8)
    with pytest.raises(ValueError, match=message):
        CpuOps().write_kv(heads, heads, heads, blocks, 0, batch, None)
    with pytest.raises(ValueError, match=message):
        CpuOps().attention(heads, blocks, 0, batch, PARAMS)
    assert not blocks.layers[0].any()


def test_a_planned_batch_is_checked_against_each_cache_and_query(blocks):
    ops, batch, heads = CpuOps(), make_batch([([3], 0, 2)], 16), randn(2, 1, 8)
    ops.attention(heads, blocks, 0, batch, PARAMS)
    with pytest.raises(ValueError, match="block 3 is outside a cache of 3"):
        ops.attention(heads, KVBlocks([blocks.layers[0][:3]], [8]), 0, batch, PARAMS)
    with pytest.raises(ValueError, match="needs 2 blocks"):
        ops.attention(heads, KVBlocks([torch.zeros(4, 1, 1, 16)], [8]), 0, batch, PARAMS)
    with pytest.raises(ValueError, match="has changed"):
        ops.attention(heads[:1], blocks, 0, dataclasses.replace(batch, slots=batch.slots[:1]), PARAMS)


@pytest.mark.parametrize("heads", [randn(3, 1, 8), randn(2, 1, 16), randn(2, 1, 8).half(), randn(2, 1, 8).to("meta")])
def test_heads_that_do_not_match_are_refused(blocks, heads):
    good, batch = randn(2, 1, 8), make_batch([([0], 0, 2)], 16)
    for inputs in ((heads, good, good), (good, heads, good), (good, good, heads)):
        with pytest.raises(ValueError, match="must"):
            CpuOps().write_kv(*inputs, blocks, 0, batch, None)


@pytest.mark.parametrize("pairs", [[(0, 4)], [(-1, 1)], [(0, 1), (1, 2)], [(0, 2), (1, 2)]])
def test_bad_copies_are_refused(blocks, pairs):
    blocks.layers[0][0] = 1
    with pytest.raises(ValueError, match=r"is outside|is a target"):
        CpuOps().copy_blocks(blocks, ints((0, 3), *pairs))
    assert not blocks.layers[0][1:].any()


@pytest.mark.parametrize("slot", [-1, 64, 2**40])
def test_bad_slots_are_not_read(blocks, slot):
    with pytest.raises(ValueError, match=f"slot {slot} is outside a cache of 64 slots"):
        CpuOps().read_kv(blocks, 0, torch.tensor([0, slot]))


@pytest.mark.parametrize("starts", [(0, 2, 5), (1, 2, 4), (0, 5, 4), (0, -1, 4), (0, 4)])
def test_bad_groups_are_refused(starts):
    with pytest.raises(ValueError, match="group_starts must"):
        CpuOps().grouped_linear(randn(4, 8), ints(*starts), Linear(randn(2, 8, 8), None))


@pytest.mark.parametrize(
    ("starts", "slots", "message"),
    [
        ((0, 1, 2), (0, 3), "slot 3 is outside a pool of 3"),
        ((0, 1, 2), (-1, 0), "slot -1 is outside"),
        ((0, 1, 2), (1, 1), "slot 1 comes twice"),
        ((0, 1, 3), (0, 1), "query_starts must rise"),
        ((0, 2), (0, 1), "query_starts must have shape"),
    ],
)
def test_bad_states_are_refused(starts, slots, message):
    heads, gates, states = randn(2, 1, 8), randn(2, 1), torch.zeros(3, 1, 8, 8)
    with pytest.raises(ValueError, match=message):
        CpuOps().gated_delta_rule(heads, heads, heads, gates, gates, states, StateBatch(ints(*starts), ints(*slots)))
    assert not states.any()


@pytest.mark.parametrize(
    ("cache", "key_dim", "message"),
    [
        (torch.zeros(4, 1, 16, 592), 584, "up to 576, not 584"),
        (torch.zeros(4, 1, 16, 8), 8, "not 0"),
        (torch.zeros(4, 1, 16, 32)[..., :16], 8, "must be contiguous"),
        (torch.zeros(4, 2, 1, 16, 8), 8, "must have shape"),
        (torch.zeros(4, 1, 16, 16, device="meta"), 8, "must be on cpu"),
    ],
)
def test_bad_caches_are_refused(cache, key_dim, message):
    with pytest.raises(ValueError, match=message):
        CpuOps().attention(randn(1, 1, key_dim), KVBlocks([cache], [key_dim]), 0, make_batch([([0], 0, 1)], 16), PARAMS)


def test_an_empty_batch_gives_an_empty_result(blocks):
    batch = make_batch([([0], 0, 1)], 16)
    batch = dataclasses.replace(batch, slots=ints(), query_starts=ints(0, 0))
    heads = randn(0, 1, 8)
    query = CpuOps().write_kv(heads, heads, heads, blocks, 0, batch, None)
    assert CpuOps().attention(query, blocks, 0, batch, PARAMS).shape == heads.shape


def test_torch_takes_gradients_autocast_and_mismatched_weights():
    ops, hidden, linear = CpuOps(), randn(2, 8), Linear(randn(4, 8), None)
    assert ops.linear(hidden.clone().requires_grad_(), linear).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.linear(hidden, linear).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ops.linear(randn(2, 7), linear)


def test_bound_calls_hand_odd_inputs_to_the_unbound_operation():
    ops, linear = CpuOps(), Linear(randn(8, 8, seed=1), None)
    multiply, mlp = ops.bind_linear(linear), ops.bind_mlp(MLP(None, linear, linear, "relu"))
    for call in (multiply, mlp, ops.bind_norm(Norm(randn(8), None, 1e-5, False))):
        spaced = randn(3, 16)[:, ::2]
        torch.testing.assert_close(call(spaced), call(spaced.contiguous()))
        assert call(randn(2, 8).requires_grad_()).requires_grad
        with pytest.raises(RuntimeError):
            call(randn(4, 4))
    with torch.autocast("cpu", torch.bfloat16):
        assert multiply(randn(2, 8)).dtype == mlp(randn(2, 8)).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="dtype"):
        multiply(randn(2, 8).half())


def test_a_bound_call_outlives_a_parameter_s_data():
    weight, hidden = torch.nn.Parameter(randn(64, 64, seed=1)), randn(2, 64)
    multiply = CpuOps().bind_linear(Linear(weight, None))
    expected, weight.data = multiply(hidden), torch.empty(0)
    _reuse_freed_memory = [torch.full((64, 64), torch.nan) for _ in range(20)]
    assert torch.equal(multiply(hidden), expected)


def test_a_bound_head_reuses_its_memory_only_when_nothing_refers_to_it():
    head, inputs = Linear(randn(70_001, 8), None), [randn(6, 8, seed=seed) for seed in range(3)]
    multiply = CpuOps().bind_logits(head)
    kept = multiply(inputs[0])[2:, 5].detach()
    second = multiply(inputs[1])
    torch.testing.assert_close(kept, (inputs[0] @ head.weight.T)[2:, 5])
    address = second.data_ptr()
    del second
    third = multiply(inputs[2][:4])
    assert third.data_ptr() == address
    torch.testing.assert_close(third, inputs[2][:4] @ head.weight.T)


def test_large_logits_and_pools_own_their_memory():
    ops, head = CpuOps(), Linear(randn(70_001, 8), None)
    first, second = (ops.logits(randn(2, 3, 8, seed=seed), head) for seed in (1, 2))
    pool = ops.empty_blocks((600, 2, 1, 16, 16), torch.float32, torch.device("cpu")).fill_(1)
    torch.testing.assert_close(first, randn(2, 3, 8, seed=1) @ head.weight.T)
    torch.testing.assert_close(second, randn(2, 3, 8, seed=2) @ head.weight.T)
    assert pool.sum() == 600 * 2 * 16 * 16
    with pytest.raises(MemoryError, match="no room"):
        ops.empty_blocks((1 << 50, 2, 1, 16, 16), torch.float32, torch.device("cpu"))
