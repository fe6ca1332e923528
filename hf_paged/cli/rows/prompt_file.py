"""Reading prompts: JSON Lines or plain text, as editors and shells save them."""

import json
import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from hf_paged.cli.parsing import UserError
from hf_paged.cli.rows.other_formats import has_table_header, has_table_shape, is_array
from hf_paged.text_files import decode_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".zip")
# Not `splitlines`, which also breaks at characters that a JSON string may hold.
_LINE_END = re.compile(r"\r*\n|\r")
_OPENS_JSON = re.compile(r"""\s*(\{\s*(["']|$)|\[\s*(\{|$))""")
_IS_A_ROW = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
_ROW_FORM = 'write one object a line, such as {"prompt": "Hello"}'


@dataclass(frozen=True)
class Row:
    place: str  # For messages: "prompts.jsonl, line 3".
    fields: dict[str, Any]

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The functions to show the model. A "tools" field of another form is the user's own, and is only copied."""
        tools = self.fields.get("tools")
        return tools if isinstance(tools, list) and tools and all(isinstance(each, dict) for each in tools) else None

    def error(self, reason: object) -> UserError:
        return UserError(f"{self.place}: {reason}")


def rows_of_arguments(prompts: list[str]) -> list[Row]:
    return [_checked(Row(f"prompt {number}", {"prompt": prompt})) for number, prompt in enumerate(prompts, start=1)]


def rows_of_file(data: bytes, name: str, is_plain_text: bool = False) -> list[Row]:
    """`is_plain_text` is the user's word that every line is a prompt, whatever it looks like."""
    suffix = PurePath(name).suffix.lower()
    if suffix in _OTHER_SUFFIXES and not is_plain_text:
        raise UserError(f"{name}: {suffix} files are not read; convert it to JSON Lines or to a prompt a line")
    # Files that were joined with `cat` have a byte order mark wherever one began.
    stripped = (line.lstrip("\ufeff") for line in _LINE_END.split(_decode(data, name).removesuffix("\x1a")))
    lines = {f"{name}, line {number}": line for number, line in enumerate(stripped, start=1) if line.strip()}
    if not lines:
        raise UserError(f"{name} holds no prompts")
    if not is_plain_text:
        if _is_json_lines(list(lines.values()), suffix):
            return [_checked(Row(place, _parse(line, place))) for place, line in lines.items()]
        _refuse_other_formats(list(lines.values()), name, suffix)
    return [Row(place, {"prompt": line}) for place, line in lines.items()]


def _is_json_lines(lines: list[str], suffix: str) -> bool:
    # One line that looks like a row is enough, so that broken JSON gives an error and is not answered as a prompt.
    return suffix in _JSON_SUFFIXES or bool(_OPENS_JSON.match(lines[0])) or any(map(_IS_A_ROW.match, lines))


def _refuse_other_formats(lines: list[str], name: str, suffix: str) -> None:
    otherwise = "If each line really is a prompt, pass --plain-text"
    if is_array(lines):
        raise UserError(f"{name} holds a JSON array; {_ROW_FORM}, as `jq -c '{{prompt: .[]}}'` does. {otherwise}")
    # The shape alone is weaker evidence than a name that says the file is text.
    if has_table_header(lines) or (suffix != ".txt" and has_table_shape(lines)):
        raise UserError(
            f"{name} looks like a CSV or TSV table, and those are not read; "
            f"convert it to JSON Lines or to a prompt a line. {otherwise}"
        )


def _decode(data: bytes, name: str) -> str:
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        fault = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}"
    else:
        if "\0" not in text:
            return text
        before, fault = text.partition("\0")[0], "text cannot hold a NUL character"
    raise UserError(f"{name}, line {len(_LINE_END.split(before))}: {fault}; save the file as UTF-8 text")


def _parse(line: str, place: str) -> dict[str, Any]:
    if line.lstrip().startswith("["):
        raise UserError(f"{place}: this is a JSON array; {_ROW_FORM}, as `jq -c '.[]'` does")
    try:
        fields = json.loads(line.strip(), object_pairs_hook=_without_repeats, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not valid JSON ({error.msg}: column {error.colno}); {_ROW_FORM}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: {error}") from None
    if not isinstance(fields, dict):
        raise UserError(f"{place}: not a JSON object; {_ROW_FORM}")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f'"{name}" occurs twice; keep one')
        fields[name] = value
    return fields


def _checked(row: Row) -> Row:
    # A null counts as absent, as in a table that was exported with both columns.
    prompt, messages = row.fields.get("prompt"), row.fields.get("messages")
    if prompt is None and messages is None:
        filled = json.dumps([name for name, value in row.fields.items() if value is not None])
        raise row.error(f'a row needs a "prompt" or "messages" that is not null; this one has values for {filled}')
    if prompt is not None and messages is not None:
        raise row.error('a row has "prompt" or "messages", not both; remove or rename one')
    if messages is not None:
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise row.error('"messages" must be a list such as [{"role": "user", "content": "Hello"}]')
    elif not isinstance(prompt, str):
        raise row.error(f'"prompt" must be a string, not {json.dumps(prompt)[:40]}; a chat goes in "messages"')
    elif not prompt.strip():
        raise row.error("the prompt is empty; fill it in or remove it")
    try:
        json.dumps([prompt or messages, row.tools], ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise row.error(f"{error.object[error.start]!a} is only half a character; repair or remove it") from None
    return row


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
