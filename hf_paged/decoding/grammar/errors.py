"""The error of a constraint."""

_MAX_FAULT_CHARACTERS = 400  # llguidance quotes the grammar, which may be huge.


class GrammarError(ValueError):
    """A constraint is not valid, or cannot be followed."""


def not_valid(name: str, fault: str) -> GrammarError:
    return GrammarError(f"`{name}` is not valid: {fault[:_MAX_FAULT_CHARACTERS]}")
