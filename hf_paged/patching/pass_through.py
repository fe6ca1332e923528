"""Proving that a method only hands its arguments to `super()`, and returns what it gets."""

import dis
from collections.abc import Callable
from functools import lru_cache
from inspect import Parameter, Signature, signature
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_Arguments = tuple[list[Any], dict[str, Any]]


@lru_cache(maxsize=256)
def passes_through(method: FunctionType, name: str, parent: Callable[..., Any]) -> bool:
    """Code with no branch, which names nothing but its parent, treats all arguments alike. So it is enough to run it
    on blank objects, with a stand-in for the parent."""
    code = method.__code__
    if set(code.co_names) != {"super", name} or code.co_freevars != ("__class__",):
        return False
    if any(isinstance(constant, CodeType) for constant in code.co_consts):
        return False
    if any(instruction.opcode in _JUMPS for instruction in dis.get_instructions(code)):
        return False
    expected, own = signature(parent), signature(method, follow_wrapped=False)
    trials = [trial for trial in _trials(expected) if _bound(own, trial) is not None]
    return bool(trials) and all(_hands_on(method, name, expected, trial) for trial in trials)


def _trials(parent: Signature) -> list[_Arguments]:
    """Every argument by name, every argument by position, and the required ones alone, which shows the defaults."""
    parameters = list(parent.parameters.values())[1:]
    named = [parameter for parameter in parameters if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD]
    required = [parameter for parameter in named if parameter.default is Parameter.empty]
    keywords = [parameter.name for parameter in parameters if parameter.kind is not Parameter.VAR_POSITIONAL]
    return [
        ([], {name: object() for name in keywords}),
        ([object() for _ in named], {}),
        ([object() for _ in required], {}),
    ]


def _hands_on(method: FunctionType, name: str, parent: Signature, trial: _Arguments) -> bool:
    calls: list[_Arguments] = []
    result = object()

    def record(*args: Any, **kwargs: Any) -> object:
        calls.append((list(args), kwargs))
        return result

    names = {"super": lambda: SimpleNamespace(**{name: record})}
    twin = FunctionType(method.__code__, names, argdefs=method.__defaults__, closure=method.__closure__)
    twin.__kwdefaults__ = method.__kwdefaults__
    try:
        returned = twin(object(), *trial[0], **trial[1])
    except Exception:  # A blank object takes no operation, so the method has tried to compute something.
        return False
    return returned is result and [_bound(parent, call) for call in calls] == [_bound(parent, trial)]


def _bound(method: Signature, arguments: _Arguments) -> dict[str, Any] | None:
    try:
        bound = method.bind(None, *arguments[0], **arguments[1])
    except TypeError:
        return None
    bound.apply_defaults()
    return dict(bound.arguments)
