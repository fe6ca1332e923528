"""Guessing one request's next tokens, and how likely each guess is to be right."""

from array import array
from typing import NamedTuple

from hf_paged.decoding.ngram_index import MAX_MATCH, NGramIndex
from hf_paged.decoding.strategy import OutputRow

MAX_SAMPLES = 16  # How many of a prompt's samples are drafted from.
# How often a guess was right in a chat model's answers, by the length of its match and then by its votes. Each request
# starts from these, and moves this share of the way to each of its own outcomes.
_FIRST_RATES = ((0.15, 0.45, 0.7), (0.4, 0.6, 0.85), (0.55, 0.8, 0.9), (0.75, 0.9, 0.95))
_LEARNING_RATE = 0.05
# A long prompt may have come from the prefix cache in no time, so indexing it must not hold up any one step.
_MAX_READS_PER_STEP = 256
_MAX_TOKENS_PER_STEP = 16  # If more than these are new, they date from steps that had no room for guesses.


class Guess(NamedTuple):
    token_id: int
    chance: float  # That this guess and all before it are right.


class NGramDrafter:
    """Serves one sequence, which only ever grows. It reads nothing until it is asked for a draft.

    `samples` are continuations of the same prompt, which may still be growing. The sequence may be among them.
    """

    def __init__(self, samples: list[OutputRow]) -> None:
        self.samples = samples
        self._index = NGramIndex()
        self._rates: dict[tuple[int, int], float] = {}  # By the match's length and votes.
        # Of all recent guesses, how many were right and how many should have been. Where none is, this shows it sooner.
        self._num_right = self._num_expected = 0.0
        self._num_seen = 0
        self._seen_of_samples: dict[int, int] = {}
        self._backlog: list[tuple[array[int], int, int]] = []  # Stretches that are still to be indexed.

    def draft(self, tokens: "array[int]", limit: int, min_chance: float) -> list[Guess]:
        """At most `limit` guesses, as long as their chance is at least `min_chance`."""
        self._follow_samples(tokens)
        self._follow(tokens)
        self._read_backlog()
        tail, chance = tokens[-MAX_MATCH:], 1.0
        trust = min(1.0, (self._num_right + 1) / (self._num_expected + 1))
        guesses: list[Guess] = []
        while len(guesses) < limit and (found := self._index.predict(tail, len(tail))):
            token_id, length, votes = found
            if (chance := chance * trust * self._rate(length, votes)) < min_chance:
                break
            guesses.append(Guess(token_id, chance))
            tail.append(token_id)
        return guesses

    def _rate(self, length: int, votes: int) -> float:
        return self._rates.get((length, votes), _FIRST_RATES[length - 1][votes - 1])

    def _follow(self, tokens: "array[int]") -> None:
        """Each new token is compared with what the index would have said, drafted or not. So a request that has stopped
        guessing finds out, at no cost, when guesses would be right again."""
        start, self._num_seen = self._num_seen, len(tokens)
        if not start or len(tokens) - start > _MAX_TOKENS_PER_STEP:
            self._backlog.append((tokens, start, len(tokens)))
            return
        for position in range(start, len(tokens)):
            if found := self._index.predict(tokens, position):
                token_id, length, votes = found
                rate, is_right = self._rate(length, votes), token_id == tokens[position]
                self._rates[length, votes] = rate + _LEARNING_RATE * (is_right - rate)
                self._num_right += is_right - _LEARNING_RATE * self._num_right
                self._num_expected += rate - _LEARNING_RATE * self._num_expected
            self._index.read(tokens, position)

    def _follow_samples(self, own: "array[int]") -> None:
        for number, sample in enumerate(self.samples[:MAX_SAMPLES]):
            start, end = self._seen_of_samples.get(number, sample.prompt_len), len(sample.tokens)
            if sample.tokens is not own and start < end:
                self._backlog.append((sample.tokens, start, end))
                self._seen_of_samples[number] = end

    def _read_backlog(self) -> None:
        """The latest text comes first, since it predicts best."""
        allowed = _MAX_READS_PER_STEP
        while self._backlog and allowed:
            tokens, start, end = self._backlog.pop()
            if end - start > allowed:
                self._backlog.append((tokens, start, end - allowed))
                start = end - allowed
            for position in range(start, end):
                self._index.read(tokens, position)
            allowed -= end - start
