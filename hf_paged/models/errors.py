"""How any part of the package says that a call needs a slower path."""


class Unsupported(ValueError):
    """A path cannot serve a call as stock would. The message reads "cause; remedy"."""


def summary(error: BaseException) -> str:
    """An error of a model's own code, short enough for a warning."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}".replace(";", ",")
