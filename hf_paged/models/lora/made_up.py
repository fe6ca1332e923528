"""LoRA layers with made-up weights, for probes. Real ones could hide a mistake: a new adapter's B is zero, and an
adapter may be switched off now and on later, with no new probe."""

from collections import OrderedDict
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.models.lora.layers import LoraLayers, describe_lora

_MAX_ADAPTERS = 2  # Of a layer. Further ones would cost memory and show nothing new.
_STRENGTH = 0.25  # What each adds, as a share of the plain product: far above rounding, but not enough for chaos.


class MadeUpLora:
    """Copies of the layers, with all their adapters active. They share the base weights with the real ones."""

    def __init__(self, real: LoraLayers) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._twins = {module: self._twin(module, linear.weight) for module, linear in real.linears.items()}
        self.layers = copy(real)
        self.layers.linears = {module: describe_lora(twin) for module, twin in self._twins.items()}
        self.names = list(dict.fromkeys(name for twin in self._twins.values() for name in twin._active_adapter))

    def stand_ins(self, name: str | None) -> dict[nn.Module, nn.Module]:
        """They run PEFT's own code, with this adapter alone, or with all of them."""
        return {real: x if name is None else _changed(x, _active_adapter=[name]) for real, x in self._twins.items()}

    def _twin(self, module: Any, weight: Tensor) -> Any:
        gain = float(weight[:8].float().norm(dim=1).mean())
        names, downs, ups = list(module.lora_A)[:_MAX_ADAPTERS], nn.ModuleDict(), nn.ModuleDict()
        for name in names:
            downs[name] = self._noisy(module.lora_A[name], 1.0)
            ups[name] = self._noisy(module.lora_B[name], _STRENGTH * gain / (abs(module.scaling[name]) or 1))
        return _changed(
            module, _modules=module._modules | {"lora_A": downs, "lora_B": ups}, _active_adapter=names,
            _disable_adapters=False, merged_adapters=[], _forward_pre_hooks=OrderedDict(),
        )  # fmt: skip

    def _noisy(self, linear: Any, gain: float) -> Any:
        """A copy whose output is about `gain` times as large as its input."""
        spread, parameters = gain / linear.weight.shape[1] ** 0.5, {}
        for name, real in linear._parameters.items():
            if real is not None:
                noise = torch.randn(real.shape, generator=self._generator, dtype=torch.float32, device="cpu")
                parameters[name] = nn.Parameter((noise * spread).to(real), requires_grad=False)
        return _changed(linear, _parameters=linear._parameters | parameters)


def _changed(module: nn.Module, **attributes: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin
