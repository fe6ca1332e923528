"""Keeping a quantized weight in the model's own module.

In place of `weight` the module gets the plain parameters `weight_packed`, `weight_scale` and perhaps
`weight_zero_point`, as compressed-tensors names them. So `state_dict`, `.to()`, `deepcopy` and tying need no help.
Reading `weight` gives a `QuantizedTensor` over them, on which the module's own `forward` runs.
"""

import copyreg
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.quantization.rounding import precision_of, rounded
from hf_paged.quantization.tensor import QuantizedTensor

SUFFIXES = ("_packed", "_scale", "_zero_point")


class _Form(NamedTuple):
    bits: int
    is_transposed: bool  # Whether the module's code expects `[..., in_features, out_features]`.


class Quantized:
    """A mixin. A module has it for as long as one of its weights is quantized."""

    _quantized: dict[str, tuple[int, bool]]  # Each `_Form`, as a plain tuple since pickles hold it.
    _parameters: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_quantized", ()):
            return super().__getattr__(name)  # type: ignore[misc]
        tensor: Any = QuantizedTensor.of(_weight(self, name), _Form(*self._quantized[name]).is_transposed)
        tensor._is_param = True  # This makes it an instance of nn.Parameter.
        tensor._is_hf_initialized = True  # Or transformers would give it random values when it loads an adapter.
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        """Another module's quantized weight is shared, which is how transformers ties the head."""
        module: Any = self
        if name not in vars(self).get("_quantized", ()):
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedTensor) and isinstance(value.weight.codes, nn.Parameter):
            set_quantized(module, name, value.weight, is_transposed=bool(value.views))
        else:
            _drop_quantized(module, name)
            setattr(module, name, value)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A plain weight is rounded. PEFT saves an embedding beside its adapter, and loads that without `strict`."""
        for name in [name for name in self._quantized if prefix + name in state]:
            own, plain = getattr(self, name), state.pop(prefix + name)
            if plain.shape != own.shape:
                errors = arguments[-1]
                errors.append(
                    f"size mismatch for {prefix}{name}: {plain.shape} is given, and the model has {own.shape}"
                )
                continue
            new = rounded((plain.mT if own.views else plain).to(own.dtype), precision_of(own.weight))
            zeros = () if own.weight.zeros is None else (torch.zeros_like(own.weight.zeros),)
            state.update(zip((prefix + name + suffix for suffix in SUFFIXES), (*new.tensors, *zeros), strict=False))
        super()._load_from_state_dict(state, prefix, *arguments)  # type: ignore[misc]

    def extra_repr(self) -> str:
        forms = (f"{name}=int{bits}" for name, (bits, _) in self._quantized.items())
        return ", ".join(filter(None, (super().extra_repr(), *forms)))  # type: ignore[misc]


def quantized_names(module: nn.Module) -> dict[str, bool]:
    """Its quantized weights, each with whether it is transposed."""
    return {name: _Form(*form).is_transposed for name, form in vars(module).get("_quantized", {}).items()}


def quantized_weight(module: nn.Module, name: str = "weight") -> QuantizedWeight | None:
    """It holds the module's parameters themselves."""
    return _weight(module, name) if name in vars(module).get("_quantized", ()) else None


def set_quantized(module: nn.Module, name: str, weight: QuantizedWeight, is_transposed: bool) -> None:
    """Tensors that are parameters already stay the same objects, and so are tied."""
    tensors = zip(SUFFIXES, weight.tensors, strict=False)
    parts = {name + suffix: _as_parameter(tensor) for suffix, tensor in tensors}
    replaced = {name, *(name + suffix for suffix in SUFFIXES)}
    others = {key: x for key, x in module._parameters.items() if key not in replaced}
    own = vars(module)
    own["_parameters"] = parts | others
    own["_quantized"] = own.get("_quantized", {}) | {name: (weight.bits, is_transposed)}
    if not isinstance(module, Quantized):
        module.__class__ = quantized_class(_unpatched(module))


@cache
def quantized_class(base: type) -> Any:
    """Pickles name this function. The class keeps its name and module, by which other code recognizes it."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return _QuantizedClass(base.__name__, (Quantized, base), names | {"_plain_class": base})


def plain_class(cls: type) -> Any:
    return vars(cls).get("_plain_class", cls)


class _QuantizedClass(type):
    """Pickle would look such a class up by its name, and find the plain one."""


copyreg.pickle(_QuantizedClass, lambda cls: (quantized_class, (plain_class(cls),)))


def _weight(module: Any, name: str) -> QuantizedWeight:
    codes, scales, zeros = (module._parameters.get(name + suffix) for suffix in SUFFIXES)
    return QuantizedWeight(codes, scales, zeros, _Form(*module._quantized[name]).bits)


def _drop_quantized(module: nn.Module, name: str) -> None:
    own = vars(module)
    for suffix in SUFFIXES:
        module._parameters.pop(name + suffix, None)
    own["_quantized"] = {key: form for key, form in own["_quantized"].items() if key != name}
    if not own["_quantized"]:
        del own["_quantized"]
        module.__class__ = plain_class(_unpatched(module))


def _unpatched(module: nn.Module) -> Any:
    """The engine gives containers a subclass of their own, and does so again at its next call."""
    return vars(type(module)).get("_stock_class", type(module))


def _as_parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
