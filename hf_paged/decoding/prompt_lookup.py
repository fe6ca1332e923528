"""Guessing the next tokens from an earlier place where the sequence said the same."""

from array import array
from dataclasses import dataclass


@dataclass(frozen=True)
class PromptLookup:
    num_tokens: int
    max_ngram_size: int

    def draft(self, tokens: "array[int]", limit: int) -> list[int]:
        """What followed the first earlier occurrence of the longest ending that has one: `limit` tokens at most."""
        text, width = tokens.tobytes(), tokens.itemsize
        for size in range(min(self.max_ngram_size, len(tokens) - 1), 0, -1):
            ending, found = text[-size * width :], -1
            while (found := text.find(ending, found + 1, len(text) - width)) >= 0:
                if found % width == 0:
                    start = found // width + size
                    return tokens[start : start + min(self.num_tokens, limit)].tolist()
        return []
