"""The 8-bit cache on each build of the CPU kernels, and on the reference backend."""

import pytest
import torch

from hf_paged.ops.operands import SCALE_BYTES, AttentionParams, KVBlocks
from hf_paged.ops.reference import ReferenceOps
from tests.ops.described_layers import BLOCK_SIZE, Model, Shape, random_layers
from tests.ops.kernel_contract import every_dtype
from tests.ops.paged_case import assert_close, dense_attention, make_batch, randn


def empty_cache(num_blocks, kv_heads, block_size, key_dim, value_dim):
    """Bytes of -1 are a NaN when they are read as a scale."""
    return torch.full((num_blocks, kv_heads, block_size, key_dim + value_dim + SCALE_BYTES), -1, dtype=torch.int8)


def filled(ops, key, value, block_size, dtype=None):
    """A cache that holds these on blocks in reverse order, and its batch."""
    count, kv_heads, key_dim = key.shape
    table = list(range(count // block_size + 1))[::-1]
    layer = empty_cache(2 * len(table), kv_heads, block_size, key_dim, value.shape[2])
    blocks, batch = KVBlocks([layer], [key_dim], dtype or key.dtype), make_batch([(table, 0, count)], block_size)
    ops.write_kv(key, key, value, blocks, 0, batch, None)
    return blocks, batch


def test_a_head_is_kept_to_half_a_step_of_its_own_range():
    key, value = randn(20, 2, 32) * torch.logspace(-20, 20, 20)[:, None, None], randn(20, 2, 8)
    blocks, batch = filled(ReferenceOps(), key, value, 4)
    for stored, heads in zip(ReferenceOps().read_kv(blocks, 0, batch.slots.long()), (key, value), strict=True):
        step = heads.abs().amax(-1, keepdim=True) / 127 * (1 + 2**-7)
        assert ((stored - heads).abs() <= step / 2).all()


@every_dtype
@pytest.mark.parametrize("block_size", [1, 4, 16, 64])
def test_stores_what_the_reference_stores_and_copies_it(ops, dtype, block_size):
    key, value = randn(37, 2, 24, dtype=dtype, scale=9), randn(37, 2, 40, dtype=dtype, seed=1)
    key[3, 0], value[4, 1, 39], key[5, 1, 0] = 0, torch.nan, torch.inf
    blocks, batch = filled(ops, key, value, block_size)
    half, slots = len(blocks.layers[0]) // 2, batch.slots.long()
    ops.copy_blocks(blocks, torch.arange(2 * half, dtype=torch.int32).view(2, half).T)
    expected = ReferenceOps().read_kv(filled(ReferenceOps(), key, value, block_size)[0], 0, slots)
    assert [int(part.isnan().any(-1).sum()) for part in expected] == [1, 1]
    for copy in (slots, slots + half * block_size):
        torch.testing.assert_close(ops.read_kv(blocks, 0, copy), expected, rtol=0, atol=0, equal_nan=True)


@every_dtype
@pytest.mark.parametrize(
    ("block_size", "key_dim", "value_dim", "params"),
    [
        (16, 64, 64, AttentionParams(0.125)),
        (64, 32, 128, AttentionParams(0.2, window=37, soft_cap=2.0)),
        (4, 24, 8, AttentionParams(0.2, chunk=50, sinks=torch.ones(6), alibi_slopes=torch.full((6,), 0.1))),
    ],
    ids=["plain", "window", "short-blocks"],
)
def test_attends_to_the_values_that_it_stores(ops, dtype, block_size, key_dim, value_dim, params):
    count, spread = 601, torch.linspace(0.3, 2, 601)[torch.arange(601) * 7 % 601, None, None]
    key, value = ((randn(count, 2, dim, seed=dim) * spread).to(dtype) for dim in (key_dim, value_dim))
    exact_blocks, exact_batch = filled(ReferenceOps(), key.float(), value.float(), block_size)
    stored = ReferenceOps().read_kv(exact_blocks, 0, exact_batch.slots.long())
    for backend in (ops, ReferenceOps()):
        blocks, batch = filled(backend, key, value, block_size)
        for num_queries in (1, 45):
            query = randn(num_queries, 6, key_dim, dtype=dtype, seed=2)
            last = make_batch([(batch.block_tables.tolist(), count - num_queries, count)], block_size)
            assert_close(
                backend.attention(query, blocks, 0, last, params), dense_attention(query, *stored, params), dtype
            )


def test_the_layer_stack_uses_it(ops):
    shapes = [Shape(), Shape(window=21)]
    layers, outputs = random_layers(shapes, torch.float32), []
    for backend, is_int8 in ((ops, True), (ReferenceOps(), True), (ReferenceOps(), False)):
        model = Model(backend.layer_stack(layers), shapes, torch.float32)
        if is_int8:
            model.blocks = KVBlocks([empty_cache(32, 2, BLOCK_SIZE, 16, 16) for _ in shapes], [16, 16], torch.float32)
        outputs.append(model.run())
    native, reference, unrounded = outputs
    # A last bit can tip the rounding of an element, but that is rare beside what rounding them all does.
    assert (native - reference).norm() < (reference - unrounded).norm() / 10


def test_a_cache_must_say_what_its_bytes_stand_for(ops):
    with pytest.raises(ValueError, match=r"float32, bfloat16 or float16, not torch\.int8"):
        filled(ops, randn(3, 1, 8), randn(3, 1, 8), 4, torch.int8)
