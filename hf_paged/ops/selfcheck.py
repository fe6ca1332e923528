"""A small comparison of a backend's kernels with the reference, on the device that will run them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.cuda.pick_check import pick_error
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import (
    SCALE_BYTES,
    Activation,
    AdapterBatch,
    Adapters,
    AttentionBatch,
    AttentionParams,
    KVBlocks,
    Linear,
    LowRank,
    Norm,
    Rope,
    StateBatch,
)
from hf_paged.ops.out_of_memory import is_out_of_memory
from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.ops.reference import ReferenceOps

# A few roundings in each type, as a share of the largest value.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# (queries, context) for each sequence: prompts, then prompt chunks beside a decode, then decodes alone.
_STEPS = (((600, 600), (70, 70), (3, 3)), ((1, 601), (21, 91), (2, 5)), ((1, 602), (1, 92), (1, 6)))
# An int8 cache changes only how keys are loaded, so two tiles of them will do.
_INT8_STEPS = (((70, 70), (9, 9), (3, 3)), ((1, 71), (21, 30), (2, 5)), ((1, 72), (1, 31), (1, 6)))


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
        cache = blocks.layers[layer]
        wide = KVBlocks(
            [cache.double() if cache.is_floating_point() else cache], [blocks.key_dims[layer]], torch.float64
        )
        return super().attention(query.double(), wide, 0, batch, params)

    def grouped_linear(self, hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
        weight, bias, _ = experts
        wide = weight.double() if isinstance(weight, Tensor) else weight.dequantize(torch.float64)
        return super().grouped_linear(
            hidden.double(), group_starts, Linear(wide, None if bias is None else bias.double())
        )


class _Inputs:
    """The same random inputs for each backend. The user's own random state stays untouched."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, self.dtype)

    def coarse(self, *size: int) -> Tensor:
        """Of 8 significant bits, so that no int8 scale hangs on the last bit of a division."""
        return self.normal(*size).bfloat16().to(self.dtype)

    def integers(self, low: int, high: int, *size: int) -> Tensor:
        return torch.randint(low, high, size, generator=self._generator, device="cpu").to(self.device)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, generator=self._generator, device="cpu").to(self.device, torch.int32)

    def indices(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def find_mismatch(
    ops: Ops, device: torch.device, dtype: torch.dtype, block_size: int, shapes: Sequence[HeadShape]
) -> str | None:
    """What went wrong first, or None if every kernel agrees with the reference."""
    try:
        for kernel, error in kernel_errors(ops, device, dtype, block_size, shapes, with_quantized=True):
            if not error <= tolerance(dtype):
                setting = f"{dtype}, blocks of {block_size} and {list(shapes)}"
                return f"{kernel} is off by {error:.2g} of its largest value, for {setting}"
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return str(error)
    return None


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE[dtype]


def kernel_errors(
    ops: Ops, device: torch.device, dtype: torch.dtype, block_size: int, shapes: Sequence[HeadShape],
    with_quantized: bool = False,
) -> list[tuple[str, float]]:  # fmt: skip
    """Each kernel's largest error, as a share of the largest right value. A kernel may come several times."""

    def results(backend: Ops) -> Iterator[tuple[str, Tensor]]:
        inputs = _Inputs(device, dtype)
        for shape in shapes:
            yield from _attention_results(backend, inputs, block_size, shape)
        yield from _row_results(backend, inputs)
        yield from _delta_rule_results(backend, inputs)
        yield from _adapter_results(backend, inputs)
        if with_quantized:
            for shape in shapes:
                yield from _attention_results(backend, inputs, block_size, shape, is_int8=True)
            yield from _quantized_results(backend, inputs)

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        errors = [
            (kernel, float((got.float() - want.float()).abs().max() / want.float().abs().max()))
            for (kernel, got), (_, want) in zip(results(ops), results(_ExactReference()), strict=True)
        ]
        if isinstance(ops, CudaOps):
            errors.append(("token choice", pick_error(ops, device)))
    return errors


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


def _attention_results(
    ops: Ops, inputs: _Inputs, block_size: int, shape: HeadShape, is_int8: bool = False
) -> Iterator[tuple[str, Tensor]]:
    num_heads, num_kv_heads, key_dim, value_dim = shape
    steps, prefix, draw = (_INT8_STEPS, "int8 ", inputs.coarse) if is_int8 else (_STEPS, "", inputs.normal)
    width = steps[-1][0][1] // block_size + 1
    tables, spare = inputs.permutation(6 * width).view(2, 3, width)
    size = 6 * width, num_kv_heads, block_size, key_dim + value_dim + SCALE_BYTES * is_int8
    layer = ops.empty_blocks(size, torch.int8 if is_int8 else inputs.dtype, inputs.device)
    layer.view(torch.int8).fill_(-1)  # NaN in every float dtype.
    blocks, plain = KVBlocks([layer], [key_dim], inputs.dtype), AttentionParams(key_dim**-0.5)
    sinks, slopes = inputs.normal(num_heads).float() + 5, inputs.normal(num_heads).float().abs() / 20
    variants = {
        "window and soft cap": plain._replace(window=50, soft_cap=1.5),
        "chunks and ALiBi": plain._replace(chunk=80, alibi_slopes=slopes),
        "sinks": plain._replace(sinks=sinks),
    }
    # All of a head turns, then a part that is no multiple of a vector's length, then half.
    nums_angles = key_dim // 2, 3, key_dim // 4
    for name, lengths, num_angles in zip(("prompt", "mixed", "decode"), steps, nums_angles, strict=True):
        batch = dense_batch(lengths, tables, block_size)
        heads = (num_heads, key_dim), (num_kv_heads, key_dim), (num_kv_heads, value_dim)
        query, key, value = (draw(len(batch.slots), *size) for size in heads)
        angles = inputs.normal(len(batch.slots), num_angles).float()
        rope = Rope(angles.cos(), angles.sin())
        if is_int8:  # With factors of 0 and 1 no product rounds, so every backend must arrive at the same codes.
            rope = Rope(rope.cos.round(), rope.sin.round() * (rope.cos.round() == 0))
        if name == "mixed" and not is_int8:
            norms = (Norm(inputs.normal(key_dim) / 8 + 1, None, 1e-6, centered=False) for _ in range(2))
            query = ops.norm_and_write_kv(query * 2, key / 2, value, blocks, 0, batch, rope, *norms)
        else:
            query = ops.write_kv(query, key, value, blocks, 0, batch, rope)
        yield f"{prefix}cache write", query
        yield f"{prefix}cache read", torch.cat(ops.read_kv(blocks, 0, batch.slots[-30:].long()), dim=2)
        yield f"{prefix}{name} attention", ops.attention(query, blocks, 0, batch, plain)
        if name == "mixed" and not is_int8:
            for variant, params in variants.items():
                output = ops.attention(query, blocks, 0, batch, params)
                # Apart, since the long context's values are small beside the others and would hide an error.
                yield from ((variant, output[:1]), (variant, output[1:]))
    ops.copy_blocks(blocks, torch.stack((tables.flatten(), spare.flatten()), dim=1))
    yield f"{prefix}block copy", ops.attention(query, blocks, 0, dense_batch(steps[-1], spare, block_size), plain)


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
    gate, up, narrow = (Linear(normal(width, size) / 16, None) for width in (40, 40, 9))
    for rows in hidden, normal(20, size):
        yield from (("matmul", part) for part in ops.linears(rows, (gate, linear, narrow)))
        yield "gated matmul", ops.gated_linear(rows, gate, up, "silu")
    yield "matmul", ops.logits(normal(70, size), gate)
    yield "top-k", ops.top_k(ops.logits(hidden, linear), 4, with_logsumexp=False).values
    for weight in (normal(3, 24, 64), normal(3, 64, 24).mT):
        experts = Linear(weight, normal(3, 24))
        yield "grouped matmul", ops.grouped_linear(normal(7, 64), inputs.indices(0, 5, 5, 7), experts)


def _quantized_results(ops: Ops, inputs: _Inputs) -> Iterator[tuple[str, Tensor]]:
    size = 192
    # These stay as they are in a backend that rounds its inputs to 8 bits.
    few, many = (inputs.integers(-1, 2, rows, size).to(inputs.dtype) for rows in (11, 40))
    for bits, code_dtype, num_groups in ((8, torch.int8, 1), (8, torch.uint8, 3), (4, torch.uint8, 6)):
        codes = inputs.integers(0, 256, 3, 24, size * bits // 8).to(torch.uint8).view(code_dtype)
        # Powers of two, so that a weight is exact in every dtype, and also in TF32.
        scales = (0.5 ** inputs.integers(bits, bits + 3, 3, 24, num_groups)).to(inputs.dtype)
        zeros = inputs.integers(-4, 4, *scales.shape).to(torch.int8) if num_groups > 1 else None
        weight, bias = QuantizedWeight(codes, scales, zeros, bits), inputs.normal(3, 24)
        linear, name = Linear(weight[1], bias[1]), f"int{bits} matmul"
        yield from ((name, ops.linear(few, linear)), (name, ops.linear(many, linear)), (name, ops.logits(few, linear)))
        yield name, ops.grouped_linear(few, inputs.indices(0, 9, 9, 11), Linear(weight, bias))


def _adapter_results(ops: Ops, inputs: _Inputs) -> Iterator[tuple[str, Tensor]]:
    def signs(*size: int, dtype: torch.dtype = inputs.dtype) -> Tensor:
        """Their products are exact, also in TF32."""
        return inputs.integers(-1, 2, *size).to(dtype)

    def term(rank: int, dtype: torch.dtype) -> tuple[LowRank]:
        return (LowRank(Linear(signs(rank, 320, dtype=dtype), None), Linear(signs(40, rank, dtype=dtype), None), 0.5),)

    adapters = Adapters({"wide": term(8, torch.float32), "odd": term(3, inputs.dtype)})
    batch, output = AdapterBatch([*adapters, "absent"], inputs.integers(0, 3, 30).int()), inputs.normal(30, 40)
    ops.add_adapters([output], signs(30, 320), [Linear(signs(40, 320), None, adapters)], batch)
    yield "LoRA", output


def _delta_rule_results(ops: Ops, inputs: _Inputs) -> Iterator[tuple[str, Tensor]]:
    query, key, value = inputs.normal(4, 1, 128), inputs.normal(4, 1, 128), inputs.normal(4, 2, 40)
    log_decay, beta = -inputs.normal(4, 2).float().abs(), inputs.normal(4, 2).float().sigmoid()
    states, batch = inputs.normal(3, 2, 128, 40).float(), StateBatch(inputs.indices(0, 3, 4), inputs.indices(2, 0))
    yield "gated delta rule", ops.gated_delta_rule(query, key, value, log_decay, beta, states, batch)
    yield "gated delta rule", states
