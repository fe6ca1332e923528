"""The plain-torch backend: the standard for the native kernels, and their stand-in on any device."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.ops.interface import AttentionBatch, KVBlocks, Ops, Rope

# Bounds the gathered context and the mask of one attention call.
_MAX_GATHERED_TOKENS = 1 << 15


class _Bucket(NamedTuple):
    """Sequences with equally many queries and similar contexts, padded into one dense call."""

    tokens: Tensor  # [seqs, queries]
    blocks: Tensor  # [seqs, context]
    offsets: Tensor  # [seqs, context]
    visible: Tensor  # [seqs, 1, queries, context]


class _Plan(NamedTuple):
    stored_tokens: Tensor | slice
    buckets: list[_Bucket]


class ReferenceOps(Ops):
    name = "reference"

    def write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None,
    ) -> Tensor:  # fmt: skip
        if rope is not None:
            query, key = _rotate(query, rope), _rotate(key, rope)
        cache = blocks.layers[layer]
        block_size = cache.shape[3]
        stored = _plan(batch, block_size).stored_tokens
        slots = batch.slots[stored].long()
        cache[slots // block_size, :, :, slots % block_size] = torch.stack((key[stored], value[stored]), dim=1)
        return query

    def attention(self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, scale: float) -> Tensor:
        cache = blocks.layers[layer]
        output = query.new_zeros(query.shape)
        for bucket in _plan(batch, cache.shape[3]).buckets:
            key, value = cache[bucket.blocks, :, :, bucket.offsets].permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(
                query[bucket.tokens].transpose(1, 2), key, value, bucket.visible, scale=scale, enable_gqa=True
            )
            output[bucket.tokens] = attended.transpose(1, 2).to(output.dtype)
        return output


def _rotate(heads: Tensor, rope: Rope) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = rope.cos[:, None], rope.sin[:, None]
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(heads.dtype)


def _plan(batch: AttentionBatch, block_size: int) -> _Plan:
    if isinstance(batch.plan, _Plan):
        return batch.plan
    starts, context_lens = batch.query_starts.tolist(), batch.context_lens.tolist()
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for seq, context_len in enumerate(context_lens):
        if context_len:
            alike[starts[seq + 1] - starts[seq], context_len.bit_length()].append(seq)
    buckets = []
    for (num_queries, context_bits), seqs in alike.items():
        most = max(1, _MAX_GATHERED_TOKENS >> context_bits)
        for first in range(0, len(seqs), most):
            some = seqs[first : first + most]
            buckets.append(_bucket(batch, some, num_queries, max(context_lens[seq] for seq in some), block_size))
    batch.plan = _Plan(slice(None) if all(context_lens) else batch.slots >= 0, buckets)
    return batch.plan


def _bucket(batch: AttentionBatch, seqs: list[int], num_queries: int, width: int, block_size: int) -> _Bucket:
    device = batch.slots.device
    rows = torch.tensor(seqs, device=device)[:, None]
    queries, columns = torch.arange(num_queries, device=device), torch.arange(width, device=device)
    context_lens = batch.context_lens[rows].long()
    # Padding repeats the last real token: an unused slot may hold NaN, which a mask does not hide.
    positions = torch.minimum(columns, context_lens - 1)
    return _Bucket(
        tokens=batch.query_starts[rows] + queries,
        blocks=batch.block_tables[batch.table_starts[rows] + positions // block_size].long(),
        offsets=positions % block_size,
        visible=(columns <= (context_lens - num_queries + queries)[:, :, None])[:, None],
    )
