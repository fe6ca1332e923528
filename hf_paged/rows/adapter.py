"""Putting a saved PEFT adapter on a model."""

from importlib.util import find_spec
from typing import Any

from hf_paged.rows.row import JobError


def attach_adapter(model: Any, source: str, **options: Any) -> None:
    """`source` is a folder or a name on the Hub, and `options` are those of transformers' `load_adapter`."""
    if find_spec("peft") is None:
        raise JobError("an adapter needs PEFT; run: pip install peft")
    try:
        report = model.load_adapter(source, **options)
    except Exception as error:  # PEFT, safetensors and the Hub each have errors of their own.
        raise JobError(f"cannot load the adapter {source!r}: {error}") from error
    # transformers 5.17 also lists the weights of the adapters that were loaded before.
    name = options.get("adapter_name", "default")
    missing = [key for key in getattr(report, "missing_keys", ()) if name in key.split(".")]
    # transformers only warns of these, and would run the adapter with random or missing parts.
    if faults := [*missing, *getattr(report, "unexpected_keys", ())]:
        raise JobError(f"the adapter {source!r} is not a plain LoRA for this model: see {min(faults)}")
    model.eval()  # New layers start in training mode, with their dropout on.
