"""What each token adds to a text, as stock's stop strings see it. A token is looked up when it is first met."""

import json
import re
from typing import Any

_ANCHOR = "abcdef"  # Tokens are decoded behind this, since a tokenizer may drop the space that starts a text.
_BYTE_TOKEN = re.compile(r"<0x([0-9a-fA-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): chr(byte) for byte in _PRINTABLE} | {
    chr(256 + place): chr(byte) for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenTexts(dict[int, str | None]):
    """Maps a token id to its text, or to None if the tokenizer has no such token.

    Where a token can be a part of a character, texts are spelled in UTF-8, one `str` character for each byte.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._anchor = tokenizer.convert_ids_to_tokens(self.encode(_ANCHOR))
        decoders = _decoder_types(getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None))
        self._has_byte_tokens = "ByteFallback" in decoders
        self._is_byte_level = "ByteLevel" in decoders and not self._has_byte_tokens
        self.is_readable = _ANCHOR in tokenizer.convert_tokens_to_string(self._anchor)

    def __missing__(self, token_id: int) -> str | None:
        try:
            token = self.tokenizer.convert_ids_to_tokens(token_id)
        except (LookupError, OverflowError, ValueError):
            token = None
        # Some tokenizers answer with their unknown token.
        is_known = token is not None and self.tokenizer.convert_tokens_to_ids(token) == token_id
        text = self[token_id] = self.of_token(token) if is_known else None
        return text

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def spelled(self, text: str) -> str:
        """`text` in the spelling of the tokens' texts."""
        return text.encode().decode("latin-1") if self._has_byte_tokens or self._is_byte_level else text

    def of_token(self, token: str) -> str:
        if self._is_byte_level and all(letter in _BYTE_OF_LETTER for letter in token):
            return "".join(_BYTE_OF_LETTER[letter] for letter in token)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return chr(int(match[1], 16))
        text = self.tokenizer.convert_tokens_to_string([*self._anchor, token])
        return self.spelled(text[text.index(_ANCHOR) + len(_ANCHOR) :])


def _decoder_types(decoder: Any) -> set[str]:
    """The decoder's own type, and those of the decoders that it is made of."""
    types = {type(decoder).__name__}

    def note(part: dict[str, Any]) -> None:
        types.add(str(part.get("type")))

    if isinstance(state := getattr(decoder, "__getstate__", lambda: None)(), str | bytes):
        try:
            json.loads(state, object_hook=note)
        except json.JSONDecodeError:
            return {type(decoder).__name__}
    return types
