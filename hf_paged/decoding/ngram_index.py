"""What has followed each short run of tokens in the texts that were read."""

from collections.abc import Sequence

MAX_MATCH = 4  # Longer matches predict hardly better, and each length costs an entry for every token.
MAX_VOTES = 3
_TOKEN_BITS = 32


class NGramIndex:
    """Keeps one likely successor for each n-gram, at a constant cost a token.

    A successor gains a vote whenever it comes again and loses one whenever another comes, which replaces it once it
    has none. Keys and values are plain integers, so the garbage collector has nothing to look through.
    """

    def __init__(self) -> None:
        self._successors: dict[int, int] = {}  # The token id times `MAX_VOTES`, plus its votes beyond the first.

    def read(self, tokens: Sequence[int], position: int) -> None:
        """Note that `tokens[position]` has followed the tokens before it."""
        successors, token_id = self._successors, tokens[position]
        for key in _keys(tokens, position):
            known, spare_votes = divmod(successors.get(key, -MAX_VOTES), MAX_VOTES)
            if known == token_id:
                successors[key] += spare_votes < MAX_VOTES - 1
            elif spare_votes:
                successors[key] -= 1
            else:
                successors[key] = token_id * MAX_VOTES

    def predict(self, tokens: Sequence[int], position: int) -> tuple[int, int, int] | None:
        """A guess at `tokens[position]`, the length of the match that it rests on, and its votes."""
        keys = _keys(tokens, position)
        for length in range(len(keys), 0, -1):
            if (found := self._successors.get(keys[length - 1])) is not None:
                return found // MAX_VOTES, length, found % MAX_VOTES + 1
        return None


def _keys(tokens: Sequence[int], end: int) -> list[int]:
    """One for each n-gram that ends there, the shortest first. The leading 1 keeps the lengths apart."""
    key = 1
    return [key := key << _TOKEN_BITS | token_id for token_id in reversed(tokens[max(0, end - MAX_MATCH) : end])]
