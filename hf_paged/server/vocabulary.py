"""The tokenizer, for several threads at once."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from typing import Any

from transformers import PreTrainedTokenizerFast


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        # Calling a tokenizer stores truncation and padding settings in it, which is not safe across threads. So we copy
        # it, and make one call now to fix those settings.
        self.tokenizer = tokenizer = deepcopy(tokenizer)
        self._anchor = self.encode("a", add_special_tokens=False)
        self.special_texts: dict[int, str] = {
            token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        is_plain = all(
            getattr(type(tokenizer), name) is getattr(PreTrainedTokenizerFast, name) for name in ("decode", "_decode")
        )
        self._backend = tokenizer.backend_tokenizer if is_plain else None
        self.text_of = cache(self._text_of)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encoding = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return list(encoding["input_ids"])

    def spans(self, text: str, add_special_tokens: bool) -> Iterator[dict[str, Any]]:
        """Each token with the text that it covers, and where that lies in UTF-8 bytes."""
        if not self.tokenizer.is_fast:
            for token_id in self.encode(text, add_special_tokens):
                yield {"id": token_id, "text": "", "start": 0, "stop": 0}
            return
        encoding = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        byte_offsets = [0]
        for character in text:
            byte_offsets.append(byte_offsets[-1] + len(character.encode()))
        for token_id, (start, stop) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True):
            yield {"id": token_id, "text": text[start:stop], "start": byte_offsets[start], "stop": byte_offsets[stop]}

    def decode(self, token_ids: list[int], skip_special_tokens: bool, **_: Any) -> str:
        """The engine's detokenizer calls this, which skips transformers' wrapper because that triples the cost."""
        if self._backend:
            return str(self._backend.decode(token_ids, skip_special_tokens))
        return str(self.tokenizer.decode(token_ids, skip_special_tokens, clean_up_tokenization_spaces=False))

    def _text_of(self, token_id: int) -> str:
        """A token's text as it would read in the middle of a sentence, with any leading space."""
        if token_id in self.special_texts:
            return self.special_texts[token_id]
        return self.decode([*self._anchor, token_id], True).removeprefix(self.decode(self._anchor, True))
