"""torchao's int8 tensors, whose memory the kernels read where it lies. Nothing here imports torchao."""

from typing import Any

import torch
from torch import Tensor

from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.quantization.rounding import BLOCK


def torchao_weight(tensor: Any) -> QuantizedWeight | None:
    """None for any other tensor. The kernels round the activations in their own, finer way."""
    if type(tensor).__name__ != "Int8Tensor" or not type(tensor).__module__.startswith("torchao."):
        return None
    codes, scales, zeros = tensor.qdata, tensor.scale, tensor.zero_point
    if (
        codes.dim() != 2
        or codes.is_meta
        or not codes.is_contiguous()
        or getattr(tensor, "act_pre_scale", None) is not None
    ):
        return None
    rows, group_size = tensor.block_size
    if rows not in (1, len(codes)) or group_size % BLOCK:
        return None

    def by_row(numbers: Tensor) -> Tensor:
        return numbers.detach().reshape(len(codes) // rows, -1).expand(len(codes), -1).contiguous()

    zeros = by_row(zeros).to(torch.int8) if zeros is not None and zeros.any() else None
    return QuantizedWeight(codes.detach(), by_row(scales), zeros, 8, tensor.dtype)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold a parameter's values, for any library's subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [x for name in tensor.__tensor_flatten__()[0] for x in inner_tensors(getattr(tensor, name))]
