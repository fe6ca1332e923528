"""Finding calls with transformers' own parser, for a tokenizer that has a `response_template`."""

import json
from collections.abc import Mapping
from typing import Any

from hf_paged.chat.json_calls import sound_call
from hf_paged.chat.message_reader import CallCollector
from hf_paged.chat.toolbox import Toolbox

_CALLS = "tool_calls"
_REASONING = ("thinking", "reasoning", "reasoning_content")


class ParsedCalls(CallCollector):
    def __init__(
        self, toolbox: Toolbox, tokenizer: Any, prompt: str, special_texts: Mapping[int, str], seed: object
    ) -> None:
        patterns = json.dumps(tokenizer.response_template, ensure_ascii=False).replace("\\", "")
        markup = {token_id: text for token_id, text in special_texts.items() if text in patterns}
        super().__init__(markup, toolbox.allows_several is not False, toolbox.is_legacy, seed)
        self._names = toolbox.names
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=toolbox.as_given())
        self._unreported = ""  # The text since the last that went into the message.

    def _feed(self, text: str) -> None:
        self._unreported += text
        if self._parser is None:
            self._give_up()
            return
        try:
            self._report(self._parser.feed(text))
        except Exception:  # It raises whatever its content parsers do, when the model writes nonsense.
            self._give_up()

    def _finish(self) -> None:
        try:
            if self._parser is not None:
                self._report(self._parser.finalize()[1])
        except Exception:
            self._give_up()

    def _give_up(self) -> None:
        """The rest is content, so that nothing is lost."""
        self._add_content(self._unreported)
        self._parser, self._unreported = None, ""

    def _report(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk" and field == "content":
                self._add_content(event["text"])
                self._unreported = self._unreported.partition(event["text"])[2]
            elif kind == "region_chunk" and field in _REASONING:
                self._say(event["text"], "reasoning_content")
            elif kind == "region_close" and field != "content":
                if field == _CALLS:
                    self._report_calls(event["value"])
                self._unreported = ""

    def _report_calls(self, value: Any) -> None:
        calls = [sound_call(each, self._names) for each in (value if isinstance(value, list) else [value])]
        if not all(calls):
            self._add_content(self._unreported)
            return
        for call in filter(None, calls):
            self._add_call(*call)
