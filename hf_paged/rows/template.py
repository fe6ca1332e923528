"""Making a prompt from a row's columns."""

import re

from hf_paged.rows.row import JobError, Row, as_json, as_text, listed

# Not `str.format`, which gives a meaning to the dots, colons and brackets that a column's name may hold.
_PART = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_BRACES = "write {{ and }} for braces that are part of the text"


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self._parts: list[tuple[str, bool]] = []  # Each with whether it names a column.
        for number, part in enumerate(_PART.split(text)):
            if number % 2 == 0:
                self._parts.append((part, False))
            elif part in ("{{", "}}"):
                self._parts.append((part[0], False))
            elif len(part) == 1:
                raise JobError(f"the template has a single {part}; {_BRACES}")
            else:
                self._parts.append((part[1:-1].strip(), True))
        self.columns = list(dict.fromkeys(part for part, is_column in self._parts if is_column))
        if not self.columns:
            raise JobError("the template names no column, so all prompts would be the same; write one as {column}")

    def fill(self, row: Row) -> str:
        values = {name.strip(): value for name, value in row.fields.items()}
        if unknown := [name for name in self.columns if name not in values]:
            raise row.error(unknown_column(unknown[0], list(row.fields)))
        return "".join(as_text(values[part]) if is_column else part for part, is_column in self._parts)


def unknown_column(name: str, columns: list[str]) -> str:
    advice = f"; {_BRACES}" if '"' in name or not name else ""
    return f"the template names the column {as_json(name)}, but the columns are {listed(columns)}{advice}"
