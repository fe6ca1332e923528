"""The lines of a text file, as editors and shells save them."""

import re
from collections.abc import Iterator
from functools import partial

from hf_paged.rows.row import JobError
from hf_paged.text_files import encoding_of

_HEAD_SIZE = 1 << 16
_LINE_END = re.compile(r"\r*\n|\r")


class TextFile:
    def __init__(self, descriptor: int, name: str, start: bytes, encoding: str | None) -> None:
        self.name = name
        self._descriptor = descriptor
        self.encoding = encoding or encoding_of(start)

    def lines(self) -> Iterator[str]:
        """Each with its ending."""
        for line in self.pieces(-1):
            # Files that were joined with `cat` have a byte order mark wherever one began. DOS ends a file with Ctrl-Z.
            yield line.lstrip("\ufeff").removesuffix("\x1a")

    def filled_lines(self) -> Iterator[tuple[str, str]]:
        """The place and the text of each line that is not blank."""
        for number, line in enumerate(self.lines(), start=1):
            if line.strip():
                yield f"{self.name}, line {number}", line.rstrip("\r\n")

    def head(self) -> list[str]:
        """The first lines that are not blank. A very long one is cut."""
        lines, size = [], 0
        for piece in self.pieces(_HEAD_SIZE):
            if (line := piece.lstrip("\ufeff").removesuffix("\x1a")).strip():
                lines.append(line.rstrip("\r\n"))
                if (size := size + len(line)) >= _HEAD_SIZE:
                    break
        return lines

    def pieces(self, most_characters: int) -> Iterator[str]:
        """The text from its start, cut after each line and wherever a line is longer than that."""
        number = 1
        with open(self._descriptor, encoding=self.encoding, newline="", closefd=False) as file:
            file.seek(0)
            try:
                for piece in iter(partial(file.readline, most_characters), ""):
                    if "\0" in piece:
                        raise self._error(number, "text cannot hold a NUL character")
                    yield piece
                    number += piece.endswith(("\n", "\r"))
            except UnicodeDecodeError as error:
                number += len(_LINE_END.findall(error.object[: error.start].decode(error.encoding, "ignore")))
                fault = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}"
                raise self._error(number, fault) from None
            except UnicodeError as error:
                raise self._error(number, str(error)) from None

    def _error(self, number: int, fault: str) -> JobError:
        remedy = "save the file as UTF-8, or name its encoding, as in --encoding cp1252"
        return JobError(f"{self.name}, line {number}: {fault}; {remedy}")
