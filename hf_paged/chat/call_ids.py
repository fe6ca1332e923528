"""The ids of tool calls. They are nine letters or digits, since Mistral's templates take no others."""

from hashlib import sha256
from string import ascii_letters, digits

_ALPHABET = ascii_letters + digits
_LENGTH = 9


def call_id(source: object) -> str:
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in sha256(ascii(source).encode()).digest()[:_LENGTH])


def shortened(given: str) -> str:
    return given if len(given) == _LENGTH and given.isascii() and given.isalnum() else call_id(given)
