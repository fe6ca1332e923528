"""The functions that a request offers, and what it asks the model to do with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_paged.chat.errors import ChatError, ToolError
from hf_paged.chat.fields import checked, optional

Function = dict[str, Any]


@dataclass(frozen=True)
class Toolbox:
    functions: list[Function]  # As the client wrote them, since templates print them as they are.
    is_optional: bool
    allows_several: bool | None  # None if the request does not say.
    is_legacy: bool  # It came as `functions`, and is answered by a `function_call`.

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> "Toolbox | None":
        tools, legacy = optional(body, "tools", list), optional(body, "functions", list)
        if tools and legacy:
            raise ToolError("`tools` and the older `functions` cannot be combined")
        if legacy:
            functions = [_function(each, f"functions.{place}") for place, each in enumerate(legacy)]
        else:
            functions = [_function_of(each, f"tools.{place}") for place, each in enumerate(tools or ())]
        if len({function["name"] for function in functions}) < len(functions):
            raise ToolError("two of the `tools` have the same name")
        field = "tool_choice" if body.get("function_call") is None else "function_call"
        mode, names = _choice(optional(body, field, str, dict) or "auto", field)
        if mode == "none" or (mode == "auto" and not functions and names is None):
            return None
        if names is not None:
            functions = [function for function in functions if function["name"] in names]
        if not functions or len(functions) < len(names or ()):
            raise ToolError(f"`{field}` asks for a function that is not among the `tools`")
        allows_several = False if legacy or mode == "named" else optional(body, "parallel_tool_calls", bool)
        return cls(functions, mode == "auto", allows_several, bool(legacy))

    @property
    def names(self) -> list[str]:
        return [function["name"] for function in self.functions]

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions)

    def as_given(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": function} for function in self.functions]

    def in_full(self) -> list[dict[str, Any]]:
        """With nothing left out that a template might ask for."""
        functions = [
            {"name": each["name"], "description": each.get("description", ""), "parameters": arguments_schema(each)}
            for each in self.functions
        ]
        return [{"type": "function", "function": function} for function in functions]


def arguments_schema(function: Function) -> dict[str, Any]:
    schema = function.get("parameters") or {"properties": {}}
    # JSON Schema allows undeclared properties by default, which would let a model invent arguments.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}


def _function_of(tool: Any, name: str) -> Function:
    if checked(tool, name, dict).get("type") not in (None, "function"):
        raise ChatError(f'`{name}.type` must be "function"')
    return _function(tool.get("function"), f"{name}.function")


def _function(given: Any, name: str) -> Function:
    function = {key: value for key, value in checked(given, name, dict).items() if value is not None}
    if isinstance(schema := function.pop("arguments", None), dict):  # TGI's name for `parameters`.
        function["parameters"] = function.get("parameters") or schema
    checked(function.get("name"), f"{name}.name", str)
    for key, kind in (("description", str), ("parameters", dict), ("strict", bool)):
        optional(function, key, kind, within=f"{name}.")
    return function


def _choice(choice: str | dict[str, Any], field: str) -> tuple[str, set[str] | None]:
    """One of "none", "auto", "required" and "named", and the names of the functions, if it limits them."""
    if isinstance(choice, str):
        return (choice, None) if choice in ("none", "auto", "required") else ("named", {choice})
    if choice.get("type") == "allowed_tools":
        path = f"{field}.allowed_tools"
        allowed = checked(choice.get("allowed_tools"), path, dict)
        if (mode := allowed.get("mode")) not in ("auto", "required"):
            raise ChatError(f'`{path}.mode` must be "auto" or "required"')
        tools = checked(allowed.get("tools"), f"{path}.tools", list)
        return mode, {_function_of(tool, f"{path}.tools.{place}")["name"] for place, tool in enumerate(tools)}
    return "named", {(_function(choice, field) if field == "function_call" else _function_of(choice, field))["name"]}
