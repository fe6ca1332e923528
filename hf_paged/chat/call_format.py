"""How a model writes its calls, learned from how its template writes one."""

import json
import re
from dataclasses import dataclass

_TAG = r"(?:<[^<>\s]+>|\[/?[A-Z_]+\])"
ARGUMENTS_MARKER = "[ARGS]"


@dataclass(frozen=True)
class CallFormat:
    """The default is bare JSON, as Llama 3 writes it but for the key."""

    opening: str = ""
    closing: str = ""
    is_list: bool = False  # One JSON list holds all the calls. Otherwise each has its own opening and closing.
    key: str | None = "arguments"  # None if the name stands before the JSON, which then holds only the arguments.

    def head(self, name: str) -> list[str]:
        """The parts of what a call has before its arguments."""
        if self.key is None:
            return [name, ARGUMENTS_MARKER]
        return ["{", '"name"', ": ", json.dumps(name, ensure_ascii=False), ", ", f'"{self.key}"', ": "]


HERMES = CallFormat("<tool_call>", "</tool_call>")
MISTRAL = CallFormat("[TOOL_CALLS]", is_list=True)


def format_of(sample: str, name: str) -> CallFormat | None:
    """`sample` is a template's text for one call of `name`. None if it is not JSON, with at most a tag on each side."""
    if named := re.match(rf"\s*({_TAG}){name}(\[CALL_ID\]\w+)?{re.escape(ARGUMENTS_MARKER)}{{", sample):
        return CallFormat(named[1], key=None)
    parts = re.fullmatch(rf"\s*({_TAG})?\s*(\[\s*)?(\{{.*\}})\s*\]?\s*({_TAG})?[^{{}}]*", sample, re.DOTALL)
    if not parts or not re.search(rf'"name":\s*"{name}"', parts[3]):
        return None
    key = re.search(r'"(arguments|parameters)":\s*\{', parts[3])
    opening = parts[1] or ""
    return CallFormat(opening, (opening and parts[4]) or "", bool(parts[2]), key[1]) if key else None


def format_asked_for(prompt: str) -> CallFormat | None:
    """For a template that writes no calls itself, and only tells the model how to."""
    return next((known for known in (HERMES, MISTRAL) if known.opening in prompt), None)
