"""Recognizing JSON or a table by its first lines, since standard input has no file name to tell by.

Answering the lines of either as if they were prompts would look like success.
"""

import ast
import csv
import json
import re
import warnings
from itertools import islice, pairwise

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 20
_TITLE_ROWS = 4  # A spreadsheet's export may have this many rows above its header.
_PROMPT_COLUMNS = {"prompt", "prompts", "messages", "question", "instruction", "input", "query", "text"}
_LABEL = re.compile(r"([^\W\d][\w.#()-]*( [\w.#()-]+){0,2})?", re.ASCII)  # pandas leaves the first one empty.
_OPENS_OBJECT = re.compile(r"""\s*\{\s*(["']|$)""")
_OPENS_ARRAY = re.compile(r'\s*\[\s*(\{|$|"(\\.|[^"\\])*"\s*,\s*$)')
_OPENS_STRINGS = re.compile(r'\s*\[\s*"')
_ROW = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
_LONG_LINE = 1 << 15


def is_json_lines(lines: list[str]) -> bool:
    # One line that looks like a row is enough, so that broken JSON gives an error and is not answered as a prompt.
    return bool(_OPENS_OBJECT.match(lines[0])) or any(map(is_json_row, lines))


def is_json_row(line: str) -> bool:
    return bool(_ROW.match(line))


def is_array(lines: list[str]) -> bool:
    """Whether the whole text is one list, in JSON or as Python prints it, or each line is."""
    lines = [line for line in lines if not line.startswith(("```", "//"))]  # A Markdown fence, or a comment.
    if not lines or not lines[0].lstrip().startswith("["):
        return False
    if len(lines[0]) > _LONG_LINE and _OPENS_STRINGS.match(lines[0]):  # Its end may not be among these lines.
        return True
    return bool(_OPENS_ARRAY.match(lines[0])) or _is_list("\n".join(lines)) or all(map(_is_list, lines))


def has_table_header(lines: list[str]) -> bool:
    """Whether a header names a column of prompts, which leaves little doubt."""
    if len(lines) > 1 and (lines[0].strip('" ').lower() in _PROMPT_COLUMNS or re.fullmatch("sep=.", lines[0])):
        return True
    for delimiter in _DELIMITERS:
        first, *below = _records(lines, delimiter)[: _TITLE_ROWS + 2] or [[]]
        if len(first) > 1 and not _is_spaced(first) and _names(first) & _PROMPT_COLUMNS:
            return True
        # Below a title, or with spaces as in the sentence "Question, please", a header must be more obvious.
        for cells, following in pairwise([first, *below]):
            names = _names(cells)
            is_obvious = "prompt" in names or ("id" in names and names & _PROMPT_COLUMNS)
            if 1 < len(cells) <= len(following) and is_obvious and all(map(_LABEL.fullmatch, names)):
                return True
    return False


def has_table_shape(lines: list[str]) -> bool:
    """Whether all rows have the same columns, and either a header, a column of row numbers or quoted cells."""
    for delimiter in _DELIMITERS.replace("|", ""):  # Shell commands have that one.
        rows = _records(lines, delimiter)
        if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) or _is_spaced(row) for row in rows):
            continue
        has_header = all(map(_LABEL.fullmatch, rows[0]))
        # "1,000 people" starts with a number and a comma too.
        is_numbered = all(row[0].isdecimal() and not re.match(r"\d", row[1]) for row in rows)
        is_quoted = any(f'"{delimiter}"' in line and line.startswith('"') for line in lines[:_SAMPLE_ROWS])
        if has_header or is_numbered or is_quoted:
            return True
    return False


def _is_list(text: str) -> bool:
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python warns of odd escapes in what it parses.
                return isinstance(parse(text.strip()), list)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return False


def _records(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return list(islice(csv.reader(lines, delimiter=delimiter), _SAMPLE_ROWS))
    except csv.Error:
        return []


def _is_spaced(cells: list[str]) -> bool:
    return any(cell.startswith(" ") for cell in cells[1:])


def _names(cells: list[str]) -> set[str]:
    return {cell.strip().lower() for cell in cells}
