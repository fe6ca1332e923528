"""Building the assistant's message while it is generated. Streamed and whole replies both come from here."""

from collections.abc import Mapping
from typing import Any

from hf_paged.chat.call_ids import call_id

Delta = dict[str, Any]


class MessageReader:
    """Takes all text as content. Subclasses find calls in it."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None  # In OpenAI's words.
        self.has_declined = False
        self._texts: dict[str, list[str]] = {"content": []}
        self._delta: Delta = {}

    def push(self, token_id: int, text: str, reason: str | None) -> Delta:
        """Takes a token and the text that it adds, and returns what that adds to the message."""
        self._read(token_id, text, reason)
        if reason:
            self.finish_reason = "length" if reason == "length" else self._whole_reason()
        delta, self._delta = self._delta, {}
        return delta

    def message(self) -> dict[str, Any]:
        return {"role": "assistant"} | {field: "".join(parts) for field, parts in self._texts.items()}

    def _read(self, token_id: int, text: str, reason: str | None) -> None:
        self._say(text)

    def _whole_reason(self) -> str:
        return "stop"

    def _say(self, text: str, field: str = "content") -> None:
        self._texts.setdefault(field, []).append(text)
        self._delta[field] = self._delta.get(field, "") + text


class CallCollector(MessageReader):
    """`markup` has the text of those special tokens that mark a call, since a detokenizer leaves them out."""

    def __init__(self, markup: Mapping[int, str], allows_several: bool, is_legacy: bool, seed: object) -> None:
        super().__init__()
        self._markup = markup
        self._allows_several = allows_several
        self._is_legacy = is_legacy
        self._seed = seed
        self._calls: list[tuple[str, list[str]]] = []  # Each one's name, and the parts of its arguments.
        self._space = ""  # Whitespace waits for more text, since that around a call is no part of the content.

    def message(self) -> dict[str, Any]:
        message = super().message()
        functions = [{"name": name, "arguments": "".join(parts)} for name, parts in self._calls]
        if not functions:
            return message
        message["content"] = message["content"] or None
        if self._is_legacy:
            return message | {"function_call": functions[0]}
        return message | {"tool_calls": [self._label(n) | {"function": each} for n, each in enumerate(functions)]}

    def _read(self, token_id: int, text: str, reason: str | None) -> None:
        self._feed(text + self._markup.get(token_id, ""))
        if reason:
            self._finish()
            if not self._calls:
                self._say(self._space)

    def _feed(self, text: str) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError

    def _whole_reason(self) -> str:
        return "stop" if not self._calls else "function_call" if self._is_legacy else "tool_calls"

    def _add_content(self, text: str) -> None:
        for marker in self._markup.values():
            text = text.replace(marker, "")
        if words := text.rstrip():
            is_first_after_call = self._calls and not self._texts["content"]
            self._say(words.lstrip() if is_first_after_call else self._space + words)
            self._space = ""
        self._space += text[len(words) :]

    def _add_call(self, name: str, arguments: str = "") -> None:
        if self._allows_several or not self._calls:
            self._calls.append((name, [arguments]))
            self._send({"name": name, "arguments": arguments}, self._label(len(self._calls) - 1))

    def _add_arguments(self, text: str) -> None:
        if text:
            self._calls[-1][1].append(text)
            self._send({"arguments": text}, {})

    def _label(self, index: int) -> dict[str, str]:
        return {"id": call_id((self._seed, index)), "type": "function"}

    def _send(self, function: dict[str, str], label: dict[str, str]) -> None:
        """Clients join the fragments of every field, so the id and the name are sent once."""
        if self._is_legacy:
            pending = self._delta.setdefault("function_call", {"arguments": ""})
        else:
            fragments, index = self._delta.setdefault("tool_calls", []), len(self._calls) - 1
            if not fragments or fragments[-1]["index"] != index:
                fragments.append({"index": index, **label, "function": {"arguments": ""}})
            pending = fragments[-1]["function"]
        pending.update(function, arguments=pending["arguments"] + function["arguments"])
