"""Tool calls. A grammar makes any model write `{"name": ..., "arguments": {...}}`, whatever it was trained on."""

import json
from dataclasses import dataclass
from typing import Any

from hf_paged.server.errors import ApiError
from hf_paged.server.grammar.notation import schema_rule
from hf_paged.server.routes.openai_bodies import ChatBody, Function

_NO_TOOL = '{"name": "no_tool"}'
_INSTRUCTION = 'Answer with one call to a function, as JSON: {"name": its name, "arguments": an object}.'
_WAY_OUT = f" If no function is needed, answer {_NO_TOOL}."


@dataclass(frozen=True)
class Toolbox:
    functions: list[Function]
    is_optional: bool
    own_instruction: str | None

    @classmethod
    def of(cls, body: ChatBody) -> "Toolbox | None":
        functions, choice = [tool.function for tool in body.tools], body.tool_choice
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if body.response_format and body.response_format.type != "text":
            raise _misuse("`tools` and `response_format` cannot be combined")
        if len({function.name for function in functions}) < len(functions):
            raise _misuse("two of the `tools` have the same name")
        if choice not in ("auto", "required"):
            name = choice if isinstance(choice, str) else choice.function.name
            functions = [function for function in functions if function.name == name]
        if not functions:
            raise _misuse("`tool_choice` asks for a function that is not among the `tools`")
        return cls(functions, choice == "auto", body.tool_prompt)

    @property
    def instruction(self) -> str:
        return self.own_instruction or _INSTRUCTION + (_WAY_OUT if self.is_optional else "")

    def definitions(self) -> list[dict[str, Any]]:
        return [
            {
                "type": "function",
                "function": {"name": each.name, "description": each.description or "", "parameters": _schema(each)},
            }
            for each in self.functions
        ]

    def grammar(self) -> str:
        branches = [json.dumps(_NO_TOOL)] if self.is_optional else []
        rules = []
        for number, function in enumerate(self.functions):
            branches.append(f'{json.dumps(_opening(function))} arguments_{number} "}}"')
            rules.append(f"arguments_{number}: {schema_rule(_schema(function), 'tools')}")
        return "\n".join([f"start: {' | '.join(branches)}", *rules])


class CallReader:
    """Splits the text of one tool call into its name and its arguments, while it is generated."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.name: str | None = None  # Known once the arguments begin.
        self._names = {_opening(function): function.name for function in toolbox.functions}
        self._text = self._unread = ""

    def push(self, text: str, is_whole: bool, is_last: bool) -> str:
        """Takes more of the call's text, and returns the part of the arguments that can now be sent."""
        self._unread += text
        self._text += text
        if self.name is None:
            opening = next((opening for opening in self._names if self._unread.startswith(opening)), None)
            if opening is None:
                return ""
            self.name, self._unread = self._names[opening], self._unread.removeprefix(opening)
        # A final brace is held back, because it may close the whole call and not belong to the arguments.
        arguments = (
            self._unread if is_last and not (is_whole or _is_json(self._text)) else self._unread.removesuffix("}")
        )
        self._unread = self._unread[len(arguments) :]
        return arguments


def _is_json(text: str) -> bool:
    """A call can be complete though the tokens ran out before its EOS."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _opening(function: Function) -> str:
    return f'{{"name": {json.dumps(function.name)}, "arguments": '


def _schema(function: Function) -> dict[str, Any]:
    schema = function.parameters or function.arguments
    if not isinstance(schema, dict):
        schema = {"properties": {}}
    # JSON Schema allows undeclared properties by default, which would let a model invent arguments.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}


def _misuse(message: str) -> ApiError:
    return ApiError(422, "tool_error", f"Tool error: {message}")
