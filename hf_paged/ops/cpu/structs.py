"""Checked tensors as the tuples that stand for the structs of csrc/cpu/operands.h.

A tuple holds an address, not the tensor: the caller keeps that alive until the kernel returns.
"""

from typing import Any

import torch
from torch import Tensor

from hf_paged.ops.operands import AttentionParams, Linear, Norm, Rope

Struct = tuple[Any, ...]

CPU = torch.device("cpu")
NO_ROWS = (0, 0, 0)
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ACTIVATION_CODES = {"silu": 0, "relu": 1, "gelu": 2, "gelu_tanh": 3}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def indices(tensor: Tensor) -> Struct:
    return tensor.data_ptr(), tensor.numel()


def rows(matrix: Tensor) -> Struct:
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], matrix.stride(0)


def heads(tensor: Tensor) -> Struct:
    token_stride, head_stride, _ = tensor.stride()
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], token_stride, head_stride


def linear(module: Linear) -> Struct:
    return module.weight.data_ptr(), address(module.bias), DTYPE_CODES[module.weight.dtype], *module.weight.shape


def norm(module: Norm, dtype: torch.dtype) -> Struct:
    weight, bias, eps, centered, weight_offset = module
    return address(weight), address(bias), DTYPE_CODES[dtype], eps, centered, weight_offset


def rope(rotation: Rope | None) -> Struct:
    return (0, 0, 0) if rotation is None else (rotation.cos.data_ptr(), rotation.sin.data_ptr(), rotation.cos.shape[1])


def params(attention: AttentionParams) -> Struct:
    scale, window, chunk, soft_cap, sinks, alibi_slopes = attention
    return scale, window, chunk, soft_cap, address(sinks), address(alibi_slopes)
