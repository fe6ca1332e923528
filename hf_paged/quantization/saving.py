"""`save_pretrained` and `dequantize` of a quantized model, through the hooks that transformers has for them."""

import json
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from hf_paged.notices import warn
from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.quantization.compressed import written_config, written_weight
from hf_paged.quantization.modules import SUFFIXES, quantized_weight
from hf_paged.quantization.rounding import Precision, precision_of, rounded
from hf_paged.quantization.targets import Matrix, matrices, vocabulary_modules

# In a file's metadata: the weights that are stored expanded, with the precision at which we load them again.
_EXPANDED = "hf_paged.expanded"


class Quantizer(HfQuantizer):
    """A quantized model's `hf_quantizer`. Pickles name it."""

    is_trainable = True

    def __init__(self) -> None:
        super().__init__(QuantizationConfigMixin(QuantizationMethod.COMPRESSED_TENSORS))

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[dict[str, Tensor] | None, Any]:
        if not (found := _quantized(model)) or getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # With an adapter, transformers saves only that.
        model._weight_conversions = None  # This asks for the checkpoint's usual names, such as each expert's.
        kept = _saved_as_codes(model, found)
        expanded = {path: at for path, (at, _) in found.items() if path not in kept}
        parts = {path + suffix for path in found for suffix in SUFFIXES}
        plain = {name: x for name, x in model.state_dict().items() if name not in parts} | _expand(expanded)
        tensors = revert_weight_conversion(model, remove_tied_weights_from_state_dict(plain, model))
        weights = {name.removesuffix(".weight"): x for name, x in _as_stored(model, kept).items()}
        model.config.quantization_config = written_config(weights, _ignored(model, tensors, kept))
        tensors |= {f"{name}.{part}": x for name in weights for part, x in written_weight(weights[name]).items()}
        model._weight_conversions = []  # Or transformers would rename them once more.
        return tensors, {_EXPANDED: json.dumps({path: precision_of(found[path][1]) for path in expanded})}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        found = {path: at for path, (at, _) in _quantized(model).items()}
        for path, weight in _expand(found).items():
            setattr(found[path].module, found[path].name, weight)
        model._weight_conversions = None
        self.remove_quantization_config(model)
        return model.to(dtype) if dtype else model


def expanded_precisions(metadata: dict[str, str]) -> dict[str, Precision]:
    """Of the weights that a saved model had quantized and that its files hold expanded."""
    return {path: Precision(*x) for path, x in json.loads(metadata.get(_EXPANDED, "{}")).items()}


def _quantized(model: Any) -> dict[str, tuple[Matrix, QuantizedWeight]]:
    found = ((path, at, quantized_weight(at.module, at.name)) for path, at in matrices(model).items())
    return {path: (at, weight) for path, at, weight in found if weight is not None}


def _saved_as_codes(model: Any, found: dict[str, tuple[Matrix, QuantizedWeight]]) -> dict[str, QuantizedWeight]:
    """Not every reader takes a quantized embedding or head, or layers with different numbers of bits. So those are
    saved expanded, and we round them again when we load them."""
    vocabulary = vocabulary_modules(model)
    layers = {path: weight for path, (at, weight) in found.items() if at.module not in vocabulary}
    if unusual := [path for path, weight in layers.items() if not _fits(model, path, found[path][0], weight)]:
        warn(
            f"compressed-tensors has no place for weights laid out like {unusual[0]}, so they are saved at full size; "
            "hf_paged rounds them again when it loads them"
        )
    bits = min((weight.bits for weight in layers.values()), default=8)
    return {path: x for path, x in layers.items() if path not in unusual and (x.bits == bits or not _comes_back(x))}


def _comes_back(weight: QuantizedWeight) -> bool:
    """Whether rounding its values again gives the same ones. That holds for those that we have rounded to 8 bits."""
    values = weight.dequantize()
    return torch.equal(rounded(values, precision_of(weight)).dequantize(), values)


def _fits(model: Any, path: str, matrix: Matrix, weight: QuantizedWeight) -> bool:
    """Whether the checkpoint holds it as the weights of linear layers."""
    stored = revert_weight_conversion(model, {path: weight.codes.to("meta")}) if len(weight.shape) == 3 else {}
    are_linear = all(name.endswith(".weight") and x.shape[1:] == weight.codes.shape[2:] for name, x in stored.items())
    return are_linear and not (matrix.is_transposed or isinstance(matrix.module, nn.Embedding))


def _expand(found: dict[str, Matrix]) -> dict[str, nn.Parameter]:
    """Tied weights stay one tensor."""
    by_codes: dict[int, nn.Parameter] = {}
    ids = {path: id(module._parameters[name + SUFFIXES[0]]) for path, (module, name, _) in found.items()}
    for path, (module, name, _) in found.items():
        if ids[path] not in by_codes:
            by_codes[ids[path]] = nn.Parameter(getattr(module, name).dequantize().contiguous())
    return {path: by_codes[ids[path]] for path in found}


def _as_stored(model: Any, weights: dict[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    """transformers' rules only rename a weight and cut it between rows, so they suit each of its tensors."""
    codes, scales, zeros = (
        revert_weight_conversion(model, {path: x.detach().tensors[i] for path, x in weights.items() if x.tensors[i:]})
        for i in range(3)
    )
    bits = revert_weight_conversion(model, {path: _filled(x.scales, x.bits) for path, x in weights.items()})
    for numbers in (scales, zeros, bits):  # Some versions drop every dimension of size 1 when they split experts.
        numbers.update({name: x.reshape(len(codes[name]), -1) for name, x in numbers.items()})
    return {name: QuantizedWeight(codes[name], scales[name], zeros.get(name), int(bits[name][0, 0])) for name in codes}


def _filled(like: Tensor, value: int) -> Tensor:
    return torch.full((*like.shape[:-1], 1), value, dtype=torch.int8, device="cpu")


def _ignored(model: Any, stored: dict[str, Tensor], kept: dict[str, QuantizedWeight]) -> list[str]:
    """transformers goes by the modules' names and vLLM by the checkpoint's, so both are listed."""
    names = [path for path, at in matrices(model).items() if isinstance(at.module, nn.Linear) and path not in kept]
    names += [name for name, tensor in stored.items() if tensor.dim() == 2 and name.endswith(".weight")]
    return sorted({name.removesuffix(".weight") for name in names})
