"""Patching a module by giving it a subclass of its own class, which behaves as stock outside the engine's steps."""

from functools import cache
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from hf_paged.models.step import current_step

# Other libraries test for these packages' exact classes, and their containers never call attention themselves.
_LEFT_ALONE = ("torch", "peft")


class Redirected:
    """During a step, and only on its thread, the module's code finds our stand-ins in place of its children, and a
    config that names our attention function."""

    def __getattr__(self, name: str) -> Any:
        if not is_compiling() and (step := current_step.get()) and (child := self._modules.get(name)) is not None:
            return step.stand_ins.get(child, child)
        return super().__getattr__(name)  # type: ignore[misc]

    @property
    def config(self) -> Any:
        if not is_compiling() and (step := current_step.get()) and self in step.configs:
            return step.configs[self]
        if "config" not in self.__dict__:
            raise AttributeError("config")
        # torch 2.11 compiles a plain subscript to a call of this very property, without end.
        return dict.__getitem__(self.__dict__, "config")

    @config.setter
    def config(self, config: Any) -> None:
        self.__dict__["config"] = config


def redirect(module: nn.Module) -> None:
    if not isinstance(module, Redirected) and (module._modules or "config" in vars(module)) and can_redirect(module):
        add_mixin(module, Redirected)


def can_redirect(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in _LEFT_ALONE and not _defines_config(stock_class(module))


def stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_stock_class", type(module))


def add_mixin(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, stock_class(module))


def remove_mixin(module: nn.Module) -> None:
    if stock_class(module) is not type(module):
        module.__class__ = stock_class(module)


@cache
def _defines_config(cls: type) -> bool:
    return isinstance(getattr(cls, "config", None), property)


@cache
def _subclass(mixin: type, base: type) -> Any:
    # transformers saves the name as the architecture, and takes a class from another module for custom code.
    namespace = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    if mixin.__reduce_ex__ is object.__reduce_ex__:
        namespace["__reduce_ex__"] = _reduce_to_stock  # type: ignore[assignment]
    subclass = type(base.__name__, (mixin, base), namespace | {"_stock_class": base})
    # transformers gives each subclass of a layer the base's forward as it is now, which would hide a later replacement.
    if "forward" in vars(subclass):
        delattr(subclass, "forward")
    return subclass


def _reduce_to_stock(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """A copy or a pickle of a patched module is stock. The next call patches it again."""
    return object.__new__, (stock_class(module),), module.__getstate__()
