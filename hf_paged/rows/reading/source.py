"""Where the rows come from: the command line, a file or standard input."""

import codecs
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from tempfile import TemporaryFile
from typing import IO, Any

from hf_paged.rows.reading import formats
from hf_paged.rows.reading.delimited import DelimitedTable
from hf_paged.rows.reading.json_rows import rows_of_json_array, rows_of_json_lines
from hf_paged.rows.reading.text import TextFile
from hf_paged.rows.row import JobError, Row
from hf_paged.rows.template import Template

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_READ_SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".txt")
_PARQUET_MARK = b"PAR1"
# By how they start: ZIP, which is also .xlsx and .ods; the older .xls; gzip.
_NOT_READ = {
    b"PK\x03\x04": "a workbook or a ZIP archive; save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed; unpack it, or pipe it in with `gzip -dc`",
}
_START_BYTES = 1 << 16


@dataclass(frozen=True)
class Source:
    name: str
    rows: Callable[[], Iterator[Row]]  # Each call reads from the start, and spoils the reading before it.
    notes: list[str] = field(default_factory=list)
    schema: Any = None  # Of a Parquet file.
    is_plain_utf8: bool = True  # False for a table whose encoding suggests that Excel saved it.


def source_of_arguments(prompts: list[str]) -> Source:
    if len(prompts) == 1 and os.path.splitext(prompts[0])[1] in _READ_SUFFIXES and os.path.isfile(prompts[0]):
        raise JobError(f"{prompts[0]} is a file; to read prompts from it, write --prompts {prompts[0]}")
    rows = [Row(f"prompt {number}", {"prompt": prompt}) for number, prompt in enumerate(prompts, start=1)]
    return Source("the arguments", partial(iter, rows))


@contextmanager
def open_source(
    path: str | None,
    output: Path | None = None,
    template: Template | None = None,
    is_plain_text: bool = False,
    encoding: str | None = None,
) -> Iterator[Source]:
    """With no path it reads standard input. `is_plain_text` is the user's word that every line is a prompt.

    Refuses a file that is also the output, under whatever name or redirection.
    """
    name = "standard input" if path is None else path
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if path is None else stack.enter_context(open(path, "rb"))
            if _is_output(file, output):
                raise JobError(f"the output is the same file as the prompts ({name}); choose another --output")
            if path is None or not file.seekable():  # A copy on disk can be checked before it is answered.
                stream, file = file, stack.enter_context(TemporaryFile())
                shutil.copyfileobj(stream, file)
                file.flush()
            source = _recognized(file.fileno(), name, template, is_plain_text, encoding)
        except OSError as error:
            raise JobError(f"cannot read {name}: {error.strerror}") from error
        yield source


def _recognized(
    descriptor: int, name: str, template: Template | None, is_plain_text: bool, encoding: str | None
) -> Source:
    start, suffix = os.pread(descriptor, _START_BYTES, 0), PurePath(name).suffix.lower()
    if not is_plain_text and (suffix == ".parquet" or (start.startswith(_PARQUET_MARK) and b"\0" in start)):
        from hf_paged.rows.reading.parquet import ParquetTable

        columns = ParquetTable(descriptor, name)
        return Source(name, columns.rows, schema=columns.schema)
    for mark, what in _NOT_READ.items():
        if start.startswith(mark):
            raise JobError(f"{name} is {what}")
    file = TextFile(descriptor, name, start, encoding and _codec(encoding))
    if not (head := file.head()):
        raise JobError(f"{name} holds no prompts")
    if is_plain_text:
        return Source(name, lambda: (Row(place, {"prompt": line}) for place, line in file.filled_lines()))
    if suffix not in _TABLE_SUFFIXES:
        if formats.is_array(head) or (suffix in _JSON_SUFFIXES and head[0].lstrip().startswith("[")):
            return Source(name, partial(rows_of_json_array, file))
        if suffix in _JSON_SUFFIXES or formats.is_json_lines(head):
            return Source(name, partial(rows_of_json_lines, file))
        wants_columns = template is not None and template.columns != ["prompt"]
        # The shape alone is weaker evidence than a name that says the file is text.
        if not (
            wants_columns or formats.has_table_header(head) or (suffix != ".txt" and formats.has_table_shape(head))
        ):
            return Source(name, partial(_rows_of_lines, file))
    table = DelimitedTable(file, template, is_named_as_table=suffix in _TABLE_SUFFIXES)
    return Source(name, table.rows, table.notes, is_plain_utf8=file.encoding == "utf-8")


def _rows_of_lines(file: TextFile) -> Iterator[Row]:
    for place, line in file.filled_lines():
        if formats.is_json_row(line):
            raise JobError(
                f"{place}: this is JSON, and the lines before it are not; remove those, or pass --plain-text"
            )
        yield Row(place, {"prompt": line})


def _codec(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise JobError(f"--encoding {encoding} is not known; give a name such as utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(encoding).name


def _is_output(file: IO[bytes], output: Path | None) -> bool:
    try:
        source, target = os.fstat(file.fileno()), os.stat(output or sys.stdout.fileno())
    except OSError:  # The output is not there yet, or a stream has no file behind it.
        return False
    return stat.S_ISREG(source.st_mode) and os.path.samestat(source, target)
