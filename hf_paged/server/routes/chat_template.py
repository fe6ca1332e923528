"""From messages to a prompt."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from hf_paged.server.errors import ApiError
from hf_paged.server.routes.openai_bodies import Message, Tool
from hf_paged.server.routes.tools import Toolbox


def render(tokenizer: Any, messages: list[Message], toolbox: Toolbox | None) -> str:
    if not tokenizer.chat_template:
        raise ApiError(
            422, "template_error", "Template error: the model has no chat template; use /generate or /v1/completions"
        )
    try:
        return _render(tokenizer, messages, toolbox)
    except Exception as error:  # A template can raise whatever it likes.
        raise ApiError(422, "template_error", f"Template error: {error}") from None


def _render(tokenizer: Any, messages: list[Message], toolbox: Toolbox | None) -> str:
    definitions = toolbox.definitions() if toolbox else None
    template = tokenizer.get_chat_template(tools=definitions)
    turns = [_turn(message, _uses(template, "tool_calls")) for message in messages]
    if toolbox:
        listed = "" if _uses(template, "tools") else f"Functions: {json.dumps(definitions, ensure_ascii=False)}\n"
        turns[-1]["content"] += f"\n\n{listed}{toolbox.instruction}"
    last = messages[-1]
    is_continued = last.role == "assistant" and not last.tool_calls and not toolbox
    return str(
        tokenizer.apply_chat_template(
            turns,
            tools=definitions,
            tokenize=False,
            add_generation_prompt=not is_continued,
            continue_final_message=is_continued,
        )
    )


def _uses(template: str, variable: str) -> bool:
    return bool(re.search(rf"\{{[{{%][^}}]*\b{variable}\b", template))


def _turn(message: Message, template_writes_calls: bool) -> dict[str, Any]:
    content = message.content if isinstance(message.content, str) else "".join(part.text for part in message.content)
    turn: dict[str, Any] = {"role": "system" if message.role == "developer" else message.role, "content": content}
    turn |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if calls := list(map(_call, message.tool_calls or ())):
        if template_writes_calls:
            turn["tool_calls"] = calls
        else:
            turn["content"] += "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
    return turn


def _call(call: Tool) -> dict[str, Any]:
    """Clients send the arguments as text, and templates expect an object."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
