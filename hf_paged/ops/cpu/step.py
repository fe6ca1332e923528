"""Checks of what a step hands to every layer: the cache, the batch, heads and rotations.

They run several times a layer, so each starts with a quick test. Only what fails that goes to the full check in
`hf_paged.ops.checks`, which finds the fault and words it.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cpu import structs
from hf_paged.ops.operands import AttentionBatch, KVBlocks, Rope

_MAX_HEAD_DIM = 576  # As in csrc/cpu/operands.h.


class CacheLayer(NamedTuple):
    """The struct `Cache`."""

    address: int
    dtype_code: int
    num_blocks: int
    num_kv_heads: int
    block_size: int
    key_dim: int
    value_dim: int
    is_int8: bool


class _Plan(NamedTuple):
    native: ModuleType
    block_size: int
    shape: torch.Size  # Of the slots.
    batch: Any


def unsupported(dtype: torch.dtype, key_dim: int, value_dim: int, block_size: int) -> str | None:
    return checks.unsupported_cache(dtype, key_dim, value_dim, block_size, _MAX_HEAD_DIM)


def checked_cache(blocks: KVBlocks, layer: int) -> CacheLayer:
    if (layout := blocks.checked.get(layer)) is None:
        checks.check_layer(blocks, layer, "cpu", _MAX_HEAD_DIM)
        cache, code = blocks.layers[layer], structs.DTYPE_CODES[blocks.dtype_of(layer)]
        num_blocks, num_kv_heads, block_size, _ = cache.shape
        dims, is_int8 = (blocks.key_dims[layer], blocks.value_dim(layer)), cache.dtype == torch.int8
        layout = CacheLayer(cache.data_ptr(), code, num_blocks, num_kv_heads, block_size, *dims, is_int8)
        blocks.checked[layer] = layout
    return layout


def checked_batch(native: ModuleType, batch: AttentionBatch, block_size: int) -> Any:
    """The native copy of the batch's indices, made and checked at the step's first layer."""
    plan = batch.plan
    if not (type(plan) is _Plan and plan.native is native and plan.block_size == block_size):
        columns = batch.slots, batch.query_starts, batch.context_lens, batch.table_starts, batch.block_tables
        is_plain = all(x.ndim == 1 and _is_dense(x, torch.int32) for x in columns)
        if not (is_plain and columns[1].numel() - 1 == columns[2].numel() == columns[3].numel()):
            checks.check_batch(batch, structs.CPU)
        indices = native.Batch(*map(structs.indices, columns), block_size)
        plan = batch.plan = _Plan(native, block_size, batch.slots.shape, indices)
    elif plan.shape != batch.slots.shape:
        raise ValueError("the batch has changed since its plan was made")
    return plan.batch


def checked_heads(name: str, heads: Tensor, dtype: torch.dtype, shape: tuple[int, int, int]) -> Tensor:
    """The same tensor, or a copy in which each head is dense."""
    if not (heads.shape == shape and heads.dtype is dtype and heads.is_cpu and heads.data_ptr()):
        checks.check_tensor(name, heads, structs.CPU, dtype, shape, contiguous=False)
    return heads if heads.stride()[2] == 1 else heads.contiguous()


def checked_query(query: Tensor, blocks: KVBlocks, layer: int, layout: CacheLayer, batch: AttentionBatch) -> Tensor:
    num_heads = query.shape[1] if query.ndim == 3 else 0
    if not num_heads or num_heads % layout.num_kv_heads:
        checks.check_layer_query(query, blocks, layer, batch)
    return checked_heads("query", query, blocks.dtype_of(layer), (batch.plan.shape[0], num_heads, layout.key_dim))


def checked_rope(rope: Rope, cache: Tensor, key_dim: int, batch: AttentionBatch) -> Rope:
    cos, sin = rope
    shape = cos.shape
    fits = len(shape) == 2 and shape[0] == batch.plan.shape[0] and 2 * shape[1] <= key_dim and sin.shape == shape
    if fits and _is_dense(cos, torch.float32) and _is_dense(sin, torch.float32):
        return rope
    return checks.checked_rope(rope, cache, key_dim, batch)


def _is_dense(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() != 0
