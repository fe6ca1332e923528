"""Which of a model's weights a scheme rounds."""

from collections.abc import Iterator
from math import gcd
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_paged.notices import warn
from hf_paged.ops.operands import DTYPES
from hf_paged.ops.quantized import GROUP_COLUMNS
from hf_paged.quantization.modules import quantized_names
from hf_paged.quantization.rounding import Precision, Scheme

# They are tiny, and a rounded one would send tokens to other experts.
_ROUTERS = ("gate", "router", "shared_expert_gate")
_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv")


class Matrix(NamedTuple):
    """A weight that multiplies activations, or an embedding. Experts stack several."""

    module: nn.Module
    name: str
    is_transposed: bool  # Whether it is `[..., in_features, out_features]`.


def matrices(model: Any) -> dict[str, Matrix]:
    """By their names in the plain model's state dict. LoRA's own small ones are not among them."""
    return dict(_matrices(model, ""))


def choose_targets(model: Any, scheme: Scheme) -> dict[str, Precision]:
    """By the names of `matrices`. It needs no weights, and warns once about those that the scheme cannot take."""
    vocabulary, decoder = vocabulary_modules(model), set(model.get_decoder().modules())  # An image tower stays.
    layers: dict[str, int] = {}  # Their numbers of input features.
    sensitive: dict[str, int] = {}
    kept = []
    for path, (module, name, is_transposed) in matrices(model).items():
        is_layer = module in decoder and not isinstance(module, nn.Embedding) and not _is_router(path)
        if name in quantized_names(module) or not (is_layer or module in vocabulary):
            continue
        weight = getattr(module, name)
        if (
            (width := weight.shape[-2 if is_transposed else -1]) % GROUP_COLUMNS
            or weight.dtype not in DTYPES
            or not width
        ):
            kept.append(path)
        else:
            is_sensitive = module in vocabulary or (scheme.sensitive != scheme.layers and _is_sensitive(path))
            (sensitive if is_sensitive else layers)[path] = width
    if kept:
        others = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
        warn(
            f"quantize={scheme.name!r} leaves {kept[0]}{others} unquantized: it takes only float32, bfloat16 or "
            f"float16 weights whose number of input features is a multiple of {GROUP_COLUMNS}"
        )
    return _fitted(scheme.layers, layers) | _fitted(scheme.sensitive, sensitive)


def vocabulary_modules(model: Any) -> set[nn.Module]:
    """The embedding and the head, which PEFT may have wrapped."""
    tops = model.get_input_embeddings(), model.get_output_embeddings()
    return {module for top in tops if top is not None for module in top.modules()}


def _fitted(precision: Precision, widths: dict[str, int]) -> dict[str, Precision]:
    """All get one group size, since not every reader of a saved model takes several."""
    return dict.fromkeys(widths, precision._replace(group_size=gcd(precision.group_size, *widths.values())))


def _matrices(module: nn.Module, prefix: str) -> Iterator[tuple[str, Matrix]]:
    own = vars(module)
    held = {name for name, x in module._parameters.items() if x is not None} | quantized_names(module).keys()
    if isinstance(module, nn.Linear | nn.Embedding | Conv1D) and "weight" in held:
        yield f"{prefix}weight", Matrix(module, "weight", isinstance(module, Conv1D))
    elif "is_transposed" in own or type(module).__name__ == "Llama4TextExperts":
        is_transposed = own.get("is_transposed", True)
        yield from ((prefix + name, Matrix(module, name, is_transposed)) for name in _EXPERT_WEIGHTS if name in held)
    adapters = getattr(type(module), "adapter_layer_names", ())
    for name, child in module.named_children():
        if name not in adapters:
            yield from _matrices(child, f"{prefix}{name}.")


def _is_sensitive(path: str) -> bool:
    """Attention's inputs are a sixth of a small model's layers, and cause half of its squared error at four bits.
    They stay finer in every other layer only, since each byte costs speed."""
    parts = path.split(".")
    layer = next((int(part) for part in parts if part.isdigit()), 0)
    return layer % 2 == 0 and any(part in _ATTENTION_INPUTS for part in parts)


def _is_router(path: str) -> bool:
    return any(part in _ROUTERS for part in path.split("."))
