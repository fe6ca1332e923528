"""Finding calls that are written as JSON: between Hermes' tags, behind Mistral's marker, or bare, as by Llama 3."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hf_paged.chat.call_format import ARGUMENTS_MARKER, HERMES, MISTRAL, CallFormat
from hf_paged.chat.fields import as_text, parse_object
from hf_paged.chat.message_reader import CallCollector
from hf_paged.chat.toolbox import Toolbox

_COMMON_OPENINGS = (HERMES.opening, MISTRAL.opening, "<|python_tag|>")
_ID_MARKER = "[CALL_ID]"
_FIRST_KEYS = tuple(f'{{"{key}"' for key in ("name", "arguments", "parameters", "type", "function", "id"))
_MAX_UNDECIDED = 512  # Characters that may wait to see whether a call begins.
_STRUCTURE = re.compile(r'[\[\]{}"\\]')


class _JsonCalls(CallCollector):
    """It is in text, or where a call may begin, or inside a call's JSON."""

    def __init__(
        self,
        toolbox: Toolbox,
        openings: Iterable[str],
        closings: Iterable[str],
        special_texts: Mapping[int, str],
        allows_several: bool,
        seed: object,
    ) -> None:
        openings = set(openings)
        self._openings = [text for text in openings if text]
        self._markers = [*self._openings, *filter(None, closings)]
        wanted = {*self._markers, _ID_MARKER, ARGUMENTS_MARKER}
        markup = {token_id: text for token_id, text in special_texts.items() if text in wanted}
        super().__init__(markup, allows_several, toolbox.is_legacy, seed)
        self._names = toolbox.names
        self._unread = ""
        self._gap: str | None = "" if "" in openings else None  # What has been skipped where a call may begin.
        self._follows_call = False
        self._value: _ValueScanner | None = None

    def _feed(self, text: str) -> None:
        self._unread += text
        while self._unread:
            read = self._in_value if self._value else self._in_text if self._gap is None else self._in_gap
            if not read():
                break

    def _finish(self) -> None:
        if self._value is None and self._gap is not None:
            self._leave_gap()
        self._add_content(self._unread)

    def _begin(self) -> bool | None:
        """Starts on the call with which the unread text begins. Returns False if there is none, None if unsure."""
        raise NotImplementedError

    def _take(self, part: str, is_end: bool) -> None:
        raise NotImplementedError

    # Each of these three returns whether to read on.

    def _in_text(self) -> bool:
        text = self._unread
        starts = [start for opening in self._openings if (start := text.find(opening)) >= 0]
        cut = min(starts, default=len(text) - max((_overlap(text, each) for each in self._openings), default=0))
        self._add_content(text[:cut])
        self._unread = text[cut:]
        if starts:
            self._gap, self._follows_call = "", False
        return bool(starts)

    def _in_gap(self) -> bool:
        assert self._gap is not None
        text = self._unread
        if len(self._gap) <= _MAX_UNDECIDED:
            marker = next((marker for marker in self._markers if text.startswith(marker)), "")
            if not marker and any(marker.startswith(text) for marker in self._markers):
                return False
            if skipped := marker or (text[0] if text[0].isspace() or text[0] in "[],;}" else ""):
                self._gap, self._unread = self._gap + skipped, text[len(skipped) :]
                return True
            if (has_begun := self._begin()) or (has_begun is None and len(text) <= _MAX_UNDECIDED):
                return bool(has_begun)
        self._leave_gap()
        return True

    def _in_value(self) -> bool:
        assert self._value
        end = self._value.end_in(self._unread)
        cut = len(self._unread) if end is None else end
        part, self._unread = self._unread[:cut], self._unread[cut:]
        if end is not None:
            self._value = None
        self._take(part, end is not None)
        return True

    def _leave_gap(self, rest: str = "") -> None:
        """No call came, so what was skipped is text, but for the punctuation that ends the call before it."""
        gap, self._gap = self._gap or "", None
        if self._follows_call:
            starts = [start for opening in self._openings if (start := gap.find(opening)) >= 0]
            gap = gap[min(starts) :] if starts else re.split(r"[^\s\[]", gap)[-1]
        self._add_content(gap + rest)

    def _end_call(self) -> None:
        self._gap, self._follows_call = "", True


class FreeCalls(_JsonCalls):
    """For a model that writes what it likes. A call is sent once it is whole and sound, and is otherwise content."""

    def __init__(
        self, toolbox: Toolbox, form: CallFormat | None, special_texts: Mapping[int, str], seed: object
    ) -> None:
        form = form or HERMES
        openings, closings = ("", form.opening, *_COMMON_OPENINGS), (form.closing, HERMES.closing)
        super().__init__(toolbox, openings, closings, special_texts, toolbox.allows_several is not False, seed)
        self._head = ""  # The name and its markers, where they stand before the JSON.
        self._parts: list[str] = []

    def _begin(self) -> bool | None:
        text = self._unread
        if text[0] == "{":
            start = "".join(text[:_MAX_UNDECIDED].split())
            if not start.startswith(_FIRST_KEYS):
                return None if any(key.startswith(start) for key in _FIRST_KEYS) else False
            self._head = ""
        elif MISTRAL.opening not in (self._gap or ""):
            return False
        elif head := re.match(r"[^\s{]+(?=\{)", text):
            self._head, self._unread = head[0], text[head.end() :]
        else:
            return False if re.search(r"\s", text) else None
        self._value, self._parts = _ValueScanner(), []
        return True

    def _take(self, part: str, is_end: bool) -> None:
        self._parts.append(part)
        if is_end:
            text = "".join(self._parts)
            if call := self._call_in(text):
                self._add_call(*call)
                self._end_call()
            else:
                self._leave_gap(self._head + text)

    def _finish(self) -> None:
        if self._value:
            self._leave_gap(self._head + "".join(self._parts))
        super()._finish()

    def _call_in(self, text: str) -> tuple[str, str] | None:
        written = parse_object(text)
        if self._head and written is not None:
            written = {"name": self._head.partition("[")[0], "arguments": written}
        return sound_call(written, self._names)


class EnforcedCalls(_JsonCalls):
    """For a model that a grammar guides. Its calls cannot go wrong, so their arguments are sent as they come."""

    def __init__(
        self,
        toolbox: Toolbox,
        form: CallFormat,
        special_texts: Mapping[int, str],
        seed: object,
        *,
        has_content: bool,
    ) -> None:
        super().__init__(toolbox, [form.opening], [form.closing], special_texts, True, seed)
        self._heads = {"".join(form.head(name)): name for name in toolbox.names}
        self._has_content = has_content
        self._may_decline = toolbox.is_optional and not has_content

    def _begin(self) -> bool | None:
        for head, name in self._heads.items():
            if self._unread.startswith(head):
                self._add_call(name)
                self._unread, self._value = self._unread[len(head) :], _ValueScanner()
                return True
        return None if any(head.startswith(self._unread) for head in self._heads) else False

    def _take(self, part: str, is_end: bool) -> None:
        self._add_arguments(part)
        if is_end:
            self._end_call()

    def _finish(self) -> None:
        super()._finish()
        self.has_declined = self._may_decline and not self._calls

    def _whole_reason(self) -> str:
        """A stop string can end the answer inside a call, which a client must then not run."""
        return "stop" if self._value else super()._whole_reason()

    def _add_content(self, text: str) -> None:
        if self._has_content and not self._calls:  # Any other text is the start of a call that was cut short.
            super()._add_content(text)


def sound_call(written: Any, names: list[str]) -> tuple[str, str] | None:
    """The name and the arguments' text, if this is a call to one of the functions."""
    if isinstance(written, dict) and isinstance(written.get("function"), dict):
        written = written["function"]
    if not isinstance(written, dict) or written.get("name") not in names:
        return None
    arguments = written.get("arguments", written.get("parameters"))
    if arguments is None and written.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse_object(arguments)
    return (written["name"], as_text(arguments)) if isinstance(arguments, dict) else None


class _ValueScanner:
    """Finds the end of a JSON value that comes in parts."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._escaped = -1  # The place of the character that a backslash protects.

    def end_in(self, part: str) -> int | None:
        for found in _STRUCTURE.finditer(part):
            sign = found[0]
            if found.start() == self._escaped:
                continue
            if sign == '"':
                self._is_in_string = not self._is_in_string
            elif sign == "\\":
                self._escaped = found.end()
            elif not self._is_in_string:
                self._depth += 1 if sign in "[{" else -1
                if self._depth <= 0:  # Below zero, the bracket closes what holds a plain value.
                    return found.end() + self._depth
        self._escaped -= len(part)
        return None


def _overlap(text: str, marker: str) -> int:
    """How many of the text's last characters could begin the marker."""
    start = text.rfind(marker[0], -len(marker))
    return len(text) - start if start >= 0 and marker.startswith(text[start:]) else 0
