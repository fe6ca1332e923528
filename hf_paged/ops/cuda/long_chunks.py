"""Long prompt chunks go to torch's FlashAttention, whose larger tiles should repay the copy of their keys."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from hf_paged.ops.operands import AttentionBatch, AttentionParams

MAX_SHORT_PAIRS = 1 << 21  # Of a chunk's queries times its context.


def torch_serves(query: Tensor, cache: Tensor, batch: AttentionBatch, params: AttentionParams) -> bool:
    longest = max(context_len for _, _, context_len, _ in batch.long_chunks)
    sees_all = not any(0 < limit < longest for limit in (params.window, params.chunk))
    is_plain = not params.soft_cap and params.sinks is None and params.alibi_slopes is None
    if not (sees_all and is_plain and cache.dtype == query.dtype and cache.shape[3] == 2 * query.shape[2]):
        return False
    queries, keys = query[None].transpose(1, 2), cache[:1, :, :, : query.shape[2]]
    return can_use_flash_attention(SDPAParams(queries, keys, keys, None, 0.0, False, True))


def attend(query: Tensor, cache: Tensor, batch: AttentionBatch, scale: float, output: Tensor) -> None:
    """Fills the long chunks' rows of `output`."""
    by_head = cache.flatten(2).view(torch.int64).transpose(0, 1)  # Torch gathers an element at a time, so wide ones.
    for first, num_queries, context_len, table_start in batch.long_chunks:
        table = batch.block_tables[table_start : table_start + -(-context_len // cache.shape[2])]
        both = by_head.index_select(1, table).view(cache.dtype).view(1, cache.shape[1], -1, cache.shape[3])
        tokens = slice(first, first + num_queries)
        # Unlike `scaled_dot_product_attention`, this puts the queries at the end of the context.
        attended = torch.ops.aten._scaled_dot_product_flash_attention(
            query[None, tokens].transpose(1, 2), *both[:, :, :context_len].chunk(2, dim=3), is_causal=True, scale=scale
        )
        output[tokens] = attended[0][0].transpose(0, 1)
