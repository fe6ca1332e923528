"""Quantizing a model that has been loaded."""

from itertools import chain
from typing import Any

from torch import nn

from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.quantization.modules import quantized_weight, set_quantized
from hf_paged.quantization.rounding import Scheme, rounded
from hf_paged.quantization.saving import Quantizer
from hf_paged.quantization.targets import choose_targets, matrices


def quantize_in_place(model: Any, scheme: Scheme) -> None:
    """Each weight is freed before the next is rounded. Nothing has changed if it raises."""
    _check(model, scheme)
    found, targets = matrices(model), choose_targets(model, scheme)
    ids = {path: id(getattr(found[path].module, found[path].name)) for path in targets}
    done: dict[int, QuantizedWeight | None] = {}
    for path, precision in targets.items():
        module, name, is_transposed = found[path]
        if (weight := done.get(ids[path])) is None:  # Or it is tied to an earlier one.
            weight = rounded(getattr(module, name).mT if is_transposed else getattr(module, name), precision)
        set_quantized(module, name, weight, is_transposed)
        done[ids[path]] = quantized_weight(module, name)
    for tensor in chain(model.parameters(), model.buffers()):
        if not tensor.untyped_storage().resizable():  # It lies in a mapped file, and keeps the old weights' pages too.
            tensor.data = tensor.data.clone()
    model.hf_quantizer = Quantizer()


def check_bits(present: int, scheme: Scheme) -> None:
    """A second rounding would add its error to the first's."""
    if present != scheme.layers.bits:
        raise ValueError(f"the model is quantized already; load its unquantized weights to make it {scheme.name}")


def _check(model: Any, scheme: Scheme) -> None:
    if "_paged_shard" in vars(model):
        raise ValueError("a sharded model cannot be quantized; pass quantize= to from_pretrained, beside tp_size")
    weights = [quantized_weight(module, name) for module, name, _ in matrices(model).values()]
    check_bits(min((x.bits for x in weights if x is not None), default=scheme.layers.bits), scheme)
    if getattr(model, "is_quantized", False) or any(type(x) is not nn.Parameter for x in model.parameters()):
        raise ValueError("another library has quantized or wrapped the model's weights; load the plain ones")
    if any(x.is_meta for x in model.parameters()):
        raise ValueError("the model has offloaded or unloaded weights; pass quantize= to from_pretrained instead")
