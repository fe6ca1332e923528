"""The names that pickles hold. Stored files refer to them, so none of them may move or change its arguments."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


def new_patched_model(stock_class: type, paged_config: dict[str, Any]) -> Any:
    """An empty patched model, for pickle to fill in. This is all that a pickled model names of this package."""
    from hf_paged.config import PagedConfig
    from hf_paged.engine.core_client import CoreClient
    from hf_paged.models.mixins import add_mixin
    from hf_paged.patching.generation import PagedGeneration

    model: Any = object.__new__(stock_class)
    add_mixin(model, PagedGeneration)
    vars(model)["_paged_client"] = CoreClient(PagedConfig(**paged_config))
    return model


def _new_patched_v1(mixin: type | None, stock_class: type) -> Any:
    """Version 1 also stored the layers as patched. They load as stock, and the first call patches them."""
    return object.__new__(stock_class) if mixin is None else new_patched_model(stock_class, {})


# What version 1 (release 0.1.0) named and has since moved: by old module and name, its home now. None stands for a
# layer's mixin.
_MOVED: dict[str, dict[str, str | None]] = {
    "hf_paged.engine.config": {"PagedConfig": "hf_paged.config:PagedConfig"},
    "hf_paged.engine.loop": {"Loop": "hf_paged.engine.core_client:CoreClient"},
    "hf_paged.models.subclassing": {"new_patched": "hf_paged.pickling:_new_patched_v1"},
    "hf_paged.models.llama": {"PagedLlamaLayer": None, "PagedLlamaAttention": None},
    "hf_paged.models.opt": {"PagedOPTLayer": None, "PagedOPTAttention": None},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if (home := _MOVED[self.__name__][name]) is None:
            return None
        module, _, attribute = home.partition(":")
        return getattr(import_module(module), attribute)


def register_moved_modules() -> None:
    sys.modules.update({name: _MovedModule(name) for name in _MOVED})
