"""The one error that the commands print without a traceback."""


class SetupError(ValueError):
    """The run cannot be made as asked. The message names the cause and the remedy."""
