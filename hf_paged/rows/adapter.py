"""Putting a job's adapter on its model."""

from typing import Any

from hf_paged.rows.row import JobError


def attach_adapter(model: Any, name: str) -> None:
    """`name` is a folder that PEFT saved, or a name on the Hub."""
    try:
        model.load_adapter(name)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise JobError(f"cannot load the adapter {name!r}: {error}") from error
    model.eval()  # New layers start in training mode, with their dropout on.
