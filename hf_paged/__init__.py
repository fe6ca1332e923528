"""PagedAttention as a plugin for Hugging Face transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_paged.pickling import register_moved_modules

if TYPE_CHECKING:
    from transformers import AutoTokenizer

    from hf_paged.config import PagedConfig
    from hf_paged.diagnostics.explain import explain
    from hf_paged.engine.request import Request, Result
    from hf_paged.patching.patch import AutoModelForCausalLM, patch, unpatch
    from hf_paged.patching.pipelines import pipeline
    from hf_paged.runner.kv_cache import PagedKVCache

__all__ = [
    "AutoModelForCausalLM",
    "AutoTokenizer",
    "PagedConfig",
    "PagedKVCache",
    "Request",
    "Result",
    "explain",
    "patch",
    "pipeline",
    "unpatch",
]

# Imported on first use, so that `hf-paged --help` does not wait for torch.
_HOMES = {
    "AutoModelForCausalLM": "hf_paged.patching.patch",
    "AutoTokenizer": "transformers",
    "PagedConfig": "hf_paged.config",
    "PagedKVCache": "hf_paged.runner.kv_cache",
    "Request": "hf_paged.engine.request",
    "Result": "hf_paged.engine.request",
    "explain": "hf_paged.diagnostics.explain",
    "patch": "hf_paged.patching.patch",
    "pipeline": "hf_paged.patching.pipelines",
    "unpatch": "hf_paged.patching.patch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_paged' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


register_moved_modules()
