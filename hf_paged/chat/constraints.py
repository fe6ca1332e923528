"""`response_format` and tool calls as grammars, in llguidance's Lark notation."""

import json
from collections.abc import Mapping
from typing import Any

from hf_paged.chat.call_format import ARGUMENTS_MARKER, CallFormat
from hf_paged.chat.errors import ChatError
from hf_paged.chat.fields import checked
from hf_paged.chat.toolbox import Toolbox, arguments_schema
from hf_paged.decoding.grammar import notation
from hf_paged.decoding.grammar.errors import GrammarError

_NO_TOOL_PARTS = ["{", '"name"', ": ", '"no_tool"', "}"]
NO_TOOL = "".join(_NO_TOOL_PARTS)
_FORMAT_TYPES = ("text", "json_object", "json_schema", "json", "regex")


def format_constraint(response_format: Any) -> dict[str, str]:
    """The keyword arguments that make a `Request` answer in that format."""
    return as_arguments(format_grammar(response_format))


def as_arguments(grammar: str | None) -> dict[str, str]:
    return {"grammar": grammar} if grammar else {}


def format_grammar(response_format: Any, name: str = "response_format") -> str | None:
    """Takes OpenAI's forms, TGI's, which have the schema or the pattern under `value`, and llama.cpp's `schema`."""
    if response_format is None or (kind := checked(response_format, name, dict).get("type")) == "text":
        return None
    if kind not in _FORMAT_TYPES:
        raise ChatError(f"`{name}.type` must be one of {', '.join(_FORMAT_TYPES)}")
    value = response_format.get("value")
    if value is None:
        value = response_format.get("json_schema")
    if value is None and response_format.get("schema") is not None:
        value = response_format["schema"]
    elif kind == "json_schema":
        if not isinstance(value, dict) or (value := value.get("schema")) is None:
            raise ChatError(f'`{name}` is not a JSON schema: its type wants one wrapped, as in {{"schema": {{...}}}}')
    elif kind == "json_object" and value is None:
        value = {"type": "object"}
    try:
        return notation.from_regex(value, name) if kind == "regex" else notation.from_schema(value, name)
    except GrammarError as error:
        raise ChatError(str(error)) from None


class CallGrammar:
    """The grammars in which a model can write calls only to the toolbox's functions, with arguments that fit."""

    def __init__(self, toolbox: Toolbox, form: CallFormat, allows_several: bool, added_tokens: Mapping[int, Any]):
        self._form = form
        # llguidance does not let text match the tokens that it takes for markup. A grammar must give their ids.
        self._markup = {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        markers = form.opening, form.closing
        self._asides = [
            token_id
            for text, token_id in self._markup.items()
            if not added_tokens[token_id].special and text not in markers
        ]
        self._rules = [*self._call_rules(toolbox), f"body: {self._body(allows_several)}"]
        self._rules.append(f"calls: {self._marker(form.opening)} body")

    def required(self) -> str:
        return self._grammar("calls")

    def or_decline(self) -> str:
        return self._grammar(f"calls | {_lexemes(_NO_TOOL_PARTS)}")

    def or_answer(self, answer: str) -> str:
        """`answer` is a grammar of its own, whose first rule is `start`."""
        if answer.startswith("{"):  # llguidance wraps a regular expression's grammar in JSON.
            answer = json.loads(answer)["grammars"][0]["lark_grammar"]
        return self._grammar("calls | answer", f"answer:{answer.partition('start:')[2]}")

    def or_text(self) -> str:
        """Any text, which calls may follow if they have an opening."""
        opening = self._form.opening
        aside = f"<[{','.join(map(str, self._asides))}]>" if self._asides else ""  # Such as `<think>`.
        text = "TEXT: /(?s:.+)/"
        if not opening:
            prose = r"PROSE: /\s*[^{\s](?s:.*)/"
            return self._grammar(f"calls | PROSE? {aside and f'({aside} TEXT?)*'}", text, prose)
        token = f" | TEXT? <[{self._markup[opening]}]> body" if opening in self._markup else ""
        spelled = f"spelled[lazy]: /(?s:.*)/ {_literal(opening)}"
        return self._grammar(f"{aside and f'(TEXT? {aside})*'} (TEXT? | spelled body{token})", text, spelled)

    def _grammar(self, start: str, *rules: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, *rules])

    def _call_rules(self, toolbox: Toolbox) -> list[str]:
        branches, rules = [], []
        for number, function in enumerate(toolbox.functions):
            if self._form.key is None:
                branches.append(f"{_literal(function['name'])} {self._marker(ARGUMENTS_MARKER)} arguments_{number}")
            else:
                branches.append(f'{_lexemes(self._form.head(function["name"]))} arguments_{number} "}}"')
            try:
                rules.append(f"arguments_{number}: {notation.schema_rule(arguments_schema(function), 'tools')}")
            except GrammarError as error:
                raise ChatError(str(error)) from None
        return [f"call: {' | '.join(branches)}", *rules]

    def _body(self, allows_several: bool) -> str:
        """All that follows the first opening. Whitespace is scarce, or a model could write it without end."""
        form = self._form
        space = r"/[ \n]/?" if form.opening and form.key else ""
        closing = f"{space} {self._marker(form.closing)}" if form.closing else ""
        if form.is_list:
            return f'{space} "[" call {"(/, ?/ call)*" if allows_several else ""} "]" {closing}'
        between = f"{space} {self._marker(form.opening)}" if form.opening else r"/\n|; ?/"
        one = f"{space} call {closing}"
        return f"{one} ({between} {one})*" if allows_several else one

    def _marker(self, text: str) -> str:
        if text in self._markup:
            return f"(<[{self._markup[text]}]> | {_literal(text)})"
        return _literal(text) if text else ""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _lexemes(parts: list[str]) -> str:
    """JSON is cut into its own lexemes, since the lexer cannot go back from a longer one to another branch."""
    return " ".join(map(_literal, parts))
