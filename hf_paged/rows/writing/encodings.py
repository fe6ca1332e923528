"""The forms in which answers are appended to a file, each with the way to find where an earlier run stopped."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol

from hf_paged.rows.answer import ADDED, ADDED_TO_BATCH_ROW
from hf_paged.rows.row import JobError, as_json, as_text, listed
from hf_paged.rows.task import Task

# JSON allows these in a string, but many readers would end the line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_FORMULA = re.compile(r"\s*=|[\t\r]*[-+@](?s:.)")
_SIGNED_NUMBER = re.compile(r"[-+][\d.,]+(e[-+]?\d+|%)?", re.IGNORECASE)


class End(NamedTuple):
    """What is kept of an earlier run's output."""

    num_rows: int = 0
    num_bytes: int = 0


class Encoding(Protocol):
    def find_end(self, file: IO[bytes], name: str, tasks: Iterator[Task]) -> End:
        """Checks that the file answers the first tasks. A last row that is cut off is not counted."""

    def start(self, added: list[str], is_continued: bool) -> bytes:
        """What comes before the first new row, given the columns that the answers add."""

    def encode(self, fields: dict[str, Any]) -> bytes: ...


class JsonLines:
    def find_end(self, file: IO[bytes], name: str, tasks: Iterator[Task]) -> End:
        end = End()
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            task = next(tasks, None)
            if task and not line.endswith(b"\n") and self._starts_answer(line, task):
                break
            if not (task and line.endswith(b"\n") and self._is_answer(line, task)):
                raise not_the_answer(f"{name}, line {number}", task)
            end = End(end.num_rows + 1, file.tell())
        return end

    def start(self, added: list[str], is_continued: bool) -> bytes:
        return b""

    def encode(self, fields: dict[str, Any]) -> bytes:
        # A row's own fields may hold a lone surrogate, which UTF-8 cannot. It is written as a JSON escape again.
        return as_json(fields).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"

    def _starts_answer(self, line: bytes, task: Task) -> bool:
        return _either_starts(line, self.encode(task.kept | {_added_to(task)[0]: 0}).removesuffix(b"0}\n"))

    def _is_answer(self, line: bytes, task: Task) -> bool:
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            return False
        if not isinstance(fields, dict) or _added_to(task)[0] not in fields:
            return False
        own = {name: value for name, value in fields.items() if name not in _added_to(task)}
        return as_json(own, sort_keys=True) == as_json(task.kept, sort_keys=True)  # As text, NaN equals NaN.


class Delimited:
    """CSV or TSV. `own` are the input's columns. Excel needs a byte order mark to read UTF-8."""

    def __init__(self, delimiter: str, own: list[str], has_mark: bool) -> None:
        self._delimiter, self._own, self._has_mark = delimiter, own, has_mark
        self._added: list[str] = []

    def find_end(self, file: IO[bytes], name: str, tasks: Iterator[Task]) -> End:
        end = End()
        for number, cells, data in self._records(file):
            if not end.num_bytes:
                if cells is None and _either_starts(data.removeprefix("\ufeff".encode()), self._opening(self._own)):
                    break
                self._read_header(cells or [], name)
            elif cells != []:
                task = next(tasks, None)
                own = [task.kept.get(column) for column in self._own] if task else []
                if task and cells is None and _either_starts(data, self._opening(own)):
                    break
                is_whole = cells is not None and len(cells) == len(self._own) + len(self._added)
                if not (task and cells and is_whole and cells[: len(own)] == list(map(_cell, own))):
                    raise not_the_answer(f"{name}, line {number}", task)
            end = End(end.num_rows + bool(cells and end.num_bytes), file.tell())
        return end if end.num_rows else End()

    def start(self, added: list[str], is_continued: bool) -> bytes:
        if not is_continued:
            self._added = added
            return ("\ufeff" * self._has_mark).encode() + self._line([*self._own, *added])
        if lacking := [name for name in added if name not in self._added]:
            raise JobError(f"cannot resume: the output has no column {listed(lacking)}; choose another --output")
        return b""

    def encode(self, fields: dict[str, Any]) -> bytes:
        return self._line([fields.get(name) for name in (*self._own, *self._added)])

    def _read_header(self, cells: list[str], name: str) -> None:
        own, self._added = cells[: len(self._own)], cells[len(self._own) :]
        if own != list(map(_cell, self._own)) or not {ADDED[0], ADDED_TO_BATCH_ROW[0]}.intersection(self._added):
            raise JobError(
                f"cannot resume: {name} does not have the input's columns and then those of the answers; "
                "give the prompts that the job began with, or choose another --output"
            )

    def _records(self, file: IO[bytes]) -> Iterator[tuple[int, list[str] | None, bytes]]:
        """Each with its first line's number and its bytes. One that is cut off or damaged has no cells, and is last."""
        csv.field_size_limit(2**31 - 1)
        taken: list[bytes] = []

        def lines() -> Iterator[str]:
            for number, line in enumerate(file):
                taken.append(line)
                yield line.decode("utf-8" if number else "utf-8-sig", "replace")

        reader, number = csv.reader(lines(), delimiter=self._delimiter, strict=True), 1
        try:
            for cells in reader:
                yield number, cells if taken[-1].endswith(b"\n") else None, b"".join(taken)
                number = reader.line_num + 1
                taken.clear()
        except csv.Error:
            # Only the end of a file can be cut off. Elsewhere it is damage, and finished rows follow it.
            yield number, None, b"\0" if file.read(1) else b"".join(taken)

    def _opening(self, own: list[Any]) -> bytes:
        return self._line([*own, "."]).removesuffix(b".\r\n")

    def _line(self, values: list[Any]) -> bytes:
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=self._delimiter).writerow(map(_cell, values))
        return text.getvalue().encode()


def not_the_answer(place: str, task: Task | None) -> JobError:
    return JobError(
        f"cannot resume: {place} is not the answer to {task.place if task else 'any row'}; "
        "give the prompts that the job began with, or choose another --output"
    )


def _cell(value: Any) -> str:
    text = as_text(value).encode(errors="backslashreplace").decode()
    if sys.version_info < (3, 11):  # Its csv module cannot take this character.
        text = text.replace("\0", "\ufffd")
    # A spreadsheet would run such a text as a formula. The apostrophe is its own mark for "this is text".
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _added_to(task: Task) -> tuple[str, ...]:
    return ADDED_TO_BATCH_ROW if task.body else ADDED


def _either_starts(one: bytes, other: bytes) -> bool:
    return one.startswith(other) or other.startswith(one)
