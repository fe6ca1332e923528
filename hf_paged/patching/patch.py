"""Switching a model instance between stock and paged."""

from collections.abc import Callable
from typing import Any, TypeVar

import transformers
from torch import nn

from hf_paged.config import PagedConfig
from hf_paged.distributed.clients import new_client
from hf_paged.distributed.shard import shard_of
from hf_paged.models.errors import Unsupported
from hf_paged.models.mixins import add_mixin, remove_mixin
from hf_paged.notices import warn
from hf_paged.patching.adapter_names import watch_peft
from hf_paged.patching.generation import PagedGeneration
from hf_paged.patching.loading import load
from hf_paged.patching.sharded import ShardLoader
from hf_paged.quantization.foreign import adopt_compressed
from hf_paged.quantization.in_place import quantize_in_place
from hf_paged.quantization.rounding import scheme_named

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, paged_config: PagedConfig | None = None) -> Model:
    """Make this instance's `generate()` paged, and give it an `engine`. Patching again only applies a new config."""
    if paged_config is not None and not isinstance(paged_config, PagedConfig):
        raise TypeError(f"paged_config must be an hf_paged.PagedConfig, not {type(paged_config).__name__}")
    inner = unwrap(model)
    if not _is_decoder(inner):
        raise Unsupported(_not_served(type(inner).__name__))
    adopt_compressed(inner)
    client = vars(inner).get("_paged_client")
    if client is None or paged_config not in (None, client.config):
        if client:
            client.close()
        inner._paged_client = new_client(paged_config or PagedConfig(), inner)
    add_mixin(inner, PagedGeneration)
    inner._check_transformers()
    watch_peft()
    return model


def unpatch(model: Model) -> Model:
    """Make it stock again, and free the pool. Requests that are still running fail."""
    inner = unwrap(model)
    if shard_of(inner):
        raise ValueError("a sharded model cannot be made stock: each rank holds a slice of the weights. Use tp_size=1")
    if client := vars(inner).get("_paged_client"):
        client.close()
        del inner._paged_client
    for module in inner.modules():  # An assistant has mixins and no client.
        remove_mixin(module)
    return model


def quantize(model: Model, scheme: str) -> Model:
    """Round the model's weights to "int8" or "int4", in place. Whether it is patched does not change."""
    chosen, inner = scheme_named(scheme), unwrap(model)
    if not _is_decoder(inner):
        raise Unsupported(_not_served(type(inner).__name__))
    quantize_in_place(inner, chosen)
    return model


def check_served(config: Any) -> None:
    """Refuse an architecture before its weights are loaded."""
    if config.is_encoder_decoder:
        raise Unsupported(_not_served(config.model_type))


def patch_if_served(model: Any, paged_config: PagedConfig | None) -> bool:
    if not _is_decoder(unwrap(model)):
        warn(f"the model stays stock: {_not_served(type(model).__name__)}")
        return False
    patch(model, paged_config)
    return True


def load_patched(
    stock_load: Callable[..., Any], /, *args: Any, paged_config: PagedConfig | None = None,
    tp_size: int = 1, quantize: str | None = None, **stock: Any,
) -> Any:  # fmt: skip
    """`from_pretrained` for one of transformers' classes, whose own is `stock_load`."""
    scheme = None if quantize is None else scheme_named(quantize)
    if tp_size not in (1, None):
        loader = ShardLoader(stock_load, scheme, *args, tp_size=tp_size, **stock)
        with (tp_group := loader.join()).together():
            return patch(loader.load(tp_group), paged_config)
    loaded = load(stock_load, scheme, *args, **stock)
    patch_if_served(loaded[0] if stock.get("output_loading_info") else loaded, paged_config)
    return loaded


class AutoModelForCausalLM(transformers.AutoModelForCausalLM):
    """transformers' class, whose models come patched."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Also takes `paged_config`, `tp_size` and `quantize`."""
        return load_patched(super().from_pretrained, *args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, *, paged_config: PagedConfig | None = None, **stock: Any) -> Any:
        model = super().from_config(config, **stock)
        patch_if_served(model, paged_config)
        return model


def unwrap(model: Any) -> Any:
    """The transformers model inside the wrappers of PEFT and `torch.compile`."""
    if "_orig_mod" in getattr(model, "_modules", ()):
        return unwrap(model._orig_mod)
    if type(model).__name__ == "PeftMixedModel":
        return unwrap(model.base_model.model)
    return unwrap(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def _is_decoder(model: Any) -> bool:
    is_generative = isinstance(model, transformers.PreTrainedModel) and isinstance(model, transformers.GenerationMixin)
    return is_generative and not model.config.is_encoder_decoder


def _not_served(name: str) -> str:
    return f"hf_paged serves decoder-only language models, not {name}; use transformers itself for this one"
