"""What a job asks of every row, and what one row asks of the model. Nothing here needs the model."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hf_paged.decoding.grammar import notation
from hf_paged.decoding.grammar.errors import GrammarError
from hf_paged.rows.row import JobError, Row
from hf_paged.rows.settings import job_settings
from hf_paged.rows.template import Template


@dataclass(frozen=True)
class Instructions:
    settings: dict[str, Any]
    template: Template | None
    system: str | None
    raw: bool
    grammar: str | None
    spell: Callable[[str], str]  # Gives the name by which the user knows a setting, such as "--top-p".

    @classmethod
    def of(cls, values: dict[str, Any], spell: Callable[[str], str]) -> "Instructions":
        template, system, raw = values.get("template"), values.get("system"), bool(values.get("raw"))
        for name, text in (("template", template), ("system", system)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise JobError(f"{spell(name)} must be text that is not empty")
        if system and raw:
            raise JobError(f"{spell('system')} needs the chat template, which {spell('raw')} turns off; leave one out")
        settings = job_settings(values, spell)
        return cls(settings, Template(template) if template else None, system, raw, _grammar(values, spell), spell)


@dataclass(frozen=True)
class Task:
    place: str
    kept: dict[str, Any]  # The fields that its answer starts with.
    prompt: str | list[int] | None
    messages: list[dict[str, Any]] | None
    settings: dict[str, Any]
    grammar: str | None
    own: dict[str, Any]  # The settings that the row itself gives.
    unread: list[str] = field(default_factory=list)  # Fields that have a value and no meaning.
    tools: list[dict[str, Any]] | None = None
    body: dict[str, Any] | None = None  # The request, for a row of one of OpenAI's batch files.

    def error(self, reason: object) -> JobError:
        return JobError(f"{self.place}: {reason}")


def with_system(messages: list[dict[str, Any]], system: str | None) -> list[dict[str, Any]]:
    """A chat's own system message overrides the job's, as a row's settings do."""
    if system is None or messages[0].get("role") in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def row_grammar(row: Row, response_format: Any) -> str | None:
    from hf_paged.chat.constraints import format_grammar

    try:
        if grammar := format_grammar(response_format):
            notation.validate(grammar, "response_format")
    except ValueError as error:
        raise row.error(error) from None
    return grammar


def structured(row: Row, name: str) -> Any:
    """A field that holds a list or an object. A table has it as the text of its JSON, or as Arrow's nested types."""
    value = row.fields.get(name)
    if isinstance(value, str):
        if value.lstrip().startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                return json.loads(value, strict=False)
        return value if value.strip() else None
    return _without_padding(value) if row.is_from_table else value


def refuse_half_characters(row: Row, *texts: Any) -> None:
    try:
        json.dumps(texts, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise row.error(f"{error.object[error.start]!a} is only half a character; repair or remove it") from None


def _without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: _without_padding(each) for key, each in value.items() if each is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value


def _grammar(values: dict[str, Any], spell: Callable[[str], str]) -> str | None:
    writers = {"json_schema": notation.from_schema, "regex": notation.from_regex, "choices": notation.from_choices}
    given = [name for name in writers if values.get(name) is not None]
    if len(given) > 1:
        raise JobError(f"{spell(given[0])} and {spell(given[1])} cannot be combined; give one")
    if not given:
        return None
    name = spell(given[0]).strip("`")  # The grammar's errors put their own around it.
    try:
        grammar = writers[given[0]](values[given[0]], name)
        notation.validate(grammar, name)
    except GrammarError as error:
        raise JobError(str(error)) from None
    return str(grammar)
