"""The cases that reach the corners of the CUDA kernels, on a card and in the emulator alike."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from hf_paged.ops.operands import AttentionParams, KVBlocks, Linear, Norm, Rope, StateBatch
from tests.cuda.layer_contract import LayerContract
from tests.cuda.quantized_contract import QuantizedContract
from tests.ops.kernel_contract import (
    LONG_VARIANTS,
    STRIDES,
    WEIGHT_LAYOUTS,
    KernelContract,
    both_paths,
    dense_delta_rule,
    dense_linear,
    dense_norm,
    every_dtype,
    random_norm,
)
from tests.ops.paged_case import PagedCase, assert_close, make_batch, randn, rope_at

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


class AttentionCorners:
    """What differs from card to card."""

    @sixteen_bits
    @pytest.mark.parametrize("head_dim", [64, 80, 96, 128])
    def test_prompts_span_several_tiles(self, ops, device, dtype, head_dim):
        case = PagedCase(ops, device, dtype, heads=3, kv_heads=1, head_dim=head_dim)
        case.free = [
            block for block in case.free if block
        ]  # Lookups past a context's end point at block 0: keep it NaN.
        case.fill("a", 120)
        case.step(a=23, b=2, c=1, d=65)
        case.step(a=2, b=5)
        case.run(case.grow("a", 1), case.grow(None, 1), case.grow("d", 1))

    @every_dtype
    @pytest.mark.parametrize("group_size", [1, 7, 20])
    def test_decode_splits_contexts_of_any_length(self, ops, device, dtype, group_size):
        case = PagedCase(ops, device, dtype, heads=group_size, kv_heads=1, head_dim=64, num_slots=1024)
        lengths = {"a": 127, "b": 520, "c": 128}
        for name, length in lengths.items():
            case.fill(name, length)
        case.step(a=1, b=1, c=1)
        case.run(case.grow("a", 2), case.grow(None, 1), case.grow("b", 1))

    @sixteen_bits
    def test_wide_keys_with_every_option(self, ops, device, dtype):
        options = LONG_VARIANTS["all"] | {"window": 270}
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=1, head_dim=192, value_dim=128, rotary_dim=64, **options)
        case.fill("a", 340)
        case.step(a=10, b=1)
        case.step(a=1)


class CudaContract(KernelContract, AttentionCorners, LayerContract, QuantizedContract):
    """A subclass also supplies `capture(call)`, which returns the call's result and a function that replays it."""

    orders_ties = False

    @sixteen_bits
    @pytest.mark.parametrize("block_size", [1, 4, 256])
    def test_tiles_and_blocks_differ_in_size(self, ops, device, dtype, block_size):
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=2, head_dim=64, block_size=block_size)
        case.fill("a", 250)
        case.step(a=18)
        case.step(a=1)

    @both_paths
    @pytest.mark.parametrize("options", [{}, LONG_VARIANTS["all"]], ids=["plain", "all"])
    def test_a_graph_follows_new_contexts_and_a_new_pool(self, ops, device, capture, dtype, head_dim, options):
        case = PagedCase(ops, device, dtype, heads=4, kv_heads=2, head_dim=head_dim, num_slots=2304, **options)
        case.step(short=9)
        batch = make_batch([None] * 3, 16, device)
        batch.block_tables = torch.zeros(256, dtype=torch.int32, device=device)
        fused, rope = torch.zeros(3, 8, head_dim, dtype=dtype, device=device), rope_at([0] * 3, head_dim, device)

        def step():
            query = ops.write_kv(*fused.split(case.head_counts, dim=1), case.blocks, case.LAYER, batch, rope)
            return ops.attention(query, case.blocks, case.LAYER, batch, case.params)

        output, replay = capture(step)

        def check_replay(*names):
            spans, positions, inputs, _, expected = zip(*(case.grow(name, 1) for name in names), strict=True)
            for field, values in vars(make_batch(spans, 16, device)).items():
                if torch.is_tensor(values):
                    getattr(batch, field)[: len(values)] = values
            fused.copy_(torch.cat(inputs))
            for static, part in zip(rope, rope_at([at for (at,) in positions], head_dim), strict=True):
                static.copy_(part)
            replay()
            assert_close(output, torch.cat(expected), dtype)

        check_replay("short", None, None)
        old_pool = case.blocks.layers[case.LAYER]
        case.blocks.layers[case.LAYER] = old_pool.clone()
        case.blocks.checked.clear()
        case.blocks.update_addresses()
        old_pool.fill_(torch.nan)
        case.fill("long", 2000)
        check_replay("long", "new", "short")

    def test_an_empty_step(self, ops, device):
        case = PagedCase(ops, device)
        batch = make_batch([None], 16, device)
        none = batch.slots[:0]
        batch = dataclasses.replace(
            batch, slots=none, query_starts=batch.query_starts[:1], context_lens=none, table_starts=none
        )
        heads = torch.empty(0, 2, 32, device=device)
        query = ops.write_kv(heads, heads, heads, case.blocks, case.LAYER, batch, None)
        assert ops.attention(query, case.blocks, case.LAYER, batch, case.params).shape == heads.shape

    def test_a_rope_without_angles(self, ops, device):
        case, heads, angles = PagedCase(ops, device), randn(1, 2, 32).to(device), torch.empty(1, 0, device=device)
        batch = make_batch([([0], 0, 1)], 16, device)
        assert torch.equal(
            ops.write_kv(heads, heads, heads, case.blocks, case.LAYER, batch, Rope(angles, angles)), heads
        )

    def test_copy_of_large_blocks(self, ops, device):
        layer = randn(3, 5, 256, 272)
        blocks = KVBlocks([layer.to(device, copy=True)], [136])
        ops.copy_blocks(blocks, torch.tensor([[2, 1]], dtype=torch.int32))
        assert torch.equal(blocks.layers[0].cpu(), layer[[0, 2, 2]])

    def test_copy_of_more_layers_than_one_launch_takes(self, ops, device):
        layers = [randn(2, 1 + seed // 50, 1, 16, seed=seed) for seed in range(130)]
        blocks = KVBlocks([layer.to(device, copy=True) for layer in layers], [8] * 130)
        ops.copy_blocks(blocks, torch.tensor([[1, 0]], dtype=torch.int32, device=device))
        assert_close(torch.cat(blocks.layers, dim=1), torch.cat(layers, dim=1)[[1, 1]], torch.float32)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
    @pytest.mark.parametrize("layout", WEIGHT_LAYOUTS)
    @pytest.mark.parametrize(("out_features", "in_features"), [(72, 40), (9, 35)])
    def test_a_graph_follows_new_groups(self, ops, device, capture, dtype, layout, out_features, in_features):
        hidden = randn(12, in_features, dtype=dtype).to(device)
        weight = randn(3, out_features, in_features, dtype=dtype, seed=1, scale=0.15).to(device)
        experts = Linear(WEIGHT_LAYOUTS[layout](weight), randn(3, out_features, dtype=dtype, seed=2).to(device))
        assert ops.max_grouped_rows(experts) >= len(hidden)
        starts = torch.tensor([0, 12, 12, 12], dtype=torch.int32, device=device)
        output, replay = capture(lambda: ops.grouped_linear(hidden, starts, experts))
        starts[1:3] = torch.tensor([3, 4])
        replay()
        expected = map(dense_linear, hidden.split([3, 1, 8]), map(Linear, experts.weight, experts.bias))
        assert_close(output, torch.cat(list(expected)), dtype)

    @pytest.mark.parametrize("strides", STRIDES)
    def test_experts_on_strided_rows(self, ops, device, strides):
        hidden, weight = STRIDES[strides](randn(3, 40).to(device)), randn(1, 8, 40, seed=1, scale=0.15).to(device)
        output = ops.grouped_linear(
            hidden, torch.tensor([0, 3], dtype=torch.int32, device=device), Linear(weight, None)
        )
        assert_close(output, dense_linear(hidden, Linear(weight[0], None)), torch.float32)

    def test_a_graph_follows_new_states_over_a_long_prompt(self, ops, device, capture):
        heads = [randn(37, 1, 24, seed=seed) for seed in range(3)]
        gates = [-randn(37, 1, seed=3, scale=0.1).abs(), randn(37, 1, seed=4).sigmoid()]
        inputs, first_states = [part.to(device) for part in heads + gates], randn(3, 1, 24, 24, seed=5)
        states = first_states.to(device, copy=True)
        batch = StateBatch(*(torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 1, 37], [0, 1])))
        output, replay = capture(lambda: ops.gated_delta_rule(*inputs, states, batch))
        states.copy_(first_states)
        batch.query_starts[1], batch.slots[0] = 37, 2  # Which leaves the second sequence without tokens.
        replay()
        expected, last_state = dense_delta_rule(*(part[:, 0] for part in heads + gates), first_states[2, 0])
        assert_close(output[:, 0], expected, torch.float32)
        assert_close(states[2, 0], last_state, torch.float32)
        assert torch.equal(states[:2].cpu(), first_states[:2])

    @every_dtype
    @pytest.mark.parametrize("width", [4104, 4099])
    def test_rows_wider_than_a_thread_block(self, ops, device, dtype, width):
        first, second = (randn(2, width, dtype=dtype, seed=seed).to(device) for seed in (3, 4))
        norm = random_norm(width, dtype, True, device)
        assert_close(ops.add_norm(first, second, norm)[0], dense_norm(first + second, norm), dtype)
        assert_close(ops.activate(first, "silu", second), (functional.silu(first.double()) * second).cpu(), dtype)

    @sixteen_bits
    def test_every_value_rounds_as_in_torch(self, ops, device, dtype):
        values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype).view(16, -1)
        addends = (values.float() * randn(*values.shape)).to(dtype)
        _, total = ops.add_norm(values.to(device), addends.to(device), Norm(None, None, 1e-5, False))
        torch.testing.assert_close(total.cpu(), values + addends, atol=0, rtol=0, equal_nan=True)

    def test_bad_arguments_never_reach_a_kernel(self, ops, device):
        cache, batch = torch.zeros(4, 2, 16, 64, device=device), make_batch([([0], 0, 2)], 16, device)
        blocks, heads, plain = KVBlocks([cache], [32]), torch.zeros(2, 2, 32, device=device), AttentionParams(1.0)
        shifted = KVBlocks([functional.pad(cache.flatten(), (1, 0))[1:].view_as(cache)], [32])
        pairs = torch.tensor([[0, 1]], dtype=torch.int32, device=device)
        gates, states, state_batch = (
            heads[..., 0],
            torch.zeros(1, 2, 32, 32, device=device),
            StateBatch(pairs[0], pairs[0, :1]),
        )

        def attend(query=heads, blocks=blocks, layer=0, batch=batch, **params):
            ops.attention(query, blocks, layer, batch, plain._replace(**params))

        def write(value=heads, rope=None):
            ops.write_kv(heads, heads, value, blocks, 0, batch, rope)

        def advance(value=heads, beta=gates, states=states):
            ops.gated_delta_rule(heads, heads, value, gates, beta, states, state_batch)

        calls = {
            "no layer 2": lambda: attend(layer=2),
            "no layer -1": lambda: ops.read_kv(blocks, -1, pairs[0].long()),
            "query must be torch.float32": lambda: attend(heads.half()),
            "query must have shape": lambda: attend(heads[:1]),
            "16-byte boundary": lambda: attend(blocks=shifted),
            "a multiple of 8 up to 256, not 0": lambda: attend(blocks=KVBlocks([cache], [64])),
            "slots must be torch.int32": lambda: attend(batch=dataclasses.replace(batch, slots=batch.slots.long())),
            "window must be at least 0": lambda: attend(window=-1),
            "sinks must have shape": lambda: attend(sinks=heads[0, 0]),
            "alibi_slopes must be torch.float32": lambda: attend(alibi_slopes=gates[0].half()),
            "value must have shape": lambda: write(heads[:, :1]),
            "rope.cos must have shape": lambda: write(rope=rope_at([0], 32, device)),
            "at most 16 angles": lambda: write(rope=rope_at([0, 1], 34, device)),
            "pairs must be torch.int32": lambda: ops.copy_blocks(blocks, pairs.long()),
            "same number of blocks": lambda: ops.copy_blocks(KVBlocks([cache, cache[:3]], [32, 32]), pairs),
            "group_starts must have shape": lambda: ops.grouped_linear(heads[0], pairs[0], Linear(heads, None)),
            r"value must have shape \[any, 2, 32": lambda: advance(heads[..., :8]),
            "beta must be torch.float32": lambda: advance(beta=gates.half()),
            "states must be contiguous": lambda: advance(states=states.mT),
        }
        for message, call in calls.items():
            with pytest.raises(ValueError, match=message):
                call()
