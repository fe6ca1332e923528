"""The cases that reach the corners of the CUDA kernels, on a card and in the emulator alike."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from hf_paged.ops.interface import KVBlocks, Norm
from tests.ops.kernel_contract import KernelContract, dense_norm, every_dtype, random_norm
from tests.ops.paged_case import PagedCase, assert_close, make_batch, randn, rope_at

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def fill_context(case, name, length):
    """Give a new sequence its cached context without attending over it, which is slow in the emulator."""
    span, *_ = case.grow(name, length)
    key, value = case.keys[name].to(case.device), case.values[name].to(case.device)
    case.ops.write_kv(key, key, value, case.blocks, case.LAYER, make_batch([span], case.block_size, case.device), None)


class AttentionCorners:
    """What differs from card to card."""

    @sixteen_bits
    @pytest.mark.parametrize("head_dim", [64, 80, 96, 128])
    def test_prompts_span_several_tiles(self, ops, device, dtype, head_dim):
        case = PagedCase(ops, device, dtype, heads=3, kv_heads=1, head_dim=head_dim)
        case.free.remove(0)  # Lookups past a context's end point at this block, so it must stay NaN.
        fill_context(case, "a", 120)
        case.step(a=23, b=2, c=1, d=65)
        case.step(a=2, b=5)
        case.run(case.grow("a", 1), case.grow(None, 1), case.grow("d", 1))

    @every_dtype
    @pytest.mark.parametrize("group_size", [1, 7, 20])
    def test_decode_splits_contexts_of_any_length(self, ops, device, dtype, group_size):
        case = PagedCase(ops, device, dtype, heads=group_size, kv_heads=1, head_dim=64, num_slots=1024)
        lengths = {"a": 127, "b": 520, "c": 128}
        for name, length in lengths.items():
            fill_context(case, name, length)
        case.step(a=1, b=1, c=1)
        case.run(case.grow("a", 2), case.grow(None, 1), case.grow("b", 1))


class CudaContract(KernelContract, AttentionCorners):
    """A subclass also supplies `capture(call)`, which returns the call's result and a function that replays it."""

    orders_ties = False

    @sixteen_bits
    @pytest.mark.parametrize("block_size", [1, 4, 256])
    def test_tiles_and_blocks_differ_in_size(self, ops, device, dtype, block_size):
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=2, head_dim=64, block_size=block_size)
        fill_context(case, "a", 250)
        case.step(a=18)
        case.step(a=1)

    @pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float32, 24), (torch.float16, 64)])
    def test_a_graph_follows_new_contexts_and_a_new_pool(self, ops, device, capture, dtype, head_dim):
        case = PagedCase(ops, device, dtype, heads=4, kv_heads=2, head_dim=head_dim, num_slots=2304)
        case.step(short=9)
        batch = make_batch([None] * 3, 16, device)
        batch.block_tables = torch.zeros(256, dtype=torch.int32, device=device)
        fused, rope = torch.zeros(3, 8, head_dim, dtype=dtype, device=device), rope_at([0] * 3, head_dim, device)

        def step():
            query = ops.write_kv(*fused.split(case.head_counts, dim=1), case.blocks, case.LAYER, batch, rope)
            return ops.attention(query, case.blocks, case.LAYER, batch, case.scale)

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
        case.blocks.replace(case.LAYER, old_pool.clone())
        old_pool.fill_(torch.nan)
        fill_context(case, "long", 2000)
        check_replay("long", "new", "short")

    def test_an_empty_step(self, ops, device):
        case = PagedCase(ops, device)
        batch = make_batch([None], 16, device)
        none = batch.slots[:0]
        batch = dataclasses.replace(
            batch, slots=none, query_starts=batch.query_starts[:1], context_lens=none, table_starts=none
        )
        heads = torch.empty(0, 2, 32, device=device)
        query = ops.write_kv(heads, heads, heads, case.blocks, 0, batch, None)
        assert ops.attention(query, case.blocks, 0, batch, 1.0).shape == heads.shape

    def test_copy_of_large_blocks(self, ops, device):
        layer = randn(3, 2, 5, 256, 136)
        blocks = KVBlocks([layer.to(device, copy=True)])
        ops.copy_blocks(blocks, torch.tensor([[2, 1]], dtype=torch.int32))
        assert torch.equal(blocks.layers[0].cpu(), layer[[0, 2, 2]])

    @every_dtype
    @pytest.mark.parametrize("width", [4104, 4099])
    def test_rows_wider_than_a_thread_block(self, ops, device, dtype, width):
        first, second = (randn(2, width, dtype=dtype, seed=seed).to(device) for seed in (3, 4))
        norm = random_norm(width, dtype, True, device)
        assert_close(ops.add_norm(first, second, norm)[0], dense_norm(first + second, norm), dtype)
        assert_close(ops.silu_mul(first, second), (functional.silu(first.double()) * second).cpu(), dtype)

    @sixteen_bits
    def test_every_value_rounds_as_in_torch(self, ops, device, dtype):
        values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype).view(16, -1)
        addends = (values.float() * randn(*values.shape)).to(dtype)
        _, total = ops.add_norm(values.to(device), addends.to(device), Norm(None, None, 1e-5, False))
        torch.testing.assert_close(total.cpu(), values + addends, atol=0, rtol=0, equal_nan=True)

    def test_bad_arguments_never_reach_a_kernel(self, ops, device):
        blocks, batch = PagedCase(ops, device).blocks, make_batch([([0], 0, 2)], 16, device)
        heads = torch.zeros(2, 2, 32, device=device)
        shifted = functional.pad(blocks.layers[0].flatten(), (1, 0))[1:].view_as(blocks.layers[0])
        uneven = KVBlocks([blocks.layers[0], blocks.layers[1][:3]])
        pairs = torch.tensor([[0, 1]], dtype=torch.int32, device=device)
        calls = {
            "no layer 2": lambda: ops.attention(heads, blocks, 2, batch, 1.0),
            "query must be torch.float32": lambda: ops.attention(heads.half(), blocks, 0, batch, 1.0),
            "query must have shape": lambda: ops.attention(heads[:1], blocks, 0, batch, 1.0),
            "16-byte boundary": lambda: ops.attention(heads, KVBlocks([shifted]), 0, batch, 1.0),
            "slots must be torch.int32": lambda: ops.attention(
                heads, blocks, 0, dataclasses.replace(batch, slots=batch.slots.long()), 1.0
            ),
            "value must have shape": lambda: ops.write_kv(heads, heads, heads[:, :1], blocks, 0, batch, None),
            "rope.cos must": lambda: ops.write_kv(heads, heads, heads, blocks, 0, batch, rope_at([0], 32, device)),
            "pairs must be torch.int32": lambda: ops.copy_blocks(blocks, pairs.long()),
            "every layer on a device": lambda: ops.copy_blocks(uneven, pairs),
        }
        for message, call in calls.items():
            with pytest.raises(ValueError, match=message):
                call()
