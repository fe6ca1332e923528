"""What can be wrong with a chat request."""


class ChatError(ValueError):
    """Its message names the field."""


class TemplateError(ChatError):
    """The model has no chat template, or its template refuses the conversation."""


class ToolError(ChatError):
    """The tools and the choice among them do not fit together."""
