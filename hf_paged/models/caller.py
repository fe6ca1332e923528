"""Calling a model's own `forward` with parts of it redirected."""

from collections import OrderedDict
from dataclasses import replace
from functools import cache
from inspect import signature
from itertools import chain
from random import Random
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_paged.models.adapters import attention_adapter
from hf_paged.models.attention import CACHE_ARGUMENTS, with_attention
from hf_paged.models.errors import Unsupported
from hf_paged.models.inspection import is_stock
from hf_paged.models.mixers import find_mixers
from hf_paged.models.mixins import Redirected, redirect, stock_class
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Redirects, current_step

_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class ModelCaller:
    def __init__(self, model: Any, modules: dict[str, nn.Module]) -> None:
        self.model = model
        self.modules = modules
        self.embedding = model.get_input_embeddings()
        self.mixers = find_mixers(list(modules.values()))
        self.device = _execution_device(self.embedding)
        self.cache_argument, self.keeps_rows = _arguments_of(stock_class(model))
        # A config can ask for these by default, and a step has no use for them.
        self._options = {name: False for name in _EXTRA_OUTPUTS if getattr(model.config, name, None)}
        for module in modules.values():
            redirect(module)

    def call(
        self, redirects: Redirects, arguments: dict[str, Any], positions: Tensor, cache: Any, rows: Tensor | None
    ) -> tuple[Tensor, Any]:
        """The `[batch, rows, vocabulary]` logits, of every token if `rows` is None, and the model's whole output."""
        options = self._options | {"position_ids": positions, "use_cache": cache is not None, "return_dict": True}
        if cache is not None:
            options[self.cache_argument] = cache
        if rows is not None and self.keeps_rows:
            options["logits_to_keep"] = rows
        model = redirects.stand_ins.get(self.model, self.model)
        token = current_step.set(redirects)
        try:
            output = stock_class(model).__call__(model, **options | arguments)
        finally:
            current_step.reset(token)
        logits = output.logits
        return logits if rows is None or logits.shape[1] == len(rows) else logits[:, rows], output

    def adapters(self) -> dict[Any, Any]:
        """Stand-ins for the attention modules that do not call transformers' attention interface."""
        return {module: adapter for module in self.modules.values() if (adapter := attention_adapter(module))}

    def redirects(self, attention: str, stand_ins: dict[Any, Any], is_probe: bool = False) -> Redirects:
        configs, twins = {}, {}
        for module in self.modules.values():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                if id(config) not in twins:
                    twins[id(config)] = with_attention(config, attention)
                configs[module] = twins[id(config)]
        for module in reversed(self.modules.values()):  # Children first, since lists can nest.
            if type(module) is nn.ModuleList and any(child in stand_ins for child in module):
                stand_ins[module] = [stand_ins.get(child, child) for child in module]
        return Redirects(self.model, stand_ins, configs, is_probe)

    def probe_redirects(self, attention: str, stand_ins: dict[Any, Any]) -> Redirects:
        """A probe must leave no trace: it fires no hook, draws no random number and changes no module's counters."""
        quiet: dict[Any, Any] = {}
        for module in reversed(self.modules.values()):
            is_foreign = not isinstance(module, Redirected) and any(
                child in quiet for child in module._modules.values()
            )
            if (
                module.training
                or module._forward_hooks
                or module._forward_pre_hooks
                or is_foreign
                or not is_stock(module)
            ):
                quiet[module] = _quiet_copy(module, quiet)
        for module, stand_in in stand_ins.items():
            if isinstance(stand_in, StandIn) and stand_in._module is module:
                stand_in._module = quiet.get(module, module)
        redirects = self.redirects(attention, quiet | stand_ins, is_probe=True)
        configs = {twin: redirects.configs[module] for module, twin in quiet.items() if module in redirects.configs}
        return replace(redirects, configs={**redirects.configs, **configs})

    def probe_tokens(self, count: int) -> list[int]:
        """Special tokens lie at the two ends of a vocabulary, so these come from between them."""
        size, rng = len(self.embedding.weight), Random(0)
        return [rng.randint(size // 8, size // 2) for _ in range(count)]


def _quiet_copy(module: nn.Module, quiet: dict[Any, Any]) -> nn.Module:
    twin: Any = object.__new__(type(module))
    own = vars(twin)
    own.update(vars(module), training=False, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    if not isinstance(module, Redirected):
        own["_modules"] = {name: quiet.get(child, child) for name, child in module._modules.items()}
    if getattr(own.get("forward"), "__self__", None) is module:
        own["forward"] = MethodType(own["forward"].__func__, twin)
    return twin


@cache
def _arguments_of(cls: type) -> tuple[str, bool]:
    """Its name for the cache, and whether it takes `logits_to_keep`. A subclass may pass both on as `**kwargs`."""
    names: list[str] = []
    for base in cls.__mro__:
        if "forward" in vars(base):
            parameters = signature(vars(base)["forward"]).parameters
            names += parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return next((name for name in names if name in CACHE_ARGUMENTS), "past_key_values"), "logits_to_keep" in names


def _execution_device(module: nn.Module) -> torch.device:
    device = next(chain(module.parameters(), module.buffers())).device
    if device.type == "meta":  # Offloaded by accelerate, or never loaded.
        hooks = [vars(part)["_hf_hook"] for part in module.modules() if "_hf_hook" in vars(part)]
        places = [hook.execution_device for hook in hooks if getattr(hook, "execution_device", None) is not None]
        if not places:
            raise Unsupported("the model's weights are on the meta device; load them first")
        device = torch.empty(0, device=places[0]).device
    return device
