"""Reading JSON that nobody has checked."""

import json
from collections.abc import Mapping
from typing import Any

from hf_paged.chat.errors import ChatError

_KIND_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def optional(data: Mapping[str, Any], key: str, *kinds: type, within: str = "") -> Any:
    """The value of `key`, or None. `within` is the path to `data`, with its last dot."""
    value = data.get(key)
    return None if value is None else checked(value, f"{within}{key}", *kinds)


def checked(value: Any, name: str, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise ChatError(f"`{name}` must be {' or '.join(_KIND_NAMES[kind] for kind in kinds)}")
    return value


def parse_object(text: str) -> dict[str, Any] | None:
    """None unless the text is a JSON object that can be written again: no NaN, lone surrogate or endless nesting."""
    try:
        value = json.loads(text, strict=False)  # Models leave line breaks in strings unescaped.
        as_text(value).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
