"""Stop strings by the rules of stock's `StopStringCriteria`, without its tables over the whole vocabulary."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from hf_paged.decoding.token_texts import TokenTexts

_SEPARATOR = "\U0010ffff"  # Unicode promises that it is no character.
_vocabulary_texts: "WeakKeyDictionary[object, str]" = WeakKeyDictionary()


class StopStrings:
    """A row stops if one of the strings ends anywhere within its last token. The string may start in the prompt."""

    def __init__(self, texts: TokenTexts, strings: Sequence[str]) -> None:
        self._texts = texts
        self._given = strings
        self._strings = [texts.spelled(string) for string in strings]
        self.reach = max(map(len, self._strings))  # Stock looks back this many tokens, even if some are empty.
        self._starts_by_token: dict[int, list[str]] = {}

    def ends(self, tail: Sequence[int]) -> bool:
        """`tail` is a row's last `reach` tokens, or all if it has fewer."""
        starts = self._starts(tail[-1])
        return bool(starts) and any(self._precedes_last(start, tail) for start in starts)

    def can_end(self) -> bool:
        """Whether any token at all can end one of the strings. Stock refuses them otherwise."""
        if any(self._starts(token_id) for string in self._given for token_id in self._texts.encode(string)[::-1]):
            return True
        # The strings' own tokens nearly always settle it. If not, the vocabulary is read, once for each tokenizer.
        tokenizer = self._texts.tokenizer
        if tokenizer not in _vocabulary_texts:
            texts = map(self._texts.of_token, tokenizer.get_vocab())
            _vocabulary_texts[tokenizer] = "".join(_SEPARATOR + text for text in texts)
        vocabulary = _vocabulary_texts[tokenizer]
        return any(
            any(_SEPARATOR + string[-size:] in vocabulary for size in range(1, len(string))) or string in vocabulary
            for string in self._strings
        )

    def _starts(self, token_id: int) -> list[str]:
        """For each way in which a string can end within this token, the part of it that must come before the token."""
        if (starts := self._starts_by_token.get(token_id)) is None:
            text = self._texts[token_id] or ""
            starts = self._starts_by_token[token_id] = [
                string[:-size]
                for size in range(1, len(text) + 1)
                for string in self._strings
                if string[-1] == text[size - 1] and text.endswith(string[-size:], 0, size)
            ]
        return starts

    def _precedes_last(self, start: str, tail: Sequence[int]) -> bool:
        for place in range(len(tail) - 2, -1, -1):
            if not start or (text := self._texts[tail[place]]) is None:
                break
            if text.endswith(start):
                return True
            if not start.endswith(text):
                return False
            start = start.removesuffix(text)
        return not start
