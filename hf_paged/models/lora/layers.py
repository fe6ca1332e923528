"""Finding a model's LoRA layers, and which adapters its rows may choose."""

import sys
from contextlib import suppress
from typing import Any

from torch import nn

from hf_paged.lazy import lazy_property
from hf_paged.models.errors import Unsupported
from hf_paged.models.inspection import has_global_hooks
from hf_paged.models.lora.describe import PEFT_MODULE, computes_its_description, describe_lora
from hf_paged.models.mixins import can_redirect
from hf_paged.models.parts import as_linear
from hf_paged.ops.operands import Linear

BASE = "__base__"  # PEFT's name for no adapter.
_CLASSES = ((PEFT_MODULE, "Linear"), ("peft.tuners.lora.torchao", "TorchaoLoraLinear"))


class LoraLayers:
    """Walks a model. The LoRA layers that it can describe go to `linears`, and any other stays an ordinary module.

    Such layers hold most of a PEFT model's modules, and every call looks at all of `modules` several times. So their
    insides are left out of it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.linears: dict[nn.Module, Linear] = {}
        classes = (
            getattr(sys.modules.get(home), name, None) for home, name in (() if has_global_hooks() else _CLASSES)
        )
        # Whether each computes its description, once that is known.
        self._classes: dict[Any, bool | None] = dict.fromkeys(filter(None, classes))
        self._walk(model, "", None, set())

    @lazy_property
    def parts(self) -> list[nn.Module]:
        """What `modules` leaves out, but for the containers."""
        return [
            part
            for layer in self.linears
            for name, child in layer._modules.items()
            if child is not None
            for part in ((child,) if name == "base_layer" else child._modules.values())
            if part is not None
        ]

    @property
    def structure(self) -> tuple[Any, ...]:
        """What `structure_of(modules)` lacks. It stays the same when adapters are loaded, merged or switched."""
        return tuple((x.weight.dtype, x.weight.shape, x.weight.device, x.bias is None) for x in self.linears.values())

    @lazy_property
    def live_dropouts(self) -> set[nn.Module]:
        """Each token's values are dropped by themselves, so these do to packed tokens what they do to a batch."""
        holders = (module for path, module in self.modules.items() if path.endswith(".lora_dropout"))
        return {x for holder in holders for x in holder.children() if type(x) is nn.Dropout and x.training and x.p}

    def is_lora_linear(self, module: nn.Module) -> bool:
        """Whether it has a class that `describe_lora` knows. May raise LookupError as that does."""
        if self._classes.get(type(module), False) is None:
            self._classes[type(module)] = computes_its_description(module)
        return bool(self._classes.get(type(module)))

    def as_linear(self, module: nn.Module) -> Linear:
        """A plain linear or a LoRA layer. Raises LookupError for anything else."""
        return self.linears.get(module) or as_linear(module)

    def within(self, module: nn.Module) -> list[nn.Module]:
        """It and all modules inside it, with a LoRA layer's base layer in its place."""
        found = [module]
        for place, part in enumerate(found):
            if part in self.linears:
                found[place] = part = part.get_submodule("base_layer")
            if part._modules:
                found += [child for child in part._modules.values() if child is not None]
        return found

    def check_choice(self, name: str) -> None:
        """Raises `Unsupported` if rows cannot choose their adapters, and ValueError for an unknown name."""
        if self._obstacle:
            raise Unsupported(self._obstacle)
        if name != BASE and name not in self._names:
            raise ValueError(unknown_adapters([name], self._names))

    @lazy_property
    def choices(self) -> list[str | None]:
        """All that a row may name. The last adds nothing."""
        return [None, *self._names, BASE]

    @lazy_property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for linear in self.linears for name in linear.get_submodule("lora_A")._modules))

    @lazy_property
    def _obstacle(self) -> str | None:
        for path, module in self.modules.items():
            # An expert gets some of the tokens, in an order that only the model's own code knows.
            if module in self.linears and ".experts." not in path:
                if vars(module)["merged_adapters"]:
                    return "a row cannot choose its adapter while one is merged; call unmerge_adapter()"
            elif hasattr(type(module), "adapter_layer_names"):
                return (
                    "a row can choose its adapter (adapter_names) only among plain LoRAs on linear layers without "
                    f"hooks, and {path} is something else; use set_adapter"
                )
        return None

    def _walk(self, module: nn.Module, path: str, parent: nn.Module | None, seen: set[nn.Module]) -> None:
        seen.add(module)
        self.modules[path] = module
        if type(module) in self._classes and parent is not None and can_redirect(parent):
            with suppress(LookupError):
                linear = describe_lora(module)
                if self.is_lora_linear(module):
                    self.linears[module] = linear
                    return
        for name, child in module._modules.items():
            if child is not None and child not in seen:
                self._walk(child, f"{path}.{name}" if path else name, module, seen)


def unknown_adapters(unknown: list[str], known: list[str]) -> str:
    choices = ", ".join(map(repr, [*known, BASE]))
    return f"non-existing adapter(s): {', '.join(map(str, unknown))}; choose from {choices}"
