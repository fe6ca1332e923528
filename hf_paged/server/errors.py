"""Errors as TGI reports them. Clients pick their exception class by `error_type`."""

import logging
import traceback

from hf_paged.chat.errors import ChatError, TemplateError, ToolError
from hf_paged.decoding.grammar.errors import GrammarError

logger = logging.getLogger("hf_paged.server")


class ApiError(Exception):
    def __init__(self, status: int, error_type: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type

    def body(self) -> dict[str, str]:
        return {"error": str(self), "error_type": self.error_type}


def invalid(message: str) -> ApiError:
    return ApiError(422, "validation", f"Input validation error: {message}")


def shutting_down() -> ApiError:
    return ApiError(503, "incomplete_generation", "The server shut down before the request ended; send it again")


def check_at_most(name: str, value: int, limit: int, flag: str) -> None:
    if value > limit:
        raise invalid(f"`{name}` must be at most {limit} (the server's {flag}). Given: {value}")


def failure(error: BaseException) -> ApiError:
    """Turns an exception into a client's error. Its message is not logged, since it may quote the prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TemplateError):
        return ApiError(422, "template_error", f"Template error: {error}")
    if isinstance(error, ToolError):
        return ApiError(422, "tool_error", f"Tool error: {error}")
    if isinstance(error, ChatError | GrammarError):
        return invalid(str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s at:\n%s", type(error).__name__, frames)
    return ApiError(424, "generation", f"Request failed during generation: {type(error).__name__}: {error}")
