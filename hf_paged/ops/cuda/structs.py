"""The structs of csrc/cuda/api.h as tuples of their fields, and the alignment that they promise."""

from collections.abc import Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor

from hf_paged.ops.operands import DTYPES, Activation, AttentionBatch, AttentionParams, KVBlocks, Linear, Norm
from hf_paged.ops.quantized import QuantizedWeight

ALIGNMENT = 16  # Bytes: the kernels' widest access.
ACTIVATIONS = get_args(Activation)
LINEAR_PARTS = 3
_NO_LIMIT = 2**31 - 1  # As a window or a chunk.

Fields = tuple[Any, ...]


def is_aligned(tensor: Tensor, *steps: int) -> bool:
    """Whether the tensor starts on a boundary, and each of these numbers of elements leads to another."""
    return not tensor.data_ptr() % ALIGNMENT and not any(step * tensor.element_size() % ALIGNMENT for step in steps)


def has_aligned_rows(matrix: Tensor) -> bool:
    """Whether each row is dense, and starts and ends on a boundary."""
    return matrix.stride(1) == 1 and is_aligned(matrix, matrix.stride(0), matrix.shape[1])


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its last dimension is not dense, or if any run of it starts off a boundary."""
    *outer_strides, last_stride = tensor.stride()
    if last_stride == 1 and is_aligned(tensor, *outer_strides):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def heads(tensor: Tensor) -> Fields:
    return tensor.data_ptr(), tensor.shape[1], tensor.stride(0), tensor.stride(1)


def cache(blocks: KVBlocks, layer: int) -> Fields:
    tensor = blocks.layers[layer]
    _, num_kv_heads, block_size, _ = tensor.shape
    addresses = blocks.addresses(tensor.device)
    entry = addresses.data_ptr() + layer * addresses.element_size()
    sizes = num_kv_heads, block_size.bit_length() - 1, blocks.key_dims[layer], blocks.value_dim(layer)
    return entry, DTYPES.index(blocks.dtype_of(layer)), tensor.dtype == torch.int8, *sizes


def batch(step: AttentionBatch) -> Fields:
    tensors = step.slots, step.query_starts, step.context_lens, step.table_starts, step.block_tables
    sizes = step.slots.shape[0], step.context_lens.shape[0], step.max_query_len
    return *(tensor.data_ptr() for tensor in tensors), *sizes


def scoring(params: AttentionParams) -> Fields:
    limits = params.window or _NO_LIMIT, params.chunk or _NO_LIMIT
    return params.scale, *limits, params.soft_cap, address(params.sinks), address(params.alibi_slopes)


def rows(tensor: Tensor | None) -> Fields:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


def row_shape(tensor: Tensor) -> Fields:
    return DTYPES.index(tensor.dtype), *tensor.shape


def head_norm(norm: Norm | None) -> Fields:
    return (0, 0.0, 0.0) if norm is None else (address(norm.weight), norm.weight_offset, norm.eps)


def linear_parts(linears: Sequence[Linear]) -> list[Fields]:
    parts = [(rows(cast(Tensor, weight)), address(bias), len(weight)) for weight, bias, _ in linears]
    return parts + [(rows(None), 0, 0)] * (LINEAR_PARTS - len(parts))


def quantized_weights(weight: QuantizedWeight) -> Fields:
    tables = map(_table, (weight.codes, weight.scales, weight.zeros))
    kind = DTYPES.index(weight.scales.dtype), weight.bits, weight.codes.dtype == torch.int8
    return *tables, *kind, *weight.shape[-2:], weight.group_size


def _table(tensor: Tensor | None) -> Fields:
    # Without experts, the first stride is never used.
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0), tensor.stride(-2))
