"""Writing a JSON schema, a regular expression or a list of choices in llguidance's notation."""

import json
from functools import lru_cache
from typing import Any

from hf_paged.decoding.grammar.errors import GrammarError, not_valid
from hf_paged.decoding.grammar.schemas import enforceable, stray_key

CONSTRAINTS = ("json_schema", "regex", "choices")
# Whitespace is restricted, or a model could write it until it runs out of tokens.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def from_constraint(json_schema: Any = None, regex: Any = None, choices: Any = None) -> str | None:
    given = [name for name, value in zip(CONSTRAINTS, (json_schema, regex, choices), strict=True) if value is not None]
    if len(given) > 1:
        raise GrammarError(f"`{given[0]}` and `{given[1]}` cannot be combined; give a prompt one constraint")
    if json_schema is not None:
        return from_schema(json_schema)
    if regex is not None:
        return from_regex(regex)
    return None if choices is None else from_choices(choices)


def from_regex(pattern: Any, name: str = "regex") -> str:
    from llguidance import LLMatcher

    if not isinstance(pattern, str):
        raise GrammarError(f"`{name}` must be a string that holds a regular expression")
    try:
        return LLMatcher.grammar_from_regex(pattern)
    except UnicodeEncodeError as error:
        raise not_valid(name, str(error)) from None


def from_choices(choices: Any, name: str = "choices") -> str:
    if not (isinstance(choices, list | tuple) and choices and all(isinstance(choice, str) for choice in choices)):
        raise GrammarError(f"`{name}` must be a list of one or more strings")
    # As one terminal, thousands of choices cost the parser no more than two.
    return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"


def from_schema(schema: Any, name: str = "json_schema") -> str:
    rule = schema_rule(schema, name)
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    if isinstance(parsed, dict) and (stray := stray_key(parsed)):
        advice = "give what is under it" if stray == "schema" else 'list the fields under "properties"'
        raise GrammarError(f"`{name}` would allow any JSON, since {stray!r} sets no rule in JSON Schema; {advice}")
    return f"start: {rule}"


def schema_rule(schema: Any, name: str) -> str:
    """The right side of a Lark rule for the JSON that fits `schema`: a dict, the text of one, or a pydantic class."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        return _class_rule(schema, name)
    return _rule(schema, name, is_closed=False)


def without_forcing(grammar: str) -> str:
    """The same texts, but those that leave no choice may be cut into tokens in any way."""
    if grammar.startswith("{"):  # llguidance wraps a regular expression's grammar in JSON.
        grammar = json.loads(grammar)["grammars"][0]["lark_grammar"]
    return f'{grammar}\n%llguidance {{"no_forcing": true}}'


@lru_cache(256)
def validate(grammar: str, name: str = "grammar") -> None:
    """Finds the faults that do not depend on a tokenizer."""
    from llguidance import LLMatcher, LLParserLimits

    is_error, faults = LLMatcher.validate_grammar_with_warnings(grammar, limits=LLParserLimits(verbose_errors=False))
    if is_error:
        raise not_valid(name, faults[0])


@lru_cache(32)  # Pydantic takes milliseconds to write a schema, and every row of a job may name the same class.
def _class_rule(model: Any, name: str) -> str:
    return _rule(model.model_json_schema(), name, is_closed=True)


def _rule(schema: Any, name: str, is_closed: bool) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, dict):
            raise ValueError("it must be an object")
        return f"%json {json.dumps(enforceable(parsed, is_closed) | {'x-guidance': _JSON_LAYOUT}, allow_nan=False)}"
    except (ValueError, TypeError, RecursionError) as error:
        raise GrammarError(f"`{name}` is not a JSON schema: {error}") from None
