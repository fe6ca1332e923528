"""From OpenAI's messages to the turns that chat templates take, and ways to put them for a stricter template."""

from typing import Any

from hf_paged.chat.call_ids import call_id, shortened
from hf_paged.chat.errors import ChatError
from hf_paged.chat.fields import as_text, checked, optional, parse_object

Turn = dict[str, Any]
_ROLES = {"developer": "system", "function": "tool"}
_KEPT = ("name", "tool_call_id", "reasoning_content")


def read_turns(messages: Any) -> list[Turn]:
    if not checked(messages, "messages", list):
        raise ChatError("`messages` cannot be empty")
    turns, unanswered = [], []
    for place, message in enumerate(messages):
        turn = _turn(checked(message, f"messages.{place}", dict), f"messages.{place}.")
        if calls := turn.get("tool_calls"):
            unanswered = [call["id"] for call in reversed(calls)]
        elif turn["role"] == "tool" and unanswered:  # The older `function` messages name no call.
            turn.setdefault("tool_call_id", unanswered.pop())
        turns.append(turn)
    return turns


def with_calls_as_text(turn: Turn) -> Turn:
    """For a template that would drop them."""
    if "tool_calls" not in turn:
        return turn
    calls = "\n".join(as_text(call["function"]) for call in turn["tool_calls"])
    return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": turn["content"] + calls}


def with_results_as_text(turns: list[Turn]) -> list[Turn]:
    """For a template that would drop or refuse them. They become one turn of the user's, since roles must alternate."""
    changed: list[Turn] = []
    follows_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            turn = {"role": "user", "content": f"The function returned: {turn['content']}"}
        if follows_result and turn["role"] == "user":
            changed[-1]["content"] += f"\n\n{turn['content']}"
        else:
            changed.append(turn)
        follows_result = is_result
    return changed


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """For Mistral's templates, when the conversation began with another model."""
    changed = [dict(turn) for turn in turns]
    for turn in changed:
        if "tool_call_id" in turn:
            turn["tool_call_id"] = shortened(turn["tool_call_id"])
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": shortened(call["id"])} for call in turn["tool_calls"]]
    return changed


def with_one_call_each(turns: list[Turn]) -> list[Turn]:
    """For Llama 3's templates. Each further call gets a turn of its own, just before its result."""
    changed: list[Turn] = []
    later: dict[str, Turn] = {}
    for turn in turns:
        if turn["role"] != "tool":
            changed += later.values()
            later = {}
        elif own_turn := later.pop(turn.get("tool_call_id", ""), None):
            changed.append(own_turn)
        first, *others = turn.get("tool_calls", [None])
        changed.append(turn | {"tool_calls": [first]} if others else turn)
        later |= {call["id"]: {"role": turn["role"], "content": "", "tool_calls": [call]} for call in others}
    return [*changed, *later.values()]


def _turn(message: dict[str, Any], path: str) -> Turn:
    role = checked(message.get("role"), f"{path}role", str)
    content = optional(message, "content", str, list, within=path) or ""
    if isinstance(content, list):
        content = "".join(_text(part, f"{path}content.{place}") for place, part in enumerate(content))
    turn = {"role": _ROLES.get(role, role), "content": content}
    turn |= {key: value for key in _KEPT if (value := optional(message, key, str, within=path)) is not None}
    calls = optional(message, "tool_calls", list, within=path)
    if not calls and (function := optional(message, "function_call", dict, within=path)):
        calls = [{"function": function}]
    if calls:
        turn["tool_calls"] = [_call(call, f"{path}tool_calls.{place}") for place, call in enumerate(calls)]
    return turn


def _text(part: Any, name: str) -> str:
    if checked(part, name, dict).get("type") != "text":
        raise ChatError(f'`{name}` must have the type "text"; images, audio and files are not supported')
    return str(checked(part.get("text"), f"{name}.text", str))


def _call(call: Any, name: str) -> dict[str, Any]:
    """Clients send the arguments as text, and templates expect an object."""
    function = checked(checked(call, name, dict).get("function"), f"{name}.function", dict)
    arguments = optional(function, "arguments", str, dict, within=f"{name}.function.") or {}
    if isinstance(arguments, str) and (parsed := parse_object(arguments)) is not None:
        arguments = parsed
    return {
        "id": optional(call, "id", str, within=f"{name}.") or call_id(name),
        "type": "function",
        "function": {"name": checked(function.get("name"), f"{name}.function.name", str), "arguments": arguments},
    }
