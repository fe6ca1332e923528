"""transformers' public names, as `hf_paged` offers them."""

from functools import cache
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_paged.patching.patch import load_patched, patch_if_served

_replaced: dict[tuple[type, str], Any] = {}  # What transformers' classes had before it was set through a stand-in.


def is_causal_lm(cls: Any) -> bool:
    """Not all of them end in `ForCausalLM`: GPT-2's is `GPT2LMHeadModel`."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        return False
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return any(base.__name__.endswith("ForCausalLM") or base.__name__ in names for base in cls.__mro__)


class _Alias(type):
    """The metaclass of our stand-ins for transformers' classes. A stand-in has no instances of its own, so its models
    save and pickle as stock's. A user's subclass of it is an ordinary class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if (stock := _stock(cls)) is None:
            return super().__call__(*args, **kwargs)
        paged_config = kwargs.pop("paged_config", None)
        patch_if_served(model := stock(*args, **kwargs), paged_config)
        return model

    def __instancecheck__(cls, instance: Any) -> bool:
        return type.__instancecheck__(_stock(cls) or cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_stock(cls) or cls, subclass)

    def __setattr__(cls, name: str, value: Any) -> None:
        """Replacing a method must reach the models."""
        if (stock := _stock(cls)) is None or name in vars(cls):
            return super().__setattr__(name, value)
        if name in vars(stock):
            _replaced.setdefault((stock, name), vars(stock)[name])
        setattr(stock, name, value)

    def __delattr__(cls, name: str) -> None:
        """`mock.patch` takes a method of a stand-in for an inherited one, so it undoes its change by deleting."""
        if (stock := _stock(cls)) is None or name in vars(cls):
            super().__delattr__(name)
        elif (stock, name) in _replaced:
            setattr(stock, name, _replaced.pop((stock, name)))
        else:
            delattr(stock, name)


@cache
def patching_class(stock: Any) -> type:
    class Patching(stock, metaclass=_Alias):
        @classmethod
        def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is Patching:
                return load_patched(stock.from_pretrained, *args, **kwargs)
            if kwargs.get("tp_size") not in (1, None):
                raise ValueError(f"tp_size would load a {stock.__name__}, not a {cls.__name__}; use tp_size=1")
            return load_patched(super().from_pretrained, *args, **kwargs)

    Patching.__name__ = Patching.__qualname__ = stock.__name__
    Patching.__module__, Patching.__doc__ = "hf_paged", stock.__doc__
    Patching._alias_of = stock
    return Patching


def _stock(cls: type) -> Any:
    return vars(cls).get("_alias_of")
