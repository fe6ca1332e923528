"""Writing a client's regular expression or JSON schema in llguidance's notation."""

from typing import Any

from llguidance import LLMatcher
from pydantic_core import from_json

from hf_paged.server.channel import to_json
from hf_paged.server.errors import invalid

# Whitespace is restricted, or a model could write it until it runs out of tokens.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def from_regex(pattern: Any, name: str) -> str:
    if not isinstance(pattern, str):
        raise invalid(f"`{name}` must be a string that holds a regular expression")
    return LLMatcher.grammar_from_regex(pattern)


def from_schema(schema: Any, name: str) -> str:
    return f"start: {schema_rule(schema, name)}"


def schema_rule(schema: Any, name: str) -> str:
    """The right side of a Lark rule for the JSON that fits `schema`, which is an object or the text of one."""
    try:
        parsed = from_json(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, dict):
            raise ValueError("it must be an object")
        return f"%json {to_json(parsed | {'x-guidance': _JSON_LAYOUT})}"
    except ValueError as error:
        raise invalid(f"`{name}` is not a JSON schema: {error}") from None
