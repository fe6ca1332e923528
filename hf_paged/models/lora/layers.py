"""Reading PEFT's LoRA layers, as far as they are known to compute `base(x) + scaling * B(A(x))` and nothing else."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from hf_paged.models.errors import Unsupported
from hf_paged.models.inspection import has_global_hooks, hook_ids, is_stock
from hf_paged.models.mixins import can_redirect
from hf_paged.models.parts import as_linear
from hf_paged.ops.operands import Linear, LowRank

BASE = "__base__"  # PEFT's name for no adapter.
_PEFT_MODULE = "peft.tuners.lora.layer"
_PLAIN_PARTS = frozenset(("base_layer", "lora_dropout", "lora_A", "lora_B"))


class LoraLayers:
    """Walks a model. The LoRA layers that it can read go to `linears`, and any other stays an ordinary module.

    Such layers hold most of a PEFT model's modules, and every call looks at all of `modules` several times. So their
    insides are left out of it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.linears: dict[nn.Module, Linear] = {}
        self.parts: list[nn.Module] = []  # Of the layers in `linears`, those that compute something.
        self._lora_class = None if has_global_hooks() else getattr(sys.modules.get(_PEFT_MODULE), "Linear", None)
        self._names: dict[str, None] = dict.fromkeys(vars(model).get("peft_config", ()))
        self._walk(model, "", None, set())

    def as_linear(self, module: nn.Module) -> Linear:
        """A plain linear or a LoRA layer. Raises LookupError for anything else."""
        return self.linears.get(module) or as_linear(module)

    def check_choice(self, name: str) -> None:
        """Raises ValueError for an unknown name, and `Unsupported` if rows cannot choose their adapters."""
        if name != BASE and name not in self._names:
            raise ValueError(unknown_adapters([name], list(self._names)))
        for path, module in self.modules.items():
            if module in self.linears:
                if vars(module)["merged_adapters"]:
                    raise Unsupported("a row cannot choose its adapter while one is merged; call unmerge_adapter()")
            elif hasattr(type(module), "adapter_layer_names"):
                raise Unsupported(
                    f"a row can choose its adapter (adapter_names) only among plain LoRAs on linear layers without "
                    f"hooks, and {path} is something else; use set_adapter"
                )

    def _walk(self, module: nn.Module, path: str, parent: nn.Module | None, seen: set[nn.Module]) -> None:
        seen.add(module)
        self.modules[path] = module
        if type(module) is self._lora_class and parent is not None and can_redirect(parent):
            with suppress(LookupError):
                self.linears[module] = describe_lora(module)
                own = module._modules
                self.parts += (own["base_layer"], *_members(module, "lora_A", "lora_B", "lora_dropout"))  # type: ignore[arg-type]
                self._names |= dict.fromkeys(vars(own["lora_A"])["_modules"])
                return
        for name, child in module._modules.items():
            if child is not None and child not in seen:
                self._walk(child, f"{path}.{name}" if path else name, module, seen)


def unknown_adapters(unknown: list[str], known: list[str]) -> str:
    choices = ", ".join(map(repr, [*known, BASE]))
    return f"non-existing adapter(s): {', '.join(map(str, unknown))}; choose from {choices}"


def describe_lora(module: Any) -> Linear:
    """Raises LookupError unless every part is on the list of what is known to be safe."""
    own, children = vars(module), module._modules
    has_variant = own.get("lora_variant") or any(own.get("use_dora", {}).values())
    has_more = (
        module._parameters or module._buffers or any(_holds_any(children[x]) for x in children.keys() - _PLAIN_PARTS)
    )
    if has_variant or has_more or not _runs_pefts_code(module):
        raise LookupError("it is not a plain LoRA")
    is_disabled = own["_disable_adapters"]
    base, terms = _plain(children["base_layer"]), {}
    for name, a in children["lora_A"]._modules.items():
        dropout, scale = children["lora_dropout"]._modules[name], own["scaling"][name]
        is_idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))
        if not (is_idle and is_stock(dropout) and isinstance(scale, int | float)) or hook_ids(dropout):
            raise LookupError("its dropout is live, or its scaling is not a number")
        terms[name] = LowRank(_plain(a), _plain(children["lora_B"]._modules[name]), float(scale))
    if is_disabled and own["merged_adapters"]:  # As PEFT's own forward does first.
        module.unmerge()
        base = _plain(children["base_layer"])
    if is_disabled or own["merged_adapters"]:
        return base
    adapters: dict[str | None, tuple[LowRank, ...]] = {name: (term,) for name, term in terms.items()}
    adapters[None] = tuple(terms[name] for name in module.active_adapters if name in terms)
    return Linear(base.weight, base.bias, adapters)


def _runs_pefts_code(module: nn.Module) -> bool:
    own, cls = vars(module), type(module)
    is_wrapped = "forward" in own or "_hf_hook" in own or own.get("_compiled_call_impl") is not None
    is_pefts = getattr(cls.forward, "__globals__", {}).get("__name__") == _PEFT_MODULE
    return is_pefts and cls.__call__ is nn.Module.__call__ and not (is_wrapped or hook_ids(module))


def _plain(module: nn.Module) -> Linear:
    if hook_ids(module) or module._modules or hasattr(type(module), "join"):  # A shard has a `join`.
        raise LookupError("it has a hook, or is a shard")
    return as_linear(module)


def _holds_any(container: nn.Module | None) -> bool:
    return container is not None and bool(container._modules or container._parameters)


def _members(module: Any, *containers: str) -> Iterator[nn.Module]:
    return (member for name in containers for member in module._modules[name]._modules.values())
