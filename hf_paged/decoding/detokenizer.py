"""Turning new tokens into text, in whole characters and with the space that they start with."""

from typing import Any

_INCOMPLETE = "\ufffd"
_MAX_CONTEXT_TOKENS = 64
_MAX_PENDING_TOKENS = 32


class Detokenizer:
    """Decodes new tokens behind a few earlier ones, since tokenizers treat the start of a text differently."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        for size in range(1, min(len(prompt), _MAX_CONTEXT_TOKENS) + 1):
            self._set_context(prompt[-size:])
            if self._context_text and not self._context_text.startswith(_INCOMPLETE):
                break

    def push(self, token_id: int, is_last: bool) -> str:
        """The text that this token completes."""
        self._pending = [*self._pending, token_id]  # No list is changed in place, so a shallow copy is a fork.
        text = self._continuation(self._pending)
        # A long run of special tokens or of bad bytes must not be decoded again and again.
        is_long = len(self._pending) >= _MAX_PENDING_TOKENS
        if is_long and not text:
            self._pending = []
        if not is_last and (not text or (text.endswith(_INCOMPLETE) and not (is_long and _INCOMPLETE in text[:-1]))):
            return ""
        # An open character at the end of the context would be taken up again by the next token.
        self._set_context([] if text.endswith(_INCOMPLETE) else self._pending)
        self._pending = []
        return text

    def held_back(self) -> str:
        """The text of the tokens that wait for a character to be completed."""
        return self._continuation(self._pending)

    def whole(self, token_ids: list[int]) -> str:
        """What pushing all of them would give, joined."""
        text = self._continuation(token_ids)
        if _INCOMPLETE not in text:
            return text
        # One bad byte makes some tokenizers garble its good neighbours, which a stream has already sent.
        return "".join(self.push(token_id, n == len(token_ids)) for n, token_id in enumerate(token_ids, start=1))

    def _continuation(self, token_ids: list[int]) -> str:
        text = self._decode(self._context + token_ids)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        if self._context_text.endswith(_INCOMPLETE):  # The prompt stopped inside a character.
            return text[len(self._context_text.rstrip(_INCOMPLETE)) :]
        return self._decode(token_ids)

    def _set_context(self, token_ids: list[int]) -> None:
        self._context, self._context_text = token_ids, self._decode(token_ids)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
