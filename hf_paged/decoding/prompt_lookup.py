"""Guessing the next tokens from an earlier place where the sequence said the same."""

from array import array


class PromptLookup:
    """Serves one sequence, which only ever grows.

    It indexes the sequence in a suffix automaton, at a constant cost a token for any `max_ngram_size`. A state stands
    for the n-grams that end at the same places. Its link is the state of their longest ending that also ends elsewhere.
    """

    def __init__(self, num_tokens: int, max_ngram_size: int) -> None:
        self.num_tokens = num_tokens
        self.max_ngram_size = max_ngram_size
        # By state. State 0 is the empty n-gram.
        self._moves: list[dict[int, int]] = [{}]  # The state that each further token leads to.
        self._links = [-1]
        self._sizes = [0]  # Of the state's longest n-gram.
        self._first_ends = [0]
        self._whole = 0  # The state of the whole sequence.
        self._ending = 0  # The state of its last `max_ngram_size` tokens.

    def draft(self, tokens: "array[int]", limit: int) -> list[int]:
        """What followed the first earlier occurrence of the longest ending that has one: `limit` tokens at most."""
        for length in range(self._sizes[self._whole], len(tokens)):
            self._append(tokens[length])
            # Appending may have split the ending's state in two.
            before = self._shortened(self._ending, min(length, self.max_ngram_size))
            self._ending = self._shortened(self._moves[before][tokens[length]], min(length + 1, self.max_ngram_size))
        # The n-grams in the state of the whole sequence occur nowhere else.
        state = self._links[self._whole] if self._ending == self._whole else self._ending
        if state <= 0:
            return []
        start = self._first_ends[state]
        return tokens[start : start + min(self.num_tokens, limit)].tolist()

    def _shortened(self, state: int, size: int) -> int:
        """The state of the last `size` tokens of this state's n-grams."""
        while state and self._sizes[self._links[state]] >= size:
            state = self._links[state]
        return state

    def _append(self, token_id: int) -> None:
        moves, links, sizes, state = self._moves, self._links, self._sizes, self._whole
        self._whole = whole = self._add_state({}, 0, sizes[state] + 1, sizes[state] + 1)
        while state >= 0 and token_id not in moves[state]:
            moves[state][token_id] = whole
            state = links[state]
        if state < 0:
            return
        links[whole] = known = moves[state][token_id]
        if sizes[known] > sizes[state] + 1:  # Only its shorter n-grams end here too, so they get a state of their own.
            shorter = self._add_state(moves[known].copy(), links[known], sizes[state] + 1, self._first_ends[known])
            links[whole] = links[known] = shorter
            while state >= 0 and moves[state].get(token_id) == known:
                moves[state][token_id] = shorter
                state = links[state]

    def _add_state(self, moves: dict[int, int], link: int, size: int, first_end: int) -> int:
        self._moves.append(moves)
        self._links.append(link)
        self._sizes.append(size)
        self._first_ends.append(first_end)
        return len(self._moves) - 1
