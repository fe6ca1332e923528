"""Telling stock modules, whose work a kernel may take over, from those that must be called as they are."""

from collections.abc import Iterator
from functools import cache, partial
from inspect import unwrap
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from hf_paged.models.mixins import stock_class
from hf_paged.ops.operands import DTYPES
from hf_paged.ops.quantized import Weight
from hf_paged.quantization.foreign import torchao_weight
from hf_paged.quantization.modules import quantized_weight

_STOCK_PACKAGES = ("transformers", "torch", "kernels")
# transformers leaves these behind after a call that asked for hidden states. They do nothing in other calls.
_DORMANT_HOOKS = "transformers.utils.output_capturing"
# Gradient checkpointing leaves this one on the embedding. It does nothing without gradients.
_GRADIENT_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


def is_stock_function(function: Any) -> bool:
    """Goes by where its code was defined, since `functools.wraps` copies names."""
    while True:
        function = function.func if isinstance(function, partial) else function
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in _STOCK_PACKAGES:
            return False
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True


_is_stock_forward = cache(is_stock_function)


def is_stock(module: nn.Module) -> bool:
    """Whether a call runs a `forward` of torch or transformers, and no other library has put its own in the way."""
    own, cls = vars(module), stock_class(module)
    if own.get("_compiled_call_impl") is not None or "_hf_hook" in own:
        return False
    # accelerate leaves the class's own method on the instance when it removes its hooks.
    if "forward" in own and getattr(own["forward"], "__func__", None) not in (cls.forward, type(module).forward):
        return False
    return _is_stock_forward(cls.forward) and (cls.__call__ is nn.Module.__call__ or _is_stock_forward(cls.__call__))


def is_library_code(module: nn.Module) -> bool:
    """Whether it is stock, one of PEFT's layers or one of our shards. None of those remembers what it was given."""
    if is_stock(module):
        return True
    home = getattr(stock_class(module).forward, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in ("peft", "hf_paged") and "forward" not in vars(module)


def hook_ids(module: nn.Module) -> list[int]:
    if not (module._forward_hooks or module._forward_pre_hooks):
        return []
    live = [key for key, hook in module._forward_hooks.items() if not _is_dormant(hook)]
    return [*live, *pre_hooks(module)]


def _is_dormant(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == _DORMANT_HOOKS or getattr(hook, "__qualname__", None) == _GRADIENT_HOOK


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    """Those that act in a step. Other threads may add and remove the others, which carry their `adapter_names`."""
    hooks = list(module._forward_pre_hooks.items())
    return {key: hook for key, hook in hooks if not hasattr(getattr(hook, "func", None), "is_idle_in_steps")}


def has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def readable(tensor: Tensor | None) -> Tensor | None:
    """The parameter's memory, if a kernel can read it where it lies. Raises LookupError otherwise."""
    if tensor is None:
        return None
    if type(tensor) is not nn.Parameter or tensor.dtype not in DTYPES or tensor.is_meta or not tensor.is_contiguous():
        raise LookupError("its weights are offloaded, or quantized or typed in a way that the kernels do not take")
    return tensor.detach()  # This keeps the memory alive even if the parameter is given other data during the call.


def readable_matrix(module: nn.Module, name: str, is_transposed: bool) -> Weight:
    """As `[..., out_features, in_features]`, quantized or not. Raises LookupError if no kernel can read it."""
    if (own := quantized_weight(module, name)) is not None:
        if own.dtype not in DTYPES or own.codes.is_meta:
            raise LookupError("its weights are offloaded, or of a type that the kernels do not take")
        return own.detach()
    tensor = module._parameters.get(name)
    if not is_transposed and (foreign := torchao_weight(tensor)) is not None:
        return foreign
    if (plain := readable(tensor)) is None:
        raise LookupError("its weights are quantized by another library, or computed")
    return plain.mT if is_transposed else plain


@cache
def names_in(function: Any) -> tuple[str, ...]:
    """The attributes and globals that a function reads, in the order in which it first does."""
    code = getattr(unwrap(function), "__code__", None)
    return tuple(dict.fromkeys(_names(code))) if code else ()


def global_of(function: Any, name: str) -> Any:
    return getattr(unwrap(function), "__globals__", {}).get(name)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
