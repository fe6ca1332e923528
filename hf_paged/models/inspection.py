"""Telling stock modules, whose work a kernel may take over, from those that must be called as they are."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from hf_paged.models.mixins import stock_class
from hf_paged.ops.interface import DTYPES, Linear

_STOCK_PACKAGES = ("transformers", "torch", "kernels")
# transformers leaves these behind after a call that asked for hidden states. They do nothing in other calls.
_DORMANT_HOOKS = "transformers.utils.output_capturing"


def has_stock_code(module: nn.Module, *class_names: str) -> bool:
    """Whether its class's `forward` is that of one of these classes of torch or transformers."""
    forward = stock_class(module).forward
    owner = getattr(forward, "__qualname__", "").removesuffix(".forward")
    return owner in class_names and is_stock_function(forward)


def is_stock_function(function: Any) -> bool:
    """Goes by where its code was defined, since `functools.wraps` copies names."""
    while True:
        function = function.func if isinstance(function, partial) else function
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in _STOCK_PACKAGES:
            return False
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True


def runs_class_forward(module: nn.Module) -> bool:
    """Whether a call reaches its class's `forward`, at most through accelerate's device hook."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    is_compiled = own.get("_compiled_call_impl") is not None
    return not is_compiled and (forward is None or getattr(forward, "__func__", None) is type(module).forward)


def is_plain(module: nn.Module, *class_names: str) -> bool:
    """Whether it is one of these stock classes, and nothing would notice if it were not called."""
    if module._forward_pre_hooks or torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return False
    if any(getattr(hook, "__module__", None) != _DORMANT_HOOKS for hook in module._forward_hooks.values()):
        return False
    return "_hf_hook" not in vars(module) and runs_class_forward(module) and has_stock_code(module, *class_names)


def plain_weights(module: nn.Module, class_name: str) -> tuple[Tensor | None, Tensor | None] | None:
    """The weight and bias of a plain module, if a kernel can read them where they lie."""
    if type(module).__name__ != class_name or not is_plain(module, class_name) or "weight" not in module._parameters:
        return None
    weight, bias = module._parameters["weight"], module._parameters.get("bias")
    for tensor in (weight, bias):
        if tensor is not None and not (
            type(tensor) is nn.Parameter and tensor.dtype in DTYPES and not tensor.is_meta and tensor.is_contiguous()
        ):
            return None
    # Detached, they keep their memory alive even if the parameter is given other data during the call.
    return None if weight is None else weight.detach(), None if bias is None else bias.detach()


def plain_linear(module: nn.Module) -> Linear | None:
    weight, bias = plain_weights(module, "Linear") or (None, None)
    return None if weight is None else Linear(weight, bias)
