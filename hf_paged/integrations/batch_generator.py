"""`hf-paged generate` as a function of a batch of columns, for `datasets.map` and Ray Data's `map_batches`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from difflib import get_close_matches
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from hf_paged.config import PagedConfig
from hf_paged.notices import warn
from hf_paged.patching.patch import AutoModelForCausalLM
from hf_paged.rows.adapter import attach_adapter
from hf_paged.rows.answer import ADDED_TO_BATCH_ROW
from hf_paged.rows.answerer import Answerer
from hf_paged.rows.ordering import in_order
from hf_paged.rows.planning import plan
from hf_paged.rows.row import Row, as_json, listed
from hf_paged.rows.settings import SETTINGS
from hf_paged.rows.task import Instructions, Task
from hf_paged.text_files import decode_text

_CONFIG = ("cache_memory", "max_sequences", "speculation", "kv_cache_dtype")
_KNOWN = (*SETTINGS, "raw", "json_schema", "regex", "choices", "dtype", "quantize", "adapter", *_CONFIG)


class BatchGenerator:
    """Answers a dict of columns, and returns them with those of `hf-paged generate`'s output added.

    `model` is a name or a folder. `settings` are that command's flags, such as `max_new_tokens`, `dtype` or `choices`.
    The model is loaded at the first call, and is left out of a pickle, so each worker loads its own.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, template: str | None = None, system: str | None = None, **settings: Any
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"model must be a name or a folder, not a {type(model).__name__}")
        for name in sorted(settings.keys() - set(_KNOWN)):
            alike = get_close_matches(name, _KNOWN, n=1)
            advice = f"did you mean {alike[0]!r}?" if alike else f"it has {listed(_KNOWN)}"
            raise TypeError(f"BatchGenerator has no setting {name!r}; {advice}")
        given = {
            name: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            for name, value in settings.items()
            if value is not None
        }
        schema = given.get("json_schema")
        if isinstance(schema, os.PathLike | str) and not str(schema).lstrip().startswith("{"):
            given["json_schema"] = decode_text(Path(schema).read_bytes())
        self._name = os.fspath(model)
        self._instructions = Instructions.of(given | {"template": template, "system": system}, _spelled)
        self._config = PagedConfig(frozen_weights=True, **{name: given[name] for name in _CONFIG if name in given})
        self._loading = {name: given[name] for name in ("dtype", "quantize") if name in given}
        self._adapter = os.fspath(given["adapter"]) if "adapter" in given else None
        self._answerer: Answerer | None = None
        self._warned: set[str] = set()

    def __call__(self, batch: Mapping[str, Any], indices: Sequence[int] | None = None) -> dict[str, Any]:
        """`indices` are the rows' places in the table, as `datasets.map(with_indices=True)` passes them."""
        columns = {name: batch[name] for name in batch}
        tasks = self._tasks(columns, indices)
        if self._answerer is None:
            self._answerer = self._load()
        with closing(self._answerer) as answerer:
            answerer.check(tasks)
            for message in answerer.findings().warnings:
                if message not in self._warned:
                    self._warned.add(message)
                    warn(message)
            answers = [answer.fields for _, answer in in_order(tasks, answerer)]
        # Every batch of a table must come back with the same columns, whatever its rows happen to set.
        may_be_set = dict.fromkeys(columns.keys() & {"num_beams", "num_return_sequences"}, 2)
        added = answerer.columns_for(self._instructions.settings | may_be_set)
        if any(task.body for task in tasks):
            added = list(ADDED_TO_BATCH_ROW) + ([] if all(task.body for task in tasks) else added)
        return columns | {name: [answer.get(name) for answer in answers] for name in added}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_answerer": None, "_warned": set()}

    def _tasks(self, columns: dict[str, Any], indices: Sequence[int] | None) -> list[Task]:
        lists = {name: _plain(column) for name, column in columns.items()}
        if not all(isinstance(column, list) for column in lists.values()) or len(set(map(len, lists.values()))) > 1:
            raise ValueError(
                "BatchGenerator takes a dict of columns of one length, not a single row; "
                "with `datasets.map`, pass batched=True"
            )
        tasks, seen = [], Counter[str]()
        for number, values in enumerate(zip(*lists.values(), strict=True)):
            fields = dict(zip(lists, values, strict=True))
            if indices is None:
                # Batches are cut and retried at will, so only what a row holds can fix its random numbers.
                seen[content := as_json(fields, sort_keys=True).encode(errors="backslashreplace").decode()] += 1
                place, position = f"row {number} of the batch", f"{seen[content]}/{content}"
            else:
                place, position = f"row {indices[number]}", str(indices[number])
            tasks.append(plan(Row(place, fields, is_from_table=True), position, self._instructions))
        return tasks

    def _load(self) -> Answerer:
        where = {"device_map": "auto"} if torch.cuda.is_available() else {}
        model = AutoModelForCausalLM.from_pretrained(
            self._name, paged_config=self._config, **{"dtype": "auto"} | where | self._loading
        )
        if self._adapter:
            attach_adapter(model, self._adapter)
        tokenizer = AutoTokenizer.from_pretrained(self._name)
        return Answerer(model, tokenizer, self._instructions, self._adapter or self._name)


def _spelled(name: str) -> str:
    return f"`{name}`"


def _plain(value: Any) -> Any:
    """Ray has NumPy arrays for columns and for lists in cells, and NaN where a number is missing."""
    if isinstance(value, np.ndarray) and value.dtype == "datetime64[ns]":
        value = value.astype("datetime64[us]")  # Nanoseconds would come out as an integer.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return None if isinstance(value, float) and isnan(value) else value
