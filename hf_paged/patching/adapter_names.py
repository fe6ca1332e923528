"""Learning the `adapter_names` of a `generate()` call.

PEFT takes that argument away, and puts a pre-hook with the names on every LoRA layer until the call returns. All
threads share the layers, so a hook does not say whose it is. Two of PEFT's functions are therefore wrapped: one to note
the names for the calling thread, and the hook to do nothing in the engine's steps. Unpatched models notice neither.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from threading import Lock
from types import SimpleNamespace
from typing import Any

from torch.compiler import is_compiling

from hf_paged.models.errors import Unsupported
from hf_paged.models.lora.layers import BASE, unknown_adapters
from hf_paged.models.step import current_step

_PEFT_MODULE = "peft.tuners.lora.model"
# The model that this thread is calling, and the names that it has passed.
_given: ContextVar[tuple[Any, list[str]] | None] = ContextVar("adapter_names", default=None)
_lock = Lock()


def names_by_prompt(model: Any, num_prompts: int, repeats: int) -> list[str] | None:
    """Of the call that this thread is in. PEFT wants a name for each prompt of a beam search, but for each sample."""
    given = _given.get()
    if given is None or given[0] is not model:
        return None
    names = given[1]
    if len(names) == num_prompts:
        return names
    if len(names) != num_prompts * repeats or names != [name for name in names[::repeats] for _ in range(repeats)]:
        raise Unsupported("adapter_names does not give each prompt one adapter; pass one name for each prompt")
    return names[::repeats]


def take_names(model: Any, arguments: dict[str, Any]) -> AbstractContextManager[None]:
    """Does for a model from transformers' own `load_adapter` what `PeftModel.generate` does, so that stock's loops
    honour the names too."""
    if "adapter_names" not in arguments or "peft_config" not in vars(model) or not watch_peft():
        return nullcontext()
    tuner = SimpleNamespace(model=model, modules=model.modules, training=model.training, peft_config=model.peft_config)
    return sys.modules[_PEFT_MODULE].LoraModel._enable_peft_forward_hooks(
        tuner, adapter_names=arguments.pop("adapter_names"), num_beams=arguments.get("num_beams")
    )


def watch_peft() -> bool:
    """Returns False until PEFT is imported, or if it lacks these functions. Its hooks then lead to a fallback."""
    home: Any = sys.modules.get(_PEFT_MODULE)
    with _lock:
        hook, tuner = getattr(home, "_adapter_names_pre_forward_hook", None), getattr(home, "LoraModel", None)
        if hook is None or not hasattr(tuner, "_enable_peft_forward_hooks"):
            return False
        if not hasattr(hook, "is_idle_in_steps"):
            home.LoraModel._enable_peft_forward_hooks = _noting_names(home.LoraModel._enable_peft_forward_hooks)
            home._adapter_names_pre_forward_hook = _idle_in_steps(hook)
    return True


def _idle_in_steps(hook: Any) -> Any:
    @wraps(hook)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return hook(*args, **kwargs) if is_compiling() or current_step.get() is None else None

    vars(wrapped)["is_idle_in_steps"] = True
    return wrapped


def _noting_names(enable_hooks: Any) -> Any:
    @wraps(enable_hooks)
    def wrapped(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        hooks, names = enable_hooks(tuner, *args, **kwargs), kwargs.get("adapter_names")
        if names is None or is_compiling() or "_paged_client" not in vars(tuner.model):
            return hooks
        known = list(tuner.peft_config)
        if unknown := sorted({*names} - {*known, BASE}, key=str):
            raise ValueError(f"Trying to infer with {unknown_adapters(unknown, known)}")
        return _noted(hooks, tuner.model, list(names))

    return wrapped


@contextmanager
def _noted(hooks: Any, model: Any, names: list[str]) -> Iterator[None]:
    hooks.__enter__()
    token = _given.set((model, names))
    try:
        yield
    finally:
        _given.reset(token)
        hooks.__exit__(None, None, None)  # Told of an error, PEFT would leave its hooks on the model for good.
