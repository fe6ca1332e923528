"""PagedAttention as a plugin for Hugging Face transformers."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hf_paged.pickling import register_moved_modules

if TYPE_CHECKING:
    from transformers import AutoTokenizer

    from hf_paged.config import PagedConfig
    from hf_paged.diagnostics.explain import explain
    from hf_paged.engine.request import Request, Result, Score
    from hf_paged.integrations.batch_generator import BatchGenerator
    from hf_paged.patching.enabling import disable, enable
    from hf_paged.patching.patch import AutoModelForCausalLM, patch, quantize, unpatch
    from hf_paged.patching.pipelines import pipeline
    from hf_paged.runner.kv_cache import PagedKVCache

__all__ = [
    "AutoModelForCausalLM",
    "AutoTokenizer",
    "BatchGenerator",
    "PagedConfig",
    "PagedKVCache",
    "Request",
    "Result",
    "Score",
    "disable",
    "enable",
    "explain",
    "patch",
    "pipeline",
    "quantize",
    "unpatch",
]

# Imported on first use, so that `hf-paged --help` does not wait for torch.
_HOMES = {
    "AutoModelForCausalLM": "hf_paged.patching.patch",
    "AutoTokenizer": "transformers",
    "BatchGenerator": "hf_paged.integrations.batch_generator",
    "PagedConfig": "hf_paged.config",
    "PagedKVCache": "hf_paged.runner.kv_cache",
    "Request": "hf_paged.engine.request",
    "Result": "hf_paged.engine.request",
    "Score": "hf_paged.engine.request",
    "disable": "hf_paged.patching.enabling",
    "enable": "hf_paged.patching.enabling",
    "explain": "hf_paged.diagnostics.explain",
    "patch": "hf_paged.patching.patch",
    "pipeline": "hf_paged.patching.pipelines",
    "quantize": "hf_paged.patching.patch",
    "unpatch": "hf_paged.patching.patch",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    # `from hf_paged import models` asks here first, and must go on to find our package, not transformers'.
    is_ours = name.startswith("_") or not name.isidentifier() or find_spec(f"{__name__}.{name}")
    if is_ours or not hasattr(transformers := import_module("transformers"), name):
        raise AttributeError(f"module 'hf_paged' has no attribute {name!r}")
    from hf_paged.patching.forwarding import is_causal_lm, patching_class

    value = getattr(transformers, name)
    return patching_class(value) if is_causal_lm(value) else value


def __dir__() -> list[str]:
    return __all__


register_moved_modules()
