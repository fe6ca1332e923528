"""The tokenizer, for several threads at once."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cache
from itertools import accumulate
from typing import Any

from transformers import PreTrainedTokenizerFast

from hf_paged.decoding.token_texts import TokenTexts

# Tokenizing takes microseconds and hundreds of bytes for each token. So a long text is first judged a slice at a time.
_SLICE_CHARACTERS = 1 << 14
_TOKENS_NEAR_A_CUT = 64  # As many as might be different if the text were whole.


class Vocabulary:
    """A token that ends generation counts as special, whether or not the tokenizer marks it so."""

    def __init__(self, tokenizer: Any, eos_ids: Sequence[int] = ()) -> None:
        # Calling a tokenizer stores truncation and padding settings in it, which is not safe across threads. So we copy
        # it, and make one call now to fix those settings.
        self.tokenizer = tokenizer = deepcopy(tokenizer)
        self._anchor = self.encode("a", add_special_tokens=False)
        marked = self.encode("a", add_special_tokens=True)
        start = next((place for place in range(len(marked)) if marked[place:][: len(self._anchor)] == self._anchor), 0)
        self._opening = marked[:start] or [tokenizer.bos_token_id]
        self.special_texts: dict[int, str] = {
            token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        is_plain = all(
            getattr(type(tokenizer), name) is getattr(PreTrainedTokenizerFast, name) for name in ("decode", "_decode")
        )
        self._backend = tokenizer.backend_tokenizer if is_plain else None
        self._unmarked_ends = {each for each in eos_ids if 0 <= each < len(tokenizer)} - self.special_texts.keys()
        self.special_texts |= {token_id: self.decode([token_id], False) for token_id in self._unmarked_ends}
        self._anchor_text = self.decode(self._anchor, True)
        self._token_texts = TokenTexts(tokenizer)
        self.text_of = cache(self._text_of)
        self.bytes_of = cache(self._bytes_of)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encoding = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return list(encoding["input_ids"])

    def is_far_over(self, text: str, num_tokens: int) -> bool:
        """Whether a long text clearly has more tokens than that. It tokenizes little more than so many."""
        is_long = len(text) > _SLICE_CHARACTERS and len(text.encode()) > num_tokens
        return is_long and self._size_of_end(text, num_tokens) < len(text)

    def last_tokens(self, prompt: str | list[int], add_special_tokens: bool, count: int) -> list[int]:
        """Cuts a prompt from the left. Like the tokenizer's own truncation, it keeps the special tokens around it."""
        if not isinstance(prompt, str):
            token_ids = prompt
        elif self.is_far_over(prompt, count):
            start = self.encode(prompt[:_TOKENS_NEAR_A_CUT], add_special_tokens)[: len(self._opening)]
            token_ids = start + self.encode(prompt[-self._size_of_end(prompt, count) :], add_special_tokens)
        else:
            token_ids = self.encode(prompt, add_special_tokens)
        if len(token_ids) <= count:
            return token_ids
        opening = self._opening if token_ids[: len(self._opening)] == self._opening else []
        return (opening + token_ids[len(token_ids) - count + len(opening) :])[:count]

    def spans(self, text: str, add_special_tokens: bool) -> Iterator[dict[str, Any]]:
        """Each token with the text that it covers, and where that lies in UTF-8 bytes."""
        if not self.tokenizer.is_fast:
            for token_id in self.encode(text, add_special_tokens):
                yield {"id": token_id, "text": "", "start": 0, "stop": 0}
            return
        encoding = self.tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_attention_mask=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        sizes = (len(character.encode()) for character in text)
        byte_offsets = range(len(text) + 1) if text.isascii() else list(accumulate(sizes, initial=0))
        for token_id, (start, stop) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True):
            yield {"id": token_id, "text": text[start:stop], "start": byte_offsets[start], "stop": byte_offsets[stop]}

    def decode(self, token_ids: list[int], skip_special_tokens: bool, **_: Any) -> str:
        """The engine's detokenizer calls this, which skips transformers' wrapper because that triples the cost."""
        if skip_special_tokens and self._unmarked_ends:
            token_ids = [token_id for token_id in token_ids if token_id not in self._unmarked_ends]
        if self._backend:
            return str(self._backend.decode(token_ids, skip_special_tokens))
        return str(self.tokenizer.decode(token_ids, skip_special_tokens, clean_up_tokenization_spaces=False))

    def _size_of_end(self, text: str, num_tokens: int) -> int:
        """How many of the last characters are sure to hold that many tokens. It may be all of them."""
        size = count = 0
        while size < len(text) and count <= num_tokens:
            part = text[max(0, len(text) - size - _SLICE_CHARACTERS) : len(text) - size]
            size, count = size + len(part), count + len(self.encode(part, False)) - _TOKENS_NEAR_A_CUT
        return size

    def _text_of(self, token_id: int) -> str:
        """A token's text as it would read in the middle of a sentence, with any leading space."""
        if token_id in self.special_texts:
            return self.special_texts[token_id]
        return self.decode([*self._anchor, token_id], skip_special_tokens=True).removeprefix(self._anchor_text)

    def _bytes_of(self, token_id: int) -> bytes:
        """What a token adds to a text in UTF-8, which may be a part of a character."""
        if token_id in self.special_texts:
            return b""
        text = self.text_of(token_id)
        if "\ufffd" in text and self._token_texts.spelled(text) != text:
            return (self._token_texts[token_id] or "").encode("latin-1")
        return text.encode()
