"""A small comparison of a backend's kernels with the reference, on the device that will run them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import Activation, AttentionBatch, AttentionParams, KVBlocks, Linear, Norm, Rope, StateBatch
from hf_paged.ops.reference import ReferenceOps

# A few roundings in each type, as a share of the largest value.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# (queries, context) for each sequence: prompts, then prompt chunks beside a decode, then decodes alone.
_STEPS = (((600, 600), (70, 70), (3, 3)), ((1, 601), (21, 91), (2, 5)), ((1, 602), (1, 92), (1, 6)))


class HeadShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int


class _ExactReference(ReferenceOps):
    """If the user allows TF32, torch's float32 products are coarser than the kernels' own."""

    def attention(
        self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, params: AttentionParams
    ) -> Tensor:
        wide = KVBlocks([blocks.layers[layer].double()], [blocks.key_dims[layer]])
        return super().attention(query.double(), wide, 0, batch, params)

    def grouped_linear(self, hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
        wide = Linear(experts.weight.double(), None if experts.bias is None else experts.bias.double())
        return super().grouped_linear(hidden.double(), group_starts, wide)


class _Inputs:
    """The same random inputs for each backend. The user's own random state stays untouched."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, self.dtype)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, generator=self._generator, device="cpu").to(self.device, torch.int32)

    def indices(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def find_mismatch(
    ops: Ops, device: torch.device, dtype: torch.dtype, block_size: int, shapes: Sequence[HeadShape]
) -> str | None:
    """What went wrong first, or None if every kernel agrees with the reference."""
    try:
        for kernel, error in kernel_errors(ops, device, dtype, block_size, shapes):
            if not error <= tolerance(dtype):
                setting = f"{dtype}, blocks of {block_size} and {list(shapes)}"
                return f"{kernel} is off by {error:.2g} of its largest value, for {setting}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return str(error)
    return None


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE[dtype]


def kernel_errors(
    ops: Ops, device: torch.device, dtype: torch.dtype, block_size: int, shapes: Sequence[HeadShape]
) -> list[tuple[str, float]]:
    """Each kernel's largest error, as a share of the largest right value. A kernel may come several times."""

    def results(backend: Ops) -> Iterator[tuple[str, Tensor]]:
        inputs = _Inputs(device, dtype)
        for shape in shapes:
            yield from _attention_results(backend, inputs, block_size, shape)
        yield from _row_results(backend, inputs)
        yield from _delta_rule_results(backend, inputs)

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return [
            (kernel, float((got.float() - want.float()).abs().max() / want.float().abs().max()))
            for (kernel, got), (_, want) in zip(results(ops), results(_ExactReference()), strict=True)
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


def _attention_results(ops: Ops, inputs: _Inputs, block_size: int, shape: HeadShape) -> Iterator[tuple[str, Tensor]]:
    num_heads, num_kv_heads, key_dim, value_dim = shape
    width = _STEPS[-1][0][1] // block_size + 1
    tables, spare = inputs.permutation(6 * width).view(2, 3, width)
    layer = ops.empty_blocks((6 * width, num_kv_heads, block_size, key_dim + value_dim), inputs.dtype, inputs.device)
    blocks, plain = KVBlocks([layer.fill_(torch.nan)], [key_dim]), AttentionParams(key_dim**-0.5)
    sinks, slopes = inputs.normal(num_heads).float() + 5, inputs.normal(num_heads).float().abs() / 20
    variants = {
        "window and soft cap": plain._replace(window=50, soft_cap=1.5),
        "chunks and ALiBi": plain._replace(chunk=80, alibi_slopes=slopes),
        "sinks": plain._replace(sinks=sinks),
    }
    # All of a head turns, then a part that is no multiple of a vector's length, then half.
    nums_angles = key_dim // 2, 3, key_dim // 4
    for name, lengths, num_angles in zip(("prompt", "mixed", "decode"), _STEPS, nums_angles, strict=True):
        batch = dense_batch(lengths, tables, block_size)
        heads = (num_heads, key_dim), (num_kv_heads, key_dim), (num_kv_heads, value_dim)
        query, key, value = (inputs.normal(len(batch.slots), *size) for size in heads)
        angles = inputs.normal(len(batch.slots), num_angles).float()
        query = ops.write_kv(query, key, value, blocks, 0, batch, Rope(angles.cos(), angles.sin()))
        yield "cache write", query
        yield "cache read", torch.cat(ops.read_kv(blocks, 0, batch.slots[-30:].long()), dim=2)
        yield f"{name} attention", ops.attention(query, blocks, 0, batch, plain)
        if name == "mixed":
            for variant, params in variants.items():
                output = ops.attention(query, blocks, 0, batch, params)
                # Apart, since the long context's values are small beside the others and would hide an error.
                yield from ((variant, output[:1]), (variant, output[1:]))
    ops.copy_blocks(blocks, torch.stack((tables.flatten(), spare.flatten()), dim=1))
    yield "block copy", ops.attention(query, blocks, 0, dense_batch(_STEPS[-1], spare, block_size), plain)


def _row_results(ops: Ops, inputs: _Inputs) -> Iterator[tuple[str, Tensor]]:
    size, normal = 576, inputs.normal
    hidden, other = normal(5, size), normal(5, size)
    yield "RMS norm", ops.norm(hidden, Norm(normal(size), None, 1e-5, centered=False, weight_offset=1.0))
    yield "residual and norm", torch.cat(ops.add_norm(hidden, other, Norm(normal(size), normal(size), 1e-5, True)))
    for activation in get_args(Activation):
        yield "activation", ops.activate(hidden, activation)
        yield "gated activation", ops.activate(hidden, activation, other)
    linear = Linear(normal(100, size), normal(100))
    yield "matmul", torch.cat((ops.linear(hidden, linear), ops.linear(normal(70, size), linear)))
    yield "top-k", ops.top_k(ops.logits(hidden, linear), 4, with_logsumexp=False).values
    for weight in (normal(3, 24, 64), normal(3, 64, 24).mT):
        experts = Linear(weight, normal(3, 24))
        yield "grouped matmul", ops.grouped_linear(normal(7, 64), inputs.indices(0, 5, 5, 7), experts)


def _delta_rule_results(ops: Ops, inputs: _Inputs) -> Iterator[tuple[str, Tensor]]:
    query, key, value = inputs.normal(4, 1, 128), inputs.normal(4, 1, 128), inputs.normal(4, 2, 40)
    log_decay, beta = -inputs.normal(4, 2).float().abs(), inputs.normal(4, 2).float().sigmoid()
    states, batch = inputs.normal(3, 2, 128, 40).float(), StateBatch(inputs.indices(0, 3, 4), inputs.indices(2, 0))
    yield "gated delta rule", ops.gated_delta_rule(query, key, value, log_decay, beta, states, batch)
    yield "gated delta rule", states
