"""A row as it was read, and its values as text."""

import json
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


class JobError(ValueError):
    """Bad input, or a row that failed. The message names the place, the cause and the remedy."""


class RowFailed(JobError):
    """The row passed its checks, and then its generation failed or the process that had it ended."""


@dataclass(frozen=True)
class Row:
    place: str  # For messages: "prompts.jsonl, line 3".
    fields: dict[str, Any]
    is_from_table: bool = False  # A table's row has every column, and may hold JSON as text.

    def error(self, reason: object) -> JobError:
        return JobError(f"{self.place}: {reason}")


def as_json(value: Any, sort_keys: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, default=_spelled)


def as_text(value: Any) -> str:
    """A value as a cell would show it."""
    if value is None or isinstance(value, str):
        return value or ""
    return as_json(value) if isinstance(value, int | float | list | tuple | dict) else _spelled(value)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(as_json, names))


def _spelled(value: Any) -> str:
    """Parquet has types that JSON lacks, such as dates, decimals and bytes."""
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)
