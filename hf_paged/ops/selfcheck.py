"""A small comparison of a backend's kernels with the reference, on the device that will run them."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.ops.interface import AttentionBatch, KVBlocks, Linear, Norm, Ops, Rope
from hf_paged.ops.reference import ReferenceOps

# A few roundings in each type, as a share of the largest value.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# (queries, context) for each sequence: prompts, then prompt chunks beside a decode, then decodes alone.
_STEPS = (((600, 600), (70, 70), (3, 3)), ((1, 601), (21, 91), (2, 5)), ((1, 602), (1, 92), (1, 6)))


class HeadShape(NamedTuple):
    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_size: int


class _ExactReference(ReferenceOps):
    def attention(self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, scale: float) -> Tensor:
        # If the user allows TF32, torch's float32 attention is coarser than the kernels' own.
        return super().attention(query.double(), KVBlocks([blocks.layers[layer].double()]), 0, batch, scale)


def find_mismatch(ops: Ops, device: torch.device, shape: HeadShape) -> str | None:
    """What went wrong first, or None if every kernel agrees with the reference."""
    try:
        for kernel, error in kernel_errors(ops, device, shape):
            if not error <= tolerance(shape.dtype):
                return f"{kernel} is off by {error:.2g} of its largest value, for {shape}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return str(error)
    return None


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE[dtype]


def kernel_errors(ops: Ops, device: torch.device, shape: HeadShape) -> list[tuple[str, float]]:
    """Each kernel's largest error, as a share of the largest right value."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        pairs = zip(_results(ops, device, shape), _results(_ExactReference(), device, shape), strict=True)
        return [
            (kernel, float((got.float() - want.float()).abs().max() / want.float().abs().max()))
            for (kernel, got), (_, want) in pairs
        ]


def dense_batch(lengths: tuple[tuple[int, int], ...], tables: Tensor, block_size: int) -> AttentionBatch:
    """A step of (queries, context) for each row of the int32 `tables`."""
    queries, contexts = zip(*lengths, strict=True)
    slots = []
    for table, num_queries, context in zip(tables, queries, contexts, strict=True):
        positions = torch.arange(context - num_queries, context, device=tables.device)
        slots.append(table[positions // block_size] * block_size + positions % block_size)
    columns = [0, *accumulate(queries)], contexts, range(0, tables.numel(), tables.shape[1])
    starts, lens, table_starts = (torch.tensor(column, dtype=torch.int32, device=tables.device) for column in columns)
    return AttentionBatch(torch.cat(slots).int(), starts, lens, table_starts, tables.flatten(), max(queries))


def _results(ops: Ops, device: torch.device, shape: HeadShape) -> Iterator[tuple[str, Tensor]]:
    dtype, num_heads, num_kv_heads, head_dim, block_size = shape
    generator = torch.Generator().manual_seed(0)  # The user's own random state stays untouched.

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    width = _STEPS[-1][0][1] // block_size + 1
    tables, spare = torch.randperm(6 * width, generator=generator, device="cpu").int().to(device).view(2, 3, width)
    layer = ops.empty_blocks((6 * width, 2, num_kv_heads, block_size, head_dim), dtype, device)
    blocks = KVBlocks([layer.fill_(torch.nan)])
    for name, lengths in zip(("prompt attention", "mixed attention", "decode attention"), _STEPS, strict=True):
        batch = dense_batch(lengths, tables, block_size)
        query, key, value = (random(len(batch.slots), n, head_dim) for n in (num_heads, num_kv_heads, num_kv_heads))
        angles = random(len(batch.slots), head_dim // 2).float()
        query = ops.write_kv(query, key, value, blocks, 0, batch, Rope(angles.cos(), angles.sin()))
        yield "cache write", query
        yield name, ops.attention(query, blocks, 0, batch, head_dim**-0.5)
    ops.copy_blocks(blocks, torch.stack((tables.flatten(), spare.flatten()), dim=1))
    yield "block copy", ops.attention(query, blocks, 0, dense_batch(_STEPS[-1], spare, block_size), head_dim**-0.5)

    size = num_heads * head_dim
    hidden, other = random(5, size), random(5, size)
    yield "RMS norm", ops.norm(hidden, Norm(random(size), None, 1e-5, centered=False))
    yield "residual and norm", torch.cat(ops.add_norm(hidden, other, Norm(random(size), random(size), 1e-5, True)))
    yield "gated activation", ops.silu_mul(hidden, other)
    linear = Linear(random(100, size), random(100))
    yield "matmul", torch.cat((ops.linear(hidden, linear), ops.linear(random(70, size), linear)))
    yield "top-k", ops.top_k(ops.logits(hidden, linear), 4, with_logsumexp=False).values
