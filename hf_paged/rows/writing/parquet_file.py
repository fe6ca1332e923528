"""Answers as Parquet. Such a file is unreadable until it is closed, so they first go to a journal in JSON Lines."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from hf_paged.rows.answer import ADDED, ADDED_TO_BATCH_ROW
from hf_paged.rows.reading.parquet import ParquetTable
from hf_paged.rows.row import JobError, as_text
from hf_paged.rows.task import Task
from hf_paged.rows.writing.answer_file import AnswerFile, Write, changed_meanwhile, check_writable, reporting, size_of
from hf_paged.rows.writing.encodings import JsonLines, not_the_answer

_GROUP_ROWS = 4096
_UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError)


class ParquetFile:
    """It has `AnswerFile`'s methods. `own` are the input's columns, and `schema` their types if it is Parquet too."""

    def __init__(
        self,
        path: Path,
        own: list[str],
        schema: Any,
        overwrite: bool,
        resume: bool,
        tasks: Callable[[], Iterator[Task]],
    ) -> None:
        self._path, self._own, self._schema, self._overwrite, self._tasks = path, own, schema, overwrite, tasks
        with reporting(path):
            check_writable(path, may_exist=overwrite or resume)
            self._real = path.resolve()
            if self._real.exists() and not self._real.is_file():
                raise JobError(f"cannot write {path}: Parquet needs a regular file; choose another --output")
            self._journal_path = self._real.with_name(f".{self._real.name}.jsonl")
            if size_of(self._journal_path) and not (overwrite or resume):
                raise JobError(f"{path} has been begun; pass --resume to finish it or --overwrite to start again")
            self._found_bytes = size_of(path)
            self._journal = AnswerFile(self._journal_path, JsonLines(), overwrite, tasks() if resume else None)
            self._num_stored = self._check_stored() if resume and self._found_bytes else 0
        self.num_done = max(self._journal.num_done, self._num_stored)

    @contextmanager
    def writing(self, added: list[str], before_rows: Callable[[], None]) -> Iterator[Write]:
        def begin() -> None:
            if self._overwrite:
                self._real.unlink(missing_ok=True)
            elif size_of(self._path) != self._found_bytes:
                raise changed_meanwhile(self._path)
            before_rows()

        with self._journal.writing(added, begin) as write:
            for fields in islice(self._stored(), self._journal.num_done, None) if self._num_stored else ():
                write(fields)
            try:
                yield write
            finally:
                self._publish()
            self._journal_path.unlink()

    def finish(self) -> None:
        """A job may have been killed between its last answer and the making of the file."""
        if self._journal_path.exists():
            with self.writing([], lambda: None):
                pass

    def _stored(self) -> Iterator[dict[str, Any]]:
        """The file's rows, as the journal would have them."""
        with self._real.open("rb") as file:
            rows = ParquetTable(file.fileno(), str(self._path)).rows()
            for row, task in zip(rows, self._tasks(), strict=False):
                added = ADDED_TO_BATCH_ROW if task.body else ADDED
                yield task.kept | {name: row.fields[name] for name in added if name in row.fields}

    def _check_stored(self) -> int:
        number, tasks = 0, self._tasks()
        with self._real.open("rb") as file:
            table = ParquetTable(file.fileno(), str(self._path))
            for number, row in enumerate(table.rows(), start=1):  # noqa: B007
                if not ((task := next(tasks, None)) and _is_answer(row.fields, task, table.schema)):
                    raise not_the_answer(row.place, task)
        return number

    def _journaled(self) -> Iterator[dict[str, Any]]:
        with self._journal_path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))

    def _answers(self) -> Iterator[dict[str, Any]]:
        if self._schema is None:
            return self._journaled()
        # The journal has dates and the like only as text.
        return (answer | task.kept for answer, task in zip(self._journaled(), self._tasks(), strict=False))

    def _publish(self) -> None:
        if not size_of(self._journal_path):
            return
        unfinished = self._real.with_name(f".{self._real.name}.part")
        try:
            schema = self._fitting_schema()
            with parquet.ParquetWriter(unfinished, schema) as writer:
                for group in _groups(self._answers()):
                    columns = [_array([row.get(each.name) for row in group], each.type) for each in schema]
                    writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))
            unfinished.replace(self._real)
        except (*_UNFIT, OSError) as error:
            raise JobError(f"cannot write {self._path}: {error}. The answers are in {self._journal_path}") from error
        finally:
            unfinished.unlink(missing_ok=True)

    def _fitting_schema(self) -> Any:
        """A column whose values have no common type holds them as text."""
        given = {each.name: each.type for each in self._schema or () if each.name in self._own}
        types = dict.fromkeys(self._own, pa.null())
        for group in _groups(self._journaled()):
            for name in dict.fromkeys(name for row in group for name in row if name not in given):
                types[name] = _widened(types.get(name, pa.null()), [row.get(name) for row in group])
        return pa.schema((types | given).items())


def _groups(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    unread = iter(rows)
    return iter(lambda: list(islice(unread, _GROUP_ROWS)), [])


def _widened(kind: Any, values: list[Any]) -> Any:
    try:
        schemas = [pa.schema({"column": each}) for each in (kind, pa.array(values).type)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        parquet.ParquetWriter(pa.BufferOutputStream(), schema).close()  # It refuses an object that has no keys.
    except _UNFIT:
        return pa.string()
    widened = schema.field(0).type
    # Among floats, pyarrow would take true for 1.0.
    return pa.string() if pa.types.is_floating(widened) and bool in map(type, values) else widened


def _array(values: list[Any], kind: Any) -> Any:
    if kind == pa.string():
        values = [None if value is None else as_text(value).encode(errors="backslashreplace") for value in values]
    return pa.array(values, kind)


def _is_answer(stored: dict[str, Any], task: Task, schema: Any) -> bool:
    added = ADDED_TO_BATCH_ROW if task.body else ADDED
    if added[0] not in stored or not task.kept.keys() <= stored.keys():
        return False
    for name, value in stored.items():
        if name not in (*ADDED, *added) and value != (own := task.kept.get(name)):
            try:  # Storing may have changed it, as from 1 to "1". As text, NaN equals NaN.
                if repr(_array([own], schema.field(name).type).to_pylist()) != repr([value]):
                    return False
            except _UNFIT:
                return False
    return True
