"""A model's structure: all that decides what its forward computes, but for its hooks and its weights' values."""

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from hf_paged.models.inspection import global_of, is_stock, names_in
from hf_paged.models.mixins import stock_class
from hf_paged.models.parts import settings_of
from hf_paged.models.rope import is_rotary

# Trainers and pipelines set these back and forth, and no step reads them.
_IDLE_FIELDS = ("use_cache", "_name_or_path", "architectures", "transformers_version", "dtype", "id2label", "label2id")


def structure_of(modules: Iterable[nn.Module]) -> tuple[Any, ...]:
    """Equal for two states of a model only if one numerical check holds for both."""
    parts, configs = [], {}
    classes: dict[type, None] = {}
    for module in modules:
        own, cls = vars(module), stock_class(module)
        classes[cls] = None
        if isinstance(config := own.get("config"), PreTrainedConfig):
            configs[id(config)] = config
        # Other modules' attributes may be counters, and a rotary module keeps its latest length in one.
        is_plain = is_stock(module) and not is_rotary(module)
        settings = settings_of(module) if is_plain else (_identity(own.get("forward")), *_switches(module))
        weights = [
            (type(x), x.dtype, x.shape, x.device, x.is_contiguous())
            for x in module._parameters.values()
            if x is not None
        ]
        parts.append((cls, len(module._modules), settings, *weights))
    files = dict.fromkeys(cls.__module__ for cls in classes if cls.__module__.startswith("transformers.models."))
    return *parts, *map(_code_of, classes), *map(_functions_in, files), *map(_fields, configs.values())


def _code_of(cls: Any) -> tuple[Any, ...]:
    """Its forward and what that calls, since libraries replace methods and module-level functions too."""
    called = (getattr(cls, name, None) or global_of(cls.forward, name) for name in names_in(cls.forward))
    return cls.forward, *(x.__code__ for x in called if hasattr(x, "__code__"))


def _functions_in(module_name: str) -> tuple[Any, ...]:
    """A model's helpers, such as `rotate_half`, which its forward reaches only through other functions."""
    members = list(getattr(sys.modules.get(module_name), "__dict__", {}).values())
    return tuple(x.__code__ for x in members if type(x) is FunctionType)


def _switches(module: nn.Module) -> list[tuple[str, Any]]:
    """Its flags, and the attributes that are None. Those can turn other code on, and cannot be counters."""
    return [(name, x) for name, x in settings_of(module) if x is None or type(x) is bool]


def _identity(function: Any) -> Any:
    """It holds no reference to the function, which may hold the model."""
    function = getattr(function, "__func__", function)
    return function and (id(function), getattr(function, "__code__", None))


def _fields(config: PreTrainedConfig) -> str:
    fields = {name: x for name, x in vars(config).items() if name not in _IDLE_FIELDS}
    return repr({name: _fields(x) if isinstance(x, PreTrainedConfig) else x for name, x in fields.items()})
