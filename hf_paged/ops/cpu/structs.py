"""Checked tensors as the tuples that stand for the structs of csrc/cpu/operands.h.

A tuple holds an address, not the tensor: the caller keeps that alive until the kernel returns.
"""

from typing import Any

import torch
from torch import Tensor

from hf_paged.ops.operands import MLP, AttentionParams, Experts, Layer, Linear, Norm, Rope
from hf_paged.ops.quantized import QuantizedWeight, Weight

Struct = tuple[Any, ...]

CPU = torch.device("cpu")
NO_ROWS = (0, 0, 0)
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ACTIVATION_CODES = {"silu": 0, "relu": 1, "gelu": 2, "gelu_tanh": 3}
MAX_PROJECTIONS = 3

_NOT_QUANTIZED = (0, False, 0, 0, 0, 0, 0, 0)
_NO_LINEAR = (0, 0, 0, 0, 0, False, 0, 0, 0, _NOT_QUANTIZED)
_NO_NORM = (0, 0, 0, 0.0, 0, 0.0)
_RMS_NORM, _LAYER_NORM = 1, 2


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def indices(tensor: Tensor) -> Struct:
    return tensor.data_ptr(), tensor.numel()


def rows(matrix: Tensor) -> Struct:
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], matrix.stride(0)


def heads(tensor: Tensor) -> Struct:
    token_stride, head_stride, _ = tensor.stride()
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], token_stride, head_stride


def is_transposed(weight: Weight) -> bool:
    return isinstance(weight, Tensor) and weight.stride(-1) != 1


def bits(weight: Weight) -> int:
    return weight.bits if isinstance(weight, QuantizedWeight) else 0


def _quantization(weight: QuantizedWeight) -> Struct:
    scales = weight.scales
    layout = scales.shape[-1], scales.stride(-2), scales.stride(0)
    is_signed = weight.codes.dtype == torch.int8
    return weight.bits, is_signed, scales.data_ptr(), address(weight.zeros), DTYPE_CODES[scales.dtype], *layout


def linear(module: Linear | None) -> Struct:
    if module is None:
        return _NO_LINEAR
    weight, bias, _ = module
    stored, quantization = (
        (weight, _NOT_QUANTIZED) if isinstance(weight, Tensor) else (weight.codes, _quantization(weight))
    )
    strides, transposed = stored.stride(), is_transposed(weight)
    expert_strides = (strides[0], 0 if bias is None else bias.stride(0)) if len(strides) == 3 else (0, 0)
    layout = *weight.shape[-2:], transposed, strides[-1 if transposed else -2], *expert_strides
    return stored.data_ptr(), address(bias), DTYPE_CODES[weight.dtype], *layout, quantization


def norm(module: Norm | None, dtype: torch.dtype) -> Struct:
    if module is None:
        return _NO_NORM
    weight, bias, eps, centered, offset = module
    return address(weight), address(bias), DTYPE_CODES[dtype], eps, _LAYER_NORM if centered else _RMS_NORM, offset


def rope(rotation: Rope | None) -> Struct:
    return (0, 0, 0) if rotation is None else (rotation.cos.data_ptr(), rotation.sin.data_ptr(), rotation.cos.shape[1])


def params(attention: AttentionParams) -> Struct:
    scale, window, chunk, soft_cap, sinks, alibi_slopes = attention
    return scale, window, chunk, soft_cap, address(sinks), address(alibi_slopes)


def mlp(module: MLP) -> Struct:
    return linear(module.gate), linear(module.up), linear(module.down), ACTIVATION_CODES[module.activation]


def layer(module: Layer, dtype: torch.dtype) -> Struct:
    attention = module.attention
    spare = (_NO_LINEAR,) * (MAX_PROJECTIONS - len(attention.projections))
    self_attention = (
        (*map(linear, attention.projections), *spare), linear(attention.output), params(attention.params),
        attention.interleaved, norm(attention.query_norm, dtype), norm(attention.key_norm, dtype),
    )  # fmt: skip
    if isinstance(module.mlp, Experts):
        mlps, router = mlp(module.mlp.mlps), (linear(module.mlp.router), module.mlp.top_k, module.mlp.renormalize)
    else:
        mlps, router = mlp(module.mlp), (_NO_LINEAR, 0, False)
    attention_norms = tuple(norm(part, dtype) for part in module.attention_norms)
    mlp_norms = tuple(norm(part, dtype) for part in module.mlp_norms)
    return self_attention, attention_norms, mlps, router, mlp_norms, module.residual_scale, module.is_parallel
