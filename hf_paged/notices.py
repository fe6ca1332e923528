"""Warnings that point at the user's own line."""

import sys
import warnings
from types import FrameType

# The frames between a user's call and ours.
_LIBRARIES = ("hf_paged", "transformers", "torch", "peft", "accelerate", "contextlib", "functools")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame: FrameType = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
