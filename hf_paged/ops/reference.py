"""The plain-torch backend: the standard for the native kernels, and their stand-in on any device."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import AttentionBatch, AttentionParams, KVBlocks, Rope

# Bounds the gathered context and the mask of one attention call.
_MAX_GATHERED_TOKENS = 1 << 15


class _Bucket(NamedTuple):
    """Sequences with equally many queries and similar contexts, padded into one dense call."""

    tokens: Tensor  # [seqs, queries]
    blocks: Tensor  # [seqs, context]
    offsets: Tensor  # [seqs, context]
    distances: Tensor  # [seqs, 1, queries, context]: from the key's position to the query's
    visible: Tensor  # In the same shape.


class _Plan(NamedTuple):
    stored_tokens: Tensor | slice
    buckets: dict[tuple[int, int], list[_Bucket]]  # By window and chunk.


class ReferenceOps(Ops):
    name = "reference"

    def write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None,
    ) -> Tensor:  # fmt: skip
        if rope is not None:
            query, key = rotate(query, rope), rotate(key, rope)
        cache = blocks.layers[layer]
        block_size, stored = cache.shape[2], _plan(batch).stored_tokens
        slots = batch.slots[stored].long()
        cache[slots // block_size, :, slots % block_size] = _joined(key[stored], value[stored], cache.dtype)
        return query

    def read_kv(self, blocks: KVBlocks, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        cache = blocks.layers[layer]
        return _split(cache[slots // cache.shape[2], :, slots % cache.shape[2]], blocks, layer)

    def attention(
        self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, params: AttentionParams
    ) -> Tensor:
        cache = blocks.layers[layer]
        output = query.new_zeros((*query.shape[:2], blocks.value_dim(layer)))
        for bucket in _buckets(batch, cache.shape[2], params):
            key, value = _split(cache[bucket.blocks, :, bucket.offsets].transpose(1, 2), blocks, layer)
            attended = _attend(query[bucket.tokens].transpose(1, 2), key, value, bucket, params)
            output[bucket.tokens] = attended.transpose(1, 2).to(output.dtype)
        return output


def _joined(key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """As the cache stores them: side by side, and in an int8 one followed by their scales."""
    if dtype != torch.int8:
        return torch.cat((key, value), dim=-1)
    parts, scales = [], []
    for heads in (key.float(), value.float()):
        exact = heads.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        rounded_up = ((exact.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
        scales.append(torch.where(exact.isfinite(), rounded_up, torch.nan))
        parts.append((heads / rounded_up).round().to(dtype))
    return torch.cat((*parts, torch.cat(scales, dim=-1).bfloat16().view(dtype)), dim=-1)


def _split(both: Tensor, blocks: KVBlocks, layer: int) -> tuple[Tensor, Tensor]:
    key_dim, dtype = blocks.key_dims[layer], blocks.dtype_of(layer)
    key, value, rest = both.tensor_split([key_dim, key_dim + blocks.value_dim(layer)], dim=-1)
    if both.dtype != torch.int8:
        return key, value
    scales = rest.clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
    return (key * scales[..., :1]).to(dtype), (value * scales[..., 1:]).to(dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, bucket: _Bucket, params: AttentionParams) -> Tensor:
    """All three are `[seqs, heads, tokens, features]`."""
    if not params.soft_cap and params.sinks is None and params.alibi_slopes is None:
        return functional.scaled_dot_product_attention(
            query, key, value, bucket.visible, scale=params.scale, enable_gqa=True
        )
    wide, group = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
    key, value = (x.to(wide).repeat_interleave(group, dim=1) for x in (key, value))
    scores = query.to(wide) @ key.mT * params.scale
    if params.soft_cap:
        scores = (scores / params.soft_cap).tanh() * params.soft_cap
    if params.alibi_slopes is not None:
        scores = scores - params.alibi_slopes[:, None, None] * bucket.distances
    scores = scores.masked_fill(~bucket.visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if params.sinks is not None:
        total = torch.logaddexp(total, params.sinks[:, None, None])
    return (scores - total).exp().to(wide) @ value


def rotate(heads: Tensor, rope: Rope) -> Tensor:
    cos, sin, half = rope.cos[:, None], rope.sin[:, None], rope.cos.shape[1]
    first, second, rest = heads.tensor_split([half, 2 * half], dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1).to(heads.dtype)


def _plan(batch: AttentionBatch) -> _Plan:
    if not isinstance(batch.plan, _Plan):
        batch.plan = _Plan(slice(None) if batch.context_lens.all() else batch.slots >= 0, {})
    return batch.plan


def _buckets(batch: AttentionBatch, block_size: int, params: AttentionParams) -> list[_Bucket]:
    known, span = _plan(batch).buckets, (params.window, params.chunk)
    if span not in known:
        starts = batch.query_starts.tolist()
        alike: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
        for seq, context_len in enumerate(batch.context_lens.tolist()):
            if context_len:
                num_queries = starts[seq + 1] - starts[seq]
                first = params.first_visible(context_len - num_queries)
                alike[num_queries, (context_len - first).bit_length()].append((seq, first, context_len))
        known[span] = []
        for (num_queries, context_bits), seqs in alike.items():
            most = max(1, _MAX_GATHERED_TOKENS >> context_bits)
            for start in range(0, len(seqs), most):
                known[span].append(_bucket(batch, seqs[start : start + most], num_queries, block_size, params))
    return known[span]


def _bucket(
    batch: AttentionBatch, seqs: list[tuple[int, int, int]], num_queries: int, block_size: int, params: AttentionParams
) -> _Bucket:
    """`seqs` has each one's index, the first position that it reads, and its context length."""
    device = batch.slots.device
    rows, firsts, context_lens = torch.tensor(seqs, device=device).split(1, dim=1)
    queries = torch.arange(num_queries, device=device)
    columns = firsts + torch.arange(max(end - first for _, first, end in seqs), device=device)
    query_positions = (context_lens - num_queries + queries)[:, None, :, None]
    distances = query_positions - columns[:, None, None]
    visible = distances >= 0
    if params.window:
        visible &= distances < params.window
    if params.chunk:
        visible &= distances <= query_positions % params.chunk
    # Padding repeats the last real token: an unused slot may hold NaN, which a mask does not hide.
    positions = torch.minimum(columns, context_lens - 1)
    return _Bucket(
        tokens=batch.query_starts[rows] + queries,
        blocks=batch.block_tables[batch.table_starts[rows] + positions // block_size].long(),
        offsets=positions % block_size,
        distances=distances,
        visible=visible,
    )
