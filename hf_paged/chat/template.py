"""A tokenizer's chat template, and what it can do with tools."""

import inspect
import re
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any

from hf_paged.chat.call_format import HERMES, CallFormat, format_asked_for, format_of
from hf_paged.chat.errors import ChatError, TemplateError
from hf_paged.chat.toolbox import Toolbox
from hf_paged.chat.turns import Turn, with_calls_as_text, with_one_call_each, with_results_as_text, with_short_ids
from hf_paged.lazy import lazy_property

_NAME, _CALLED, _ANSWER = "probe_offered", "probe_called", "Zprobe answerZ"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "x", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "x"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _CALLED, "arguments": {"x": "x"}}}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.added_tokens: dict[int, Any] = tokenizer.added_tokens_decoder
        self.special_texts = {number: token.content for number, token in self.added_tokens.items() if token.special}
        self.has_parser = "tool_calls" in (getattr(tokenizer, "response_template", None) or {}).get("fields", ())
        # These would reach transformers and not the template. One of them replaces the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}

    @lazy_property
    def shows_tools(self) -> bool:
        return self.mentions("tools") if self._question is None else _NAME in self._question

    @lazy_property
    def writes_calls(self) -> bool:
        return self.mentions("tool_calls") if self._call is None else _CALLED in self._call

    @lazy_property
    def shows_results(self) -> bool:
        """Gemma's templates refuse the role `tool`, and Phi-3's skip it."""
        if self._question is None or self.writes_calls:
            return True
        result = {"role": "tool", "tool_call_id": _CALL["id"], "name": _CALLED, "content": _ANSWER}
        return _ANSWER in (self._probe({"role": "assistant", "content": "x"}, result) or "")

    @lazy_property
    def call_format(self) -> CallFormat | None:
        """None if the template does not say, or if its calls are not JSON."""
        if not self.writes_calls:
            return format_asked_for(self._question or "")
        plain = self._probe({"role": "assistant", "content": _ANSWER})
        if self._call is None or plain is None or _ANSWER not in plain:
            return None
        # The call is what the template writes in the place of an answer.
        before, _, after = plain.partition(_ANSWER)
        start = len(commonprefix([before, self._call]))  # noqa: RUF071 (these are texts, not paths)
        return format_of(self._call[start:].removesuffix(after), _CALLED)

    @lazy_property
    def has_foreign_calls(self) -> bool:
        """Whether there are signs of a way to write calls that `call_format` does not describe."""
        tokens = [token.content for token in self.added_tokens.values()]
        has_markers = any("tool_call" in token for token in tokens) and HERMES.opening not in tokens
        return self.call_format is None and (self.writes_calls or has_markers)

    def mentions(self, variable: str) -> bool:
        return bool(re.search(rf"\{{[{{%][^}}]*\b{variable}\b", self._source()))

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if reserved := sorted(self._reserved.intersection(variables)):
            raise ChatError(f"`chat_template_kwargs` cannot set {reserved[0]}")

    def render(self, turns: list[Turn], toolbox: Toolbox | None, **arguments: Any) -> str:
        self._source()
        if any("tool_calls" in turn for turn in turns) and not self.writes_calls:
            turns = list(map(with_calls_as_text, turns))
        if any(turn["role"] == "tool" for turn in turns) and not self.shows_results:
            turns = with_results_as_text(turns)
        errors = []
        for spelled_turns, tools in _spellings(turns, toolbox):
            try:
                return str(self.tokenizer.apply_chat_template(spelled_turns, tools=tools, tokenize=False, **arguments))
            except Exception as error:  # A template can raise whatever it likes.
                errors.append(str(error))
        raise TemplateError(errors[-1])

    def _source(self) -> str:
        if not self.tokenizer.chat_template:
            raise TemplateError(
                "the model has no chat template; use a plain prompt, as on /generate or /v1/completions"
            )
        try:
            return str(self.tokenizer.get_chat_template(tools=_TOOLS))
        except ValueError as error:
            raise TemplateError(str(error)) from None

    @lazy_property
    def _question(self) -> str | None:
        return self._probe()

    @lazy_property
    def _call(self) -> str | None:
        return self._probe({"role": "assistant", "content": "", "tool_calls": [_CALL]})

    def _probe(self, *answer: Turn) -> str | None:
        try:
            return str(self.tokenizer.apply_chat_template([_QUESTION, *answer], tools=_TOOLS, tokenize=False))
        except Exception:
            return None


def _spellings(turns: list[Turn], toolbox: Toolbox | None) -> Iterator[tuple[list[Turn], Any]]:
    """The conversation as it was given, and then ever more as the strictest templates want it."""
    tools = toolbox and toolbox.as_given()
    yield turns, tools
    if toolbox and any(not {"description", "parameters"} <= function.keys() for function in toolbox.functions):
        yield turns, (tools := toolbox.in_full())
    for respell in (with_short_ids, with_one_call_each):
        if (respelled := respell(turns)) != turns:
            yield (turns := respelled), tools
