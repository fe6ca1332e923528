"""Turning the bytes of a user's file into text."""

import json


def decode_text(data: bytes) -> str:
    """Reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark. Raises `UnicodeDecodeError`."""
    encoding = json.detect_encoding(data)
    # With no mark, that call needs the first character to be ASCII. Version 0.1.0 also read UTF-16 that starts with
    # any other, by the zero bytes of the ASCII characters that follow, and those files must still read.
    if encoding in ("utf-8", "utf-16-le", "utf-16-be") and 8 * data.count(0) > len(data):
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    return data.decode(encoding)
