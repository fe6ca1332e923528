"""Patching one module by giving it a subclass of its own class."""

from functools import cache
from types import MethodType
from typing import Any

from torch import nn


def stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_stock_class", type(module))


def add_mixin(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        base: type = type(module)
        _set_class(module, _subclass(mixin, base))


def remove_mixin(module: nn.Module) -> None:
    if stock_class(module) is not type(module):
        _set_class(module, stock_class(module))


def _set_class(module: nn.Module, new_class: Any) -> None:
    old_forward = type(module).forward
    module.__class__ = new_class
    # accelerate's hooks keep the forward that they found on the instance.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = MethodType(new_class.forward, module)


@cache
def _subclass(mixin: type, base: type) -> Any:
    # transformers saves the name as the architecture, and takes a class from another module for custom code.
    namespace = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    reduce = mixin.__reduce_ex__ if "__reduce_ex__" in vars(mixin) else _reduce_to_stock
    return type(base.__name__, (mixin, base), namespace | {"_stock_class": base, "__reduce_ex__": reduce})


def _reduce_to_stock(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """A copy or a pickle of a patched module is stock. The next call patches it again."""
    return object.__new__, (stock_class(module),), module.__getstate__()
