"""Turning the bytes of a user's file into text."""

import json


def encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. The start of a file is enough."""
    encoding = json.detect_encoding(data)
    # With no mark, that call needs the first character to be ASCII. Version 0.1.0 also read UTF-16 that starts with
    # any other, by the zero bytes of the ASCII characters that follow, and those files must still read.
    if encoding in ("utf-8", "utf-16-le", "utf-16-be") and 8 * data.count(0) > len(data):
        return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    return encoding


def decode_text(data: bytes) -> str:
    """Raises `UnicodeDecodeError`."""
    return data.decode(encoding_of(data))
