"""Timings of single operations, on the device and with the kernels that a model's engine uses."""

import math
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from hf_paged.bench.serving.hardware import Hardware
from hf_paged.config import PagedConfig
from hf_paged.engine.request import Request
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import AttentionBatch, AttentionParams, KVBlocks, Linear
from hf_paged.ops.selection import select_ops
from hf_paged.ops.selfcheck import HeadShape
from hf_paged.patching.patch import patch

_HEADS, _HEAD_DIM = 40, 128  # The heads of OPT-13B.
_MATRIX = (16384, 4096)  # Larger than the caches of a CPU or a GPU.


class Microbenchmarks:
    def __init__(self, model: Any, repeats: int) -> None:
        self._model = model
        self._repeats = repeats
        self._ones = partial(torch.ones, dtype=model.dtype, device=model.device)

    def hardware(self) -> Hardware:
        """This machine's figures for the cost model, from one large matrix and no run of the engine."""
        weight, ops = self._ones(_MATRIX), self._ops(16)
        many_rows = 1024 if weight.is_cuda else 128  # Enough for the arithmetic to take longer than the reads.
        reading, multiplying = (
            self._seconds(partial(ops.linear, self._ones(rows, _MATRIX[1]), Linear(weight, None)))
            for rows in (1, many_rows)
        )
        flops = 2 * many_rows * weight.numel() / multiplying
        return Hardware(flops=flops, memory_bandwidth=weight.nbytes / reading, value_bytes=weight.itemsize)

    def paged_attention(self, num_sequences: int, context_len: int, block_size: int) -> float:
        """Seconds for one layer of a decode step, with the blocks in a random order."""
        ops, device, table_len = self._ops(block_size), self._model.device, context_len // block_size
        num_blocks = num_sequences * table_len
        layer = ops.empty_blocks((num_blocks, _HEADS, block_size, 2 * _HEAD_DIM), self._model.dtype, device)
        rows = torch.arange(num_sequences + 1, dtype=torch.int32, device=device)
        tables = torch.randperm(num_blocks, generator=torch.Generator().manual_seed(0)).to(device, torch.int32)
        slots = tables[table_len - 1 :: table_len] * block_size + block_size - 1
        context_lens = torch.full_like(slots, context_len)
        batch = AttentionBatch(slots, rows, context_lens, rows[:-1] * table_len, tables, 1)
        query = self._ones(num_sequences, _HEADS, _HEAD_DIM)
        blocks, params = KVBlocks([layer.fill_(1)], [_HEAD_DIM]), AttentionParams(1 / math.sqrt(_HEAD_DIM))
        return self._seconds(lambda: ops.attention(query, blocks, 0, batch, params))

    def torch_attention(self, num_sequences: int, context_len: int) -> float:
        """The same work for torch's kernel, on contiguous tensors."""
        query, key, value = (self._ones(num_sequences, _HEADS, n, _HEAD_DIM) for n in (1, context_len, context_len))
        return self._seconds(lambda: scaled_dot_product_attention(query, key, value))

    def swap(self, num_tokens: int, block_size: int) -> float:
        """Seconds to swap one sequence out and in again."""
        cache, blocks = self._engine(num_tokens, block_size).cache, list(range(num_tokens // block_size))
        cache.release()
        cache.grow(len(blocks))

        def out_and_in() -> None:
            cache.swap_out(0, blocks)
            cache.swap_in(0, blocks, blocks)

        return self._seconds(out_and_in)

    def recompute(self, num_tokens: int, block_size: int) -> float:
        engine = self._engine(num_tokens, block_size)
        return self._seconds(lambda: engine.generate([Request([1] * num_tokens, max_new_tokens=1)]))

    def _engine(self, num_tokens: int, block_size: int) -> Any:
        config = PagedConfig(
            block_size=block_size, num_blocks=num_tokens // block_size, prefix_caching=False, speculation="off"
        )
        return patch(self._model, config).engine

    def _ops(self, block_size: int) -> Ops:
        shape = HeadShape(_HEADS, _HEADS, _HEAD_DIM, _HEAD_DIM)
        return select_ops("auto", {self._model.device}, self._model.dtype, block_size, [shape])

    def _seconds(self, work: Callable[[], Any]) -> float:
        """The median time of a call, after one call to warm up."""
        times = []
        for _ in range(1 + self._repeats):
            start = perf_counter()
            work()
            if self._model.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(perf_counter() - start)
        return median(times[1:])
