"""Errors as TGI reports them. Clients pick their exception class by `error_type`."""

import logging
import traceback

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


def check_at_most(name: str, value: int, limit: int, flag: str) -> None:
    if value > limit:
        raise invalid(f"`{name}` must be at most {limit} (the server's {flag}). Given: {value}")


def failure(error: BaseException) -> ApiError:
    """Turns an exception into a client's error. Its message is not logged, since it may quote the prompt."""
    if isinstance(error, ApiError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s at:\n%s", type(error).__name__, frames)
    return ApiError(424, "generation", f"Request failed during generation: {type(error).__name__}: {error}")
