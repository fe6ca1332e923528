"""Learning the `adapter_names` of a `generate()` call.

PEFT takes that argument away, and puts a pre-hook with the names on every LoRA layer until the call returns. All
threads share the layers, so a hook does not say whose it is. Two of PEFT's functions are therefore wrapped: one to note
the names for the calling thread, and the hook to do nothing in the engine's steps. Unpatched models notice neither.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from threading import Lock
from typing import Any

from hf_paged.models.errors import Unsupported
from hf_paged.models.lora.layers import BASE, unknown_adapters
from hf_paged.models.step import current_step

# The model that this thread is calling, and a name for each of the rows that its layers would get.
_given: ContextVar[tuple[Any, list[str]] | None] = ContextVar("adapter_names", default=None)
_lock = Lock()


def names_by_prompt(model: Any, num_prompts: int, repeats: int) -> list[str] | None:
    """Of the call that this thread is in. Stock has repeated each prompt for its beams or samples."""
    given = _given.get()
    if given is None or given[0] is not model:
        return None
    names = given[1]
    if len(names) == num_prompts:
        return names
    if len(names) != num_prompts * repeats or names != [name for name in names[::repeats] for _ in range(repeats)]:
        raise Unsupported("adapter_names does not give each prompt one adapter; pass one name for each prompt")
    return names[::repeats]


def watch_peft() -> None:
    """Does nothing until PEFT is imported, or if it lacks these functions. Its hooks then lead to a fallback."""
    home: Any = sys.modules.get("peft.tuners.lora.model")
    hook = getattr(home, "_adapter_names_pre_forward_hook", None)
    if hook is None or hasattr(hook, "is_idle_in_steps"):
        return
    with _lock:
        tuner = getattr(home, "LoraModel", None)
        if hook is home._adapter_names_pre_forward_hook and hasattr(tuner, "_enable_peft_forward_hooks"):
            home.LoraModel._enable_peft_forward_hooks = _noting_names(home.LoraModel._enable_peft_forward_hooks)
            home._adapter_names_pre_forward_hook = _idle_in_steps(hook)


def _idle_in_steps(hook: Any) -> Any:
    @wraps(hook)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return hook(*args, **kwargs) if current_step.get() is None else None

    vars(wrapped)["is_idle_in_steps"] = True
    return wrapped


def _noting_names(enable_hooks: Any) -> Any:
    @wraps(enable_hooks)
    def wrapped(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        hooks, names = enable_hooks(tuner, *args, **kwargs), kwargs.get("adapter_names")
        if names is None or "_paged_client" not in vars(tuner.model):
            return hooks
        known = list(tuner.peft_config)
        if unknown := sorted({*names} - {*known, BASE}, key=str):
            raise ValueError(f"Trying to infer with {unknown_adapters(unknown, known)}")
        num_beams = kwargs.get("num_beams")
        repeats = num_beams if isinstance(num_beams, int) else 1
        return _noted(hooks, tuner.model, [name for name in names for _ in range(repeats)])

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
