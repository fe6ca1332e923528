"""The model and settings that an output was begun with, so that `--resume` cannot mix the answers of two jobs.

The record is a hidden file beside the output. The output keeps the form that other programs read, and those that read
a whole folder skip hidden files.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from hf_paged.rows.row import JobError
from hf_paged.rows.settings import flag_name
from hf_paged.rows.writing.model_digest import model_digests


class _Model(msgspec.Struct):
    name: str  # Only for messages: the files say whether two models are the same.
    dtype: str
    files: dict[str, str]
    adapter: str | None = None
    adapter_files: dict[str, str] = {}


class _Record(msgspec.Struct):
    flags: dict[str, Any]
    model: _Model


class JobRecord:
    """Compares this run with the one that it resumes: the flags at once, and the model when it has been loaded."""

    def __init__(self, output: Path | None, flags: dict[str, Any], is_resumed: bool) -> None:
        self._output, self._flags, self._is_resumed = output, flags, is_resumed
        self._model: _Model | None = None
        self._earlier = _load(_record_path(output)) if output and is_resumed else None
        if self._earlier:
            self._refuse(_flag_differences(self._earlier.flags, flags))

    @property
    def has_earlier(self) -> bool:
        return self._earlier is not None

    def use_model(self, name: str, dtype: str, adapter: str | None) -> None:
        if self._output:
            adapter_files = model_digests(adapter, "adapter_config.json") if adapter else {}
            self._model = _Model(name, dtype, model_digests(name), adapter, adapter_files)
            if self._earlier:
                self._refuse(_model_differences(self._earlier.model, self._model))

    def save(self, warn: Callable[[str], None]) -> None:
        """Call it when the output holds no other job's answers any more, and before the first new one."""
        if (
            self._earlier
            or not (self._output and self._model)
            or (self._output.exists() and not self._output.is_file())
        ):
            return
        if self._is_resumed:  # Version 0.1.0 wrote no record, and a copy of an output may have left its record behind.
            warn(f"{self._output} has no record of its model and settings, so they are taken to be the same as now")
        path = _record_path(self._output)
        try:
            path.write_text(json.dumps(msgspec.to_builtins(_Record(self._flags, self._model)), indent=2) + "\n")
        except OSError as error:
            warn(f"cannot write {path} ({error.strerror}), so --resume cannot check the model and settings")

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise JobError(
                f"cannot resume {self._output}: {'; '.join(differences)}. "
                "Give the model and settings that the job began with, or choose another --output"
            )


def _record_path(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(f".{real.name}.job")


def _load(path: Path) -> _Record | None:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), _Record) if os.path.exists(path) else None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise JobError(f"cannot resume: {path} is unreadable ({error}); delete it to resume unchecked") from error


def _flag_differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    shown = {name: (_shown(before.get(name)), _shown(now.get(name))) for name in before | now}
    return [f"{flag_name(name)} was {old} and is now {new}" for name, (old, new) in shown.items() if old != new]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        value = sorted(set(value))  # The order of stop strings or choices does not matter.
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _model_differences(before: _Model, now: _Model) -> list[str]:
    differences = [
        *_file_differences("--model", before.name, before.files, now.name, now.files),
        *_file_differences("--adapter", before.adapter, before.adapter_files, now.adapter, now.adapter_files),
    ]
    if before.dtype != now.dtype:
        differences.append(f"--dtype was {before.dtype} and is now {now.dtype}")
    return differences


def _file_differences(
    flag: str, old: str | None, old_files: dict[str, str], new: str | None, new_files: dict[str, str]
) -> list[str]:
    if changed := [name for name in old_files | new_files if old_files.get(name) != new_files.get(name)]:
        which = f"was {old or 'not set'} and is now {new or 'not set'}" if old != new else f"{new} has changed"
        return [f"{flag} {which} (see {', '.join(changed[:3])})"]
    return []
