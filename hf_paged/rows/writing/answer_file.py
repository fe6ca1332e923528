"""A file to which answers are appended, each as soon as it is there."""

import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from hf_paged.rows.row import JobError
from hf_paged.rows.task import Task
from hf_paged.rows.writing.encodings import Encoding, End

Write = Callable[[dict[str, Any]], None]


class AnswerFile:
    """The constructor only checks that the file may be written. With no path, answers go to standard output.

    `resumed` are the job's tasks, if the answers that the file already has are to be kept.
    """

    def __init__(self, path: Path | None, encoding: Encoding, overwrite: bool, resumed: Iterator[Task] | None) -> None:
        self._path, self._encoding, self._overwrite = path, encoding, overwrite
        self._end = End()
        if path is not None:
            with reporting(path):
                check_writable(path, may_exist=overwrite or resumed is not None)
                self._found_bytes = size_of(path)
                if self._found_bytes and resumed is not None:
                    with path.open("rb") as file:
                        self._end = encoding.find_end(file, str(path), resumed)
        self.num_done = self._end.num_rows  # Rows that an earlier run answered.

    @contextmanager
    def writing(self, added: list[str], before_rows: Callable[[], None]) -> Iterator[Write]:
        """`added` are the answers' columns. `before_rows` is called once the file is locked and cut to size."""
        path, start = self._path, self._encoding.start(added, is_continued=self.num_done > 0)
        with reporting(path), open(path, "ab") if path else nullcontext(sys.stdout.buffer) as file:
            if path and path.is_file():
                _lock(file, path)
            if path and size_of(path) != self._found_bytes and not self._overwrite:
                raise changed_meanwhile(path)
            if path and size_of(path) > self._end.num_bytes:
                file.truncate(self._end.num_bytes)
            before_rows()
            file.write(start)

            def write(fields: dict[str, Any]) -> None:
                file.write(self._encoding.encode(fields))
                file.flush()

            yield write

    def finish(self) -> None:
        """For a job that has no row left to answer."""


def check_writable(path: Path, may_exist: bool) -> None:
    if path.is_dir():
        raise JobError(f"--output {path} is a folder; name a file")
    if not path.parent.is_dir():
        raise JobError(f"cannot write {path}: there is no folder {path.parent}; create it first")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise JobError(f"cannot write {path}: permission denied; choose another --output")
    if size_of(path) and not may_exist:
        raise JobError(f"{path} exists; pass --resume to finish it or --overwrite to replace it")


def changed_meanwhile(path: Path) -> JobError:
    return JobError(f"{path} changed while the model was loading; is another job writing to it?")


def size_of(path: Path) -> int:
    """A pipe or a device counts as empty, since writing to it destroys nothing."""
    return path.stat().st_size if path.is_file() else 0


@contextmanager
def reporting(path: Path | None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise JobError(f"cannot write {path or 'standard output'}: {error.strerror or error}") from error


def _lock(file: IO[bytes], path: Path) -> None:
    with suppress(OSError):  # Some network file systems have no locks.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another job is writing to {path}; wait for it, or choose another --output") from None
