"""Rows in JSON: an object a line, or one array."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from hf_paged.rows.reading.text import TextFile
from hf_paged.rows.row import JobError, Row

_ROW_FORM = 'write one object a line, such as {"prompt": "Hello"}'
_ARRAY_FORM = "write one JSON array of objects or strings, or pass --plain-text if each line is a prompt"
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
_READ_SIZE = 1 << 16
_LONGEST_WORD = 16  # An error this near the end of the text read so far may be a word or an escape that is cut off.


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f'"{name}" occurs twice; keep one')
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def rows_of_json_lines(file: TextFile) -> Iterator[Row]:
    for place, line in file.filled_lines():
        try:
            fields = _DECODER.decode(line.strip())
        except json.JSONDecodeError as error:
            raise JobError(f"{place}: not valid JSON ({error.msg}: column {error.colno}); {_ROW_FORM}") from None
        except (ValueError, RecursionError) as error:
            raise JobError(f"{place}: {error}") from None
        if not isinstance(fields, dict):
            fault = "this is a JSON array" if isinstance(fields, list) else "not a JSON object"
            raise JobError(f"{place}: {fault}; {_ROW_FORM}")
        yield Row(place, fields)


def rows_of_json_array(file: TextFile) -> Iterator[Row]:
    text = _Window(file.pieces(_READ_SIZE))
    if not text.take("["):
        raise JobError(f"{file.name}: there is text before the JSON array; {_ARRAY_FORM}")
    for number in count(1):
        if text.take("]"):
            break
        place = f"{file.name}, item {number}"
        if number > 1 and not text.take(","):
            fault = "a comma is missing before it" if text.peek() else "the file ends before the JSON array does"
            raise JobError(f"{place}: {fault}; {_ARRAY_FORM}")
        try:
            item = text.value()
        except JobError:
            raise
        except (ValueError, RecursionError) as error:
            raise JobError(f"{place}: not valid JSON ({getattr(error, 'msg', error)}); {_ARRAY_FORM}") from None
        if not isinstance(item, dict | str):
            raise JobError(f"{place}: neither an object nor a string; {_ARRAY_FORM}")
        yield Row(place, item if isinstance(item, dict) else {"prompt": item})
    if text.peek():
        raise JobError(f"{file.name}: there is text after the JSON array; {_ARRAY_FORM}")


class _Window:
    """Holds only the part of a text that is being parsed."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text, self._at = "", 0

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._extend():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if not (may_be_cut and self._extend()):
                    raise

    def _extend(self) -> bool:
        """Doubles what is held at least, so that a huge item is not parsed over and over."""
        parts = [self._text[self._at :]]
        wanted = max(_READ_SIZE, len(parts[0]))
        while wanted > 0 and (piece := next(self._pieces, "")):
            parts.append(piece)
            wanted -= len(piece)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
