"""Checked tensors as the tuples that stand for the structs of csrc/cpu/operands.h.

A tuple holds an address, not the tensor: the caller keeps that alive until the kernel returns.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.interface import AttentionBatch, Linear, Norm, Rope

CPU = torch.device("cpu")
NO_ROWS = (0, 0, 0)

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _Plan(NamedTuple):
    native: ModuleType
    block_size: int
    batch: Any


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def indices(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def rows(matrix: Tensor) -> tuple[int, int, int]:
    return matrix.data_ptr(), _DTYPE_CODES[matrix.dtype], matrix.stride(0)


def heads(tensor: Tensor) -> tuple[int, int, int, int]:
    return tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], tensor.stride(0), tensor.stride(1)


def cache(layer: Tensor) -> tuple[int, ...]:
    num_blocks, _, *tile_shape = layer.shape
    return layer.data_ptr(), _DTYPE_CODES[layer.dtype], num_blocks, *tile_shape


def linear(module: Linear | None) -> tuple[int, ...]:
    if module is None:
        return 0, 0, 0, 0, 0
    return module.weight.data_ptr(), address(module.bias), _DTYPE_CODES[module.weight.dtype], *module.weight.shape


def norm(module: Norm, dtype: torch.dtype) -> tuple[int, int, int, float, bool]:
    return address(module.weight), address(module.bias), _DTYPE_CODES[dtype], module.eps, module.centered


def rope(rotation: Rope | None) -> tuple[int, int]:
    return (0, 0) if rotation is None else (rotation.cos.data_ptr(), rotation.sin.data_ptr())


def checked_batch(native: ModuleType, batch: AttentionBatch, block_size: int) -> Any:
    """The native copy of the batch's indices, made and checked at the step's first layer."""
    plan = batch.plan
    if not (isinstance(plan, _Plan) and plan.native is native and plan.block_size == block_size):
        checks.check_batch(batch, CPU)
        columns = batch.slots, batch.query_starts, batch.context_lens, batch.table_starts, batch.block_tables
        plan = batch.plan = _Plan(native, block_size, native.Batch(*map(indices, columns), block_size))
    if plan.batch.num_tokens != batch.slots.shape[0]:
        raise ValueError("the batch has changed since its plan was made")
    return plan.batch
