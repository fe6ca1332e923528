"""One chat request: its prompt, its constraint, and the reading of its answer."""

from collections.abc import Mapping, Sequence
from secrets import token_hex
from typing import Any, NamedTuple

from hf_paged.chat.call_format import CallFormat
from hf_paged.chat.constraints import NO_TOOL, CallGrammar, as_arguments, format_grammar
from hf_paged.chat.errors import ChatError
from hf_paged.chat.fields import as_text, optional
from hf_paged.chat.json_calls import EnforcedCalls, FreeCalls
from hf_paged.chat.message_reader import MessageReader
from hf_paged.chat.parsed_calls import ParsedCalls
from hf_paged.chat.template import ChatTemplate
from hf_paged.chat.toolbox import Toolbox
from hf_paged.chat.turns import Turn, read_turns
from hf_paged.decoding.detokenizer import Detokenizer
from hf_paged.decoding.stop_scanner import StopScanner

FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "functions",
    "function_call",
    "tool_prompt",
    "response_format",
    "chat_template_kwargs",
    "documents",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
_INSTRUCTION = 'Answer with one call to a function, as JSON: {"name": its name, "arguments": an object}.'
_SEVERAL = " Put any further calls on lines of their own."
_WAY_OUT = f" If no function is needed, answer {NO_TOOL}."
_CONTEXT_CHARACTERS = 64


class Reply(NamedTuple):
    message: dict[str, Any]
    finish_reason: str
    has_declined: bool  # The model wants no tool, and is to be asked again `without_tools`.


class Chat:
    """Tools take one of two ways.

    Where the template shows them itself, the model answers as it was trained to, with calls or with text. Any other
    model is told of them in the last message, and a grammar makes it write a call in bare JSON, or decline.
    """

    def __init__(
        self, template: ChatTemplate, body: Mapping[str, Any], toolbox: Toolbox | None, answer_grammar: str | None
    ) -> None:
        self._template, self._body, self._toolbox, self._answer_grammar = template, body, toolbox, answer_grammar
        self.grammar = answer_grammar
        self._is_native = True
        self._allows_several = False
        self._enforced_format: CallFormat | None = None
        turns = read_turns(body.get("messages"))
        instruction = None
        if toolbox:
            self._choose_way(toolbox)
            if instruction := self._instruction(toolbox):
                turns[-1]["content"] += f"\n\n{instruction}"
        self.prompt = template.render(turns, toolbox, **self._ending(turns[-1], bool(instruction)), **self._variables())

    @classmethod
    def of(cls, template: ChatTemplate, body: Mapping[str, Any], answer_grammar: str | None = None) -> "Chat":
        """`body` has OpenAI's fields, of which `FIELDS` are read. `answer_grammar` stands for a `response_format`."""
        return cls(template, body, Toolbox.of(body), answer_grammar or format_grammar(body.get("response_format")))

    @property
    def constraint(self) -> dict[str, str]:
        """Keyword arguments for the `Request`."""
        return as_arguments(self.grammar)

    @property
    def has_tools(self) -> bool:
        return self._toolbox is not None

    @property
    def allows_stop(self) -> bool:
        """False where the answer can only be a call, which a stop string would break."""
        return not self._toolbox or (self._is_native and self._toolbox.is_optional)

    def without_tools(self) -> "Chat":
        return Chat(self._template, self._body, None, self._answer_grammar)

    def reader(self, seed: object = None) -> MessageReader:
        """For one output. `seed` fixes the ids of its calls."""
        template, toolbox = self._template, self._toolbox
        if toolbox is None:
            return MessageReader()
        seed = token_hex(16) if seed is None else seed
        if form := self._enforced_format:
            return EnforcedCalls(toolbox, form, template.special_texts, seed, has_content=self.allows_stop)
        if template.has_parser:
            return ParsedCalls(toolbox, template.tokenizer, self.prompt, template.special_texts, seed)
        return FreeCalls(toolbox, template.call_format, template.special_texts, seed)

    def read(
        self, token_ids: Sequence[int], finish_reason: str, stop: Sequence[str] = (), seed: object = None
    ) -> Reply:
        """The reply that a finished output makes."""
        tokenizer, reader = self._template.tokenizer, self.reader(seed)
        context = tokenizer.encode(self.prompt[-_CONTEXT_CHARACTERS:], add_special_tokens=False)
        detokenizer = Detokenizer(tokenizer, context)
        scanner = StopScanner(stop if self.allows_stop else (), keeps_stop=False)
        for count, token_id in enumerate(token_ids, start=1):
            reason = finish_reason if count == len(token_ids) else None
            text = detokenizer.held_back() if reason == "eos_token" else detokenizer.push(token_id, bool(reason))
            text = scanner.push(text, is_last=bool(reason))
            reader.push(token_id, text, "stop_sequence" if scanner.is_found else reason)
            if scanner.is_found:
                break
        return Reply(reader.message(), reader.finish_reason or "length", reader.has_declined)

    def _choose_way(self, toolbox: Toolbox) -> None:
        template = self._template
        needs_grammar = not toolbox.is_optional or toolbox.is_strict or bool(self._answer_grammar)
        can_be_read = not needs_grammar and (template.has_parser or not template.has_foreign_calls)
        self._is_native = template.shows_tools and bool(template.call_format or can_be_read)
        if self._is_native and not needs_grammar:
            return
        # A model that was not trained on calls tends to repeat them, so it gets several only on request.
        self._allows_several = self._is_native if toolbox.allows_several is None else toolbox.allows_several
        self._enforced_format = (self._is_native and template.call_format) or CallFormat()
        calls = CallGrammar(toolbox, self._enforced_format, self._allows_several, template.added_tokens)
        if not toolbox.is_optional:
            self.grammar = calls.required()
        elif not self._is_native:
            self.grammar = calls.or_decline()
        else:
            self.grammar = calls.or_answer(self._answer_grammar) if self._answer_grammar else calls.or_text()

    def _instruction(self, toolbox: Toolbox) -> str | None:
        own: str | None = optional(self._body, "tool_prompt", str)
        if self._is_native:
            return own
        usual = _INSTRUCTION + (_SEVERAL if self._allows_several else "") + (_WAY_OUT if toolbox.is_optional else "")
        listed = "" if self._template.shows_tools else f"Functions: {as_text(toolbox.in_full())}\n"
        return listed + (own or usual)

    def _ending(self, last: Turn, has_instruction: bool) -> dict[str, bool]:
        """Unless the request says otherwise, a final message of the assistant's is continued, as in TGI."""
        opens = optional(self._body, "add_generation_prompt", bool)
        continues = optional(self._body, "continue_final_message", bool)
        if opens and continues:
            raise ChatError("`add_generation_prompt` and `continue_final_message` cannot both be true")
        if continues is None:
            is_open = last["role"] == "assistant" and "tool_calls" not in last
            continues = is_open and opens is None and not (has_instruction or self._enforced_format)
        return {"add_generation_prompt": not continues if opens is None else opens, "continue_final_message": continues}

    def _variables(self) -> dict[str, Any]:
        variables = dict(optional(self._body, "chat_template_kwargs", dict) or {})
        self._template.check_variables(variables)
        for name, kind in (("documents", list), ("reasoning_effort", str)):
            if not (value := optional(self._body, name, kind)):
                continue
            if self._template.mentions(name):
                variables[name] = value
            elif value == "none" and self._template.mentions("enable_thinking"):  # Qwen 3 thinks unless told not to.
                variables.setdefault("enable_thinking", False)
            elif value not in ("none", "medium"):  # OpenAI's default effort is medium.
                raise ChatError(f"`{name}` is not supported: this model's chat template has no use for it")
        return variables
