"""Writing answers, so that an interrupted job loses none and no other file is harmed."""

import fcntl
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from hf_paged.cli.parsing import UserError
from hf_paged.cli.rows.prompt_file import Row

if TYPE_CHECKING:
    from hf_paged.engine.request import Output, Result

_ADDED = ("generated_text", "finish_reason", "generated_tokens", "beam_score", "prompt_tokens", "generated_sequences")
# JSON allows these in a string, but many readers would end the line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def answer_fields(row: Row, num_prompt_tokens: int, result: "Result") -> dict[str, Any]:
    sequences = [_sequence_fields(output) for output in result.outputs]
    fields = row.fields | sequences[0] | {"prompt_tokens": num_prompt_tokens}
    return fields | {"generated_sequences": sequences} if len(sequences) > 1 else fields


class AnswerFile:
    """The constructor only checks that the file may be written. With no path, answers go to standard output."""

    def __init__(self, path: Path | None, rows: list[Row], overwrite: bool, resume: bool) -> None:
        self.num_done = 0  # Rows that an earlier run answered.
        self._path = path
        self._overwrite = overwrite
        self._kept_bytes = 0
        for row in rows:
            if taken := [name for name in _ADDED if name in row.fields]:
                raise row.error(f'the answer would replace this row\'s own "{taken[0]}"; rename that field')
        if path is None:
            return
        with self._reporting():
            if path.is_dir():
                raise UserError(f"--output {path} is a folder; name a file")
            if not path.parent.is_dir():
                raise UserError(f"cannot write {path}: there is no folder {path.parent}; create it first")
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise UserError(f"cannot write {path}: permission denied; choose another --output")
            self._found_bytes = _size(path)
            if self._found_bytes and resume:
                self._find_end(path, rows)
            elif self._found_bytes and not overwrite:
                raise UserError(f"{path} exists; pass --resume to finish it or --overwrite to replace it")

    @contextmanager
    def writing(self, before_rows: Callable[[], None] = lambda: None) -> Iterator[Callable[[dict[str, Any]], None]]:
        """Gives the function that writes a row. `before_rows` is called once the file is locked and cut to size."""
        path = self._path
        with self._reporting(), open(path, "ab") if path else nullcontext(sys.stdout.buffer) as file:
            if path and path.is_file():
                _lock(file, path)
            if path and _size(path) != self._found_bytes and not self._overwrite:
                raise UserError(f"{path} changed while the model was loading; is another job writing to it?")
            if path and _size(path) > self._kept_bytes:
                file.truncate(self._kept_bytes)
            before_rows()

            def write(fields: dict[str, Any]) -> None:
                file.write(_encode(fields) + b"\n")
                file.flush()

            yield write

    def _find_end(self, path: Path, rows: list[Row]) -> None:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                row = rows[self.num_done] if self.num_done < len(rows) else None
                if line.isspace():
                    continue
                if row and not line.endswith(b"\n") and _starts_answer(line, row):
                    return  # The job was cut off inside this row, which is answered again.
                if not (row and line.endswith(b"\n") and _is_answer(line, row)):
                    raise UserError(
                        f"cannot resume: {path}, line {number} is not the answer to {row.place if row else 'any row'}; "
                        "give the prompts that the job began with, or choose another --output"
                    )
                self.num_done, self._kept_bytes = self.num_done + 1, file.tell()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UserError(f"cannot write {self._path or 'standard output'}: {error.strerror}") from error


def _lock(file: IO[bytes], path: Path) -> None:
    with suppress(OSError):  # Some network file systems have no locks.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is writing to {path}; wait for it, or choose another --output") from None


def _size(path: Path) -> int:
    """A pipe or a device counts as empty, since writing to it destroys nothing."""
    return path.stat().st_size if path.is_file() else 0


def _sequence_fields(output: "Output") -> dict[str, Any]:
    fields = {
        "generated_text": output.text,
        "finish_reason": output.finish_reason,
        "generated_tokens": len(output.token_ids),
    }
    return fields if output.score is None else {**fields, "beam_score": output.score}


def _encode(fields: dict[str, Any]) -> bytes:
    # A row's own fields may hold a lone surrogate, which UTF-8 cannot. It is written as a JSON escape again.
    return json.dumps(fields, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace")


def _starts_answer(line: bytes, row: Row) -> bool:
    start = _encode(row.fields | {"generated_text": ""}).removesuffix(b'"}')
    return line.startswith(start) or start.startswith(line)


def _is_answer(line: bytes, row: Row) -> bool:
    try:
        fields = json.loads(line)
    except ValueError:
        return False
    if not isinstance(fields, dict) or "generated_text" not in fields:
        return False
    own = {name: value for name, value in fields.items() if name not in _ADDED}
    return json.dumps(own, sort_keys=True) == json.dumps(row.fields, sort_keys=True)  # As text, NaN equals NaN.
