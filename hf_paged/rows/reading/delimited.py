"""CSV and TSV, as spreadsheets save them. Every cell stays the text that was typed.

The parser is Python's, in its strict mode. pyarrow's takes all rows after an unclosed quote for one cell, in silence.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from hf_paged.rows.reading.text import TextFile
from hf_paged.rows.row import JobError, Row, as_json, listed
from hf_paged.rows.template import Template, unknown_column

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # A delimiter that no text holds. A lone column's commas are often saved without quotes.
_SAMPLE_ROWS = 20
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?')
_QUOTING = 'put such a cell in quotes, and write each quote inside it twice, as in "He said ""no"", twice"'


class _Line(NamedTuple):
    delimiter: str
    number: int  # Of the record's last line in the file.
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def has_spaces(self) -> bool:
        return any(cell.startswith(" ") for cell in self.cells[1:])


class DelimitedTable:
    """Finds the header, which is the first row that has the columns which the prompt is made of."""

    def __init__(self, file: TextFile, template: Template | None, is_named_as_table: bool) -> None:
        csv.field_size_limit(2**31 - 1)
        self._file = file
        stated = _SEPARATOR_LINE.fullmatch(file.head()[0].strip())
        samples = [self._first_lines(each)[bool(stated) :] for each in (stated[1] if stated else _DELIMITERS)]
        headers = [
            line
            for sample in samples
            for line in sample
            if _has_prompt(line.names, template) and not _is_data(line, sample)
        ]
        if not headers:
            advice = (
                "" if is_named_as_table else ". If this is no CSV or TSV table but a prompt a line, pass --plain-text"
            )
            raise JobError(f"{file.name}: {_lack(_likeliest_header(samples), template)}{advice}")
        # A title may be the very name of a column. A lone column's "Hello, review" is a cell, and no header.
        if any(len(line.names) > 1 and not line.has_spaces for line in headers):
            headers = [line for line in headers if len(line.names) > 1]
        header = min(headers, key=lambda line: (line.number, -len(line.cells)))
        if repeated := [name for name, times in Counter(header.names).items() if times > 1]:
            raise JobError(
                f"{file.name}, line {header.number}: two columns are named {as_json(repeated[0])}; rename one"
            )
        self._header = header if len(header.cells) > 1 else header._replace(delimiter=_ONE_COLUMN)
        # A program that writes "id, prompt" puts a space before every other cell too.
        self._is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
        self._has_quoting = self._header.delimiter != "\t" or not self._are_quotes_text()
        above = [line for each in samples for line in each if line.delimiter == header.delimiter and line < header]
        self.notes = [f"{file.name}: the header is on line {header.number}; all above it is left out"] if above else []

    def rows(self) -> Iterator[Row]:
        names = [cell.strip() for cell in self._header.cells]
        if self._is_spaced:
            names = [name.strip('"') for name in names]
        for number, cells in self._records(self._has_quoting):
            place = f"{self._file.name}, line {number}"
            # Files that were joined repeat the header.
            if not "".join(cells).strip() or (len(names) > 1 and cells == names):
                continue
            if "".join(cells[len(names) :]).strip():
                raise JobError(
                    f"{place}: this row has {len(cells)} cells and the header has {len(names)}. "
                    f"If a cell holds {as_json(self._header.delimiter)}, {_QUOTING}"
                )
            pairs = zip(names, cells + [""] * len(names), strict=False)
            # Spreadsheets pad rows with empty columns, which have no name.
            fields = {name or f"column {at}": cell for at, (name, cell) in enumerate(pairs, start=1) if name or cell}
            yield Row(place, fields, is_from_table=True)

    def _are_quotes_text(self) -> bool:
        """Many programs write TSV with no quoting. Such a file breaks the rules of quoting, and has a row a line."""
        with suppress(JobError):
            deque(self._records(has_quoting=True), maxlen=0)
            return False
        width = len(self._header.cells)
        return all(len(cells) in (0, width) for _, cells in self._records(has_quoting=False))

    def _records(self, has_quoting: bool) -> Iterator[tuple[int, list[str]]]:
        """Those below the header, each with the line on which it starts."""
        header = self._header
        lines = islice(self._file.lines(), header.number, None)
        reader = csv.reader(
            lines,
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self._is_spaced,
            strict=True,
        )
        number = header.number + 1
        try:
            for cells in reader:
                yield number, cells
                number = header.number + reader.line_num + 1
        except csv.Error:
            raise JobError(
                f"{self._file.name}, line {number}: a cell opens with a quote and does not end with one; {_QUOTING}"
            ) from None

    def _first_lines(self, delimiter: str) -> list[_Line]:
        reader = csv.reader(islice(self._file.lines(), 50 * _SAMPLE_ROWS), delimiter=delimiter)
        lines = (_Line(delimiter, reader.line_num, cells) for cells in reader if "".join(cells).strip())
        with suppress(csv.Error):
            return list(islice(lines, _SAMPLE_ROWS))
        return []


def _has_prompt(names: list[str], template: Template | None) -> bool:
    names = [name.strip('"') for name in names] + names
    if template:
        return set(template.columns) <= set(names)
    return "messages" in names or "prompt" in map(str.lower, names)


def _is_data(line: _Line, sample: list[_Line]) -> bool:
    """Below rows that are as full as itself, a row only happens to hold a column's name. One pair may be a title."""
    above = sample[: sample.index(line)]
    are_full = all(len(each.names) >= len(line.names) > 1 and not each.has_spaces for each in above)
    return are_full and len(above) >= (1 if len(line.names) > 2 else 2)


def _likeliest_header(samples: list[list[_Line]]) -> list[str]:
    """The first full row, by the delimiter that gives the most rows the same number of columns."""

    def evenness(sample: list[_Line]) -> tuple[int, int]:
        widths = Counter(len(line.cells) for line in sample if len(line.cells) > 1)
        return max(((times, width) for width, times in widths.items() if 2 * times >= len(sample)), default=(0, 1))

    sample = max(samples, key=evenness)
    _, width = evenness(sample)
    return next((line.names for line in sample if len(line.cells) >= width and 2 * len(line.names) > width), [])


def _lack(names: list[str], template: Template | None) -> str:
    if template:
        return unknown_column(min(template.columns, key=names.__contains__), names)
    return (
        f'there is no column "prompt" or "messages"; the columns are {listed(names)}. '
        'Make the prompt from them, as in --template "Summarize: {column}"'
    )
