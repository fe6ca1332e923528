"""Choosing the form of the output by its name."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hf_paged.rows.reading.source import Source
from hf_paged.rows.task import Task
from hf_paged.rows.writing.answer_file import AnswerFile
from hf_paged.rows.writing.encodings import Delimited, Encoding, JsonLines

if TYPE_CHECKING:
    from hf_paged.rows.writing.parquet_file import ParquetFile

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def open_output(
    path: Path | None,
    source: Source,
    own: list[str],
    overwrite: bool,
    resume: bool,
    tasks: Callable[[], Iterator[Task]],
) -> "AnswerFile | ParquetFile":
    """`own` are the columns that the answers take over from the input. Nothing is written yet."""
    suffix = path.suffix.lower() if path and not (resume and _holds_json_lines(path)) else ""
    if path and suffix == ".parquet":
        from hf_paged.rows.writing.parquet_file import ParquetFile

        return ParquetFile(path, own, source.schema, overwrite, resume, tasks)
    encoding: Encoding = JsonLines()
    if suffix in _DELIMITERS:
        encoding = Delimited(_DELIMITERS[suffix], own, has_mark=not source.is_plain_utf8)
    return AnswerFile(path, encoding, overwrite, tasks() if resume else None)


def _holds_json_lines(path: Path) -> bool:
    """Version 0.1.0 wrote them under any name. A CSV cell that started like this would be in quotes."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(2) in (b"{", b'{"')
    return False
