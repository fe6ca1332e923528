"""Weights that torchao or compressed-tensors has quantized, read where they lie. Nothing here imports either."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.quantization.compressed import PARTS, is_readable, per_row, read_weight, suits_kernels
from hf_paged.quantization.modules import set_quantized
from hf_paged.quantization.saving import Quantizer


def torchao_weight(tensor: Any) -> QuantizedWeight | None:
    """None for anything but an int8 matrix. The kernels round the activations in their own, finer way."""
    if type(tensor).__name__ != "Int8Tensor" or not type(tensor).__module__.startswith("torchao."):
        return None
    codes, zeros = tensor.qdata, tensor.zero_point
    is_plain = codes.dim() == 2 and codes.is_contiguous() and not codes.is_meta
    if not is_plain or getattr(tensor, "act_pre_scale", None) is not None:
        return None
    if tensor.block_size[0] != 1 and tensor.scale.numel() > 1:
        return None
    zeros = per_row(zeros, len(codes)).to(torch.int8) if zeros is not None and zeros.any() else None
    weight = QuantizedWeight(codes.detach(), per_row(tensor.scale, len(codes)), zeros, 8, tensor.dtype)
    return weight if suits_kernels(weight) else None


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold a parameter's values, for any library's subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [x for name in tensor.__tensor_flatten__()[0] for x in inner_tensors(getattr(tensor, name))]


def adopt_compressed(model: Any) -> None:
    """Takes over a model that stock has loaded from compressed-tensors, and would expand at its first forward."""
    if "ct_decompress_hook" not in vars(model) or not is_readable(model.config.quantization_config.to_dict()):
        return
    modules = [module for module in model.modules() if "quantization_scheme" in vars(module)]
    if not all(map(_holds_its_tensors, modules)):
        return
    parts = ({name: x for name in PARTS if (x := module._parameters.get(name)) is not None} for module in modules)
    weights = [read_weight(own, model.dtype) for own in parts]
    if not all(map(suits_kernels, weights)):
        return
    for module, weight in zip(modules, weights, strict=True):
        for name in ("forward", "quantization_scheme", "quantization_status", "quantization_enabled"):
            vars(module).pop(name, None)
        vars(module)["_parameters"] = {name: x for name, x in module._parameters.items() if name == "bias"}
        set_quantized(module, "weight", weight, is_transposed=False)
    vars(model).pop("ct_decompress_hook").remove()
    model.hf_quantizer.remove_quantization_config(model)
    model.hf_quantizer = Quantizer()


def expand_compressed(model: Any) -> None:
    """Does what stock's first forward does to a compressed-tensors model of any other scheme."""
    if handle := vars(model).get("ct_decompress_hook"):
        model._forward_pre_hooks[handle.id](model, ())


def _holds_its_tensors(module: nn.Module) -> bool:
    is_placed = isinstance(module._parameters, dict) and "_hf_hook" not in vars(module)
    return is_placed and isinstance(module, nn.Linear | nn.Embedding) and "weight_scale" in module._parameters
