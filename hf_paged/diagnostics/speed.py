"""Paged attention against torch's on contiguous memory, and against a plain copy."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import AttentionParams, KVBlocks
from hf_paged.ops.selfcheck import HeadShape, dense_batch


class Step(NamedTuple):
    batch_size: int
    num_queries: int  # 1, or the whole context.
    context_len: int


class AttentionTimes(NamedTuple):
    error: float  # Against SDPA, as a share of its largest value.
    paged_seconds: float
    sdpa_seconds: float
    cache_bytes: int


def time_attention(
    ops: Ops, device: torch.device, dtype: torch.dtype, block_size: int, shape: HeadShape, step: Step
) -> AttentionTimes:
    """The keys and values of `shape` must be equally wide."""
    num_heads, num_kv_heads, head_dim, _ = shape
    batch_size, num_queries, context_len = step
    generator = torch.Generator(device).manual_seed(0)
    query, key, value = (
        torch.randn((batch_size * length, heads, head_dim), generator=generator, dtype=dtype, device=device)
        for length, heads in ((num_queries, num_heads), (context_len, num_kv_heads), (context_len, num_kv_heads))
    )
    num_blocks = batch_size * -(-context_len // block_size)
    tables = torch.randperm(num_blocks, generator=generator, device=device).int().view(batch_size, -1)
    layer = ops.empty_blocks((num_blocks, num_kv_heads, block_size, 2 * head_dim), dtype, device)
    blocks = KVBlocks([layer], [head_dim])
    # Without RoPE the write makes no use of a query, so the key stands in for it.
    ops.write_kv(key, key, value, blocks, 0, dense_batch(((context_len,) * 2,) * batch_size, tables, block_size), None)
    batch = dense_batch(((num_queries, context_len),) * batch_size, tables, block_size)
    dense = [tensor.unflatten(0, (batch_size, -1)).transpose(1, 2).contiguous() for tensor in (query, key, value)]
    if num_queries == 1:  # A group's heads as the queries of one head, so that SDPA too reads each key only once.
        dense[0] = dense[0].view(batch_size, num_kv_heads, -1, head_dim)

    def paged() -> torch.Tensor:
        return ops.attention(query, blocks, 0, batch, AttentionParams(head_dim**-0.5))

    def sdpa() -> torch.Tensor:
        return scaled_dot_product_attention(dense[0], dense[1], dense[2], is_causal=num_queries > 1, enable_gqa=True)

    expected = sdpa().reshape(batch_size, num_heads, num_queries, head_dim).transpose(1, 2).flatten(0, 1).float()
    error = float((paged() - expected).abs().max() / expected.abs().max())
    return AttentionTimes(error, _seconds(paged, device), _seconds(sdpa, device), key.nbytes + value.nbytes)


def copy_bandwidth(device: torch.device, num_bytes: int) -> float:
    """Bytes a second, read and written together."""
    source, target = torch.ones((2, num_bytes // 4), device=device)
    return 2 * num_bytes / _seconds(lambda: target.copy_(source), device)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    num_calls = 20 if on_gpu else 1  # Queued behind each other, launches cost a GPU no time.
    times = []
    for _ in range(8):
        started = perf_counter()
        for _ in range(num_calls):
            work()
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append((perf_counter() - started) / num_calls)
    return median(times[1:])  # The first round warms up, and waits for earlier work.
