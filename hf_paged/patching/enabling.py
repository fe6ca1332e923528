"""`enable()` and `disable()`, for programs that load their models through transformers itself.

Nothing here imports torch or transformers before the program does: both read their environment variables when they are
imported, and many programs set those first.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from hf_paged.config import PagedConfig
from hf_paged.patching.import_hooks import AfterImport

_undo = ExitStack()


def enable(paged_config: PagedConfig | None = None) -> None:
    """From now on, transformers' own `from_pretrained` and `pipeline` return patched causal language models."""
    if paged_config is not None and not isinstance(paged_config, PagedConfig):
        raise TypeError(f"paged_config must be an hf_paged.PagedConfig, not {type(paged_config).__name__}")
    disable()
    # Classes are changed in place, so it does not matter whether the program has already imported their names.
    watcher = AfterImport(
        {
            "transformers.modeling_utils": lambda home: _patch_loads(home.PreTrainedModel, paged_config),
            "transformers.models.auto.modeling_auto": lambda home: _patch_loads(
                home.AutoModelForCausalLM, paged_config
            ),
            "transformers.pipelines.text_generation": lambda home: _patch_new(
                home.TextGenerationPipeline, paged_config
            ),
        }
    )
    watcher.start()
    _undo.callback(watcher.stop)


def disable() -> None:
    """Undo `enable`. Models that are patched stay so."""
    _undo.close()


def _patch_loads(owner: Any, paged_config: PagedConfig | None) -> None:
    stock = vars(owner)["from_pretrained"].__func__

    @wraps(stock)
    def from_pretrained(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        from hf_paged.patching.forwarding import is_causal_lm

        loaded = stock(cls, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        # The auto class may load remote code, whose class can have any name.
        if is_causal_lm(cls) or not isinstance(model, cls):
            _patch_if_new(model, paged_config)
        return loaded

    _replace(owner, "from_pretrained", classmethod(from_pretrained))


def _patch_new(owner: Any, paged_config: PagedConfig | None) -> None:
    stock: Callable[..., None] = owner.__init__

    @wraps(stock)
    def __init__(pipe: Any, /, *args: Any, **kwargs: Any) -> None:
        from hf_paged.patching.pipelines import TextGenerationPipeline

        stock(pipe, *args, **kwargs)
        if _patch_if_new(pipe.model, paged_config) and type(pipe) is owner:
            # The program's generator of prompts may be waiting for the last answer.
            pipe.__class__, pipe.reads_generators_ahead = TextGenerationPipeline, False

    _replace(owner, "__init__", __init__)


def _patch_if_new(model: Any, paged_config: PagedConfig | None) -> bool:
    """A model that is already patched keeps its config."""
    from hf_paged.patching.patch import patch_if_served, unwrap

    return "_paged_client" in vars(unwrap(model)) or patch_if_served(model, paged_config)


def _replace(owner: type, name: str, replacement: Any) -> None:
    _undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, replacement)
