"""Following a grammar, a token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from time import thread_time
from typing import TYPE_CHECKING

from hf_paged.decoding.grammar.errors import GrammarError
from hf_paged.decoding.grammar.masks import allows

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Masks are computed inside the step that all requests share. A usual one takes well under a millisecond.
_ALLOWANCE_PER_MASK_SECONDS = 0.01


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled constraint. Any number of requests may share it, since they work on copies of its matcher."""

    matcher: "LLMatcher"
    first_mask: bytes
    eos_ids: frozenset[int]
    spare_seconds: float | None  # How much CPU time a request's masks may take beyond their allowance.


class Position:
    """How far one row has come in its grammar."""

    __slots__ = ("_matcher", "grammar", "mask")

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.mask = grammar.first_mask  # A bit for each token that may come next.
        self._matcher: LLMatcher | None = None  # Made at the first token, so that a request which waits holds none.

    def fork(self) -> "Position":
        twin = Position(self.grammar)
        twin.mask, twin._matcher = self.mask, self._matcher and self._matcher.deep_copy()
        return twin

    def advance(self, token_id: int) -> None:
        """Take a token that the mask allows."""
        matcher = self._matcher = self._matcher or self.grammar.matcher.deep_copy()
        matcher.consume_token(token_id)
        self.mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(f"the constraint cannot be followed further: {matcher.get_error()}")

    def is_complete(self) -> bool:
        return (self._matcher or self.grammar.matcher.deep_copy()).is_accepting()

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def num_allowed(self, token_ids: list[int]) -> int:
        """How many of these could come next, one after the other."""
        return self._matcher.validate_tokens(token_ids) if self._matcher and token_ids else 0


class Positions:
    """The positions of a request's rows. A row that is free, has ended or has left its grammar has None."""

    def __init__(self, grammars: Sequence[Grammar | None]) -> None:
        self.rows = [Position(grammar) if grammar else None for grammar in grammars]
        self._spare_seconds = min((grammar.spare_seconds or inf for grammar in grammars if grammar), default=inf)
        self._seconds_left = self._spare_seconds

    def masks(self) -> list[bytes | None]:
        return [position.mask if position else None for position in self.rows]

    def follow(self, token_ids: list[int | None], parents: list[int] | None = None) -> None:
        """Each row continues its parent, by default itself, with its token. None ends it."""
        start, rows = thread_time(), self.rows
        if parents is not None:  # All forks are made before any parent moves on.
            rows, taken = [rows[parent] for parent in parents], set()
            for row, (parent, position) in enumerate(zip(parents, rows, strict=True)):
                if position and token_ids[row] is not None:
                    rows[row] = position.fork() if parent in taken else position
                    taken.add(parent)
        self.rows = [None] * len(rows)
        for row, (position, token_id) in enumerate(zip(rows, token_ids, strict=True)):
            if position and token_id is not None and allows(position.mask, token_id):
                position.advance(token_id)
                self.rows[row] = position
        allowance = _ALLOWANCE_PER_MASK_SECONDS * len(rows)
        self._seconds_left = min(self._spare_seconds, self._seconds_left + allowance - (thread_time() - start))
        if self._seconds_left < 0:
            raise GrammarError("the grammar is too costly to follow; simplify it")


def dead_end() -> GrammarError:
    return GrammarError(
        "the other settings leave no token that the constraint allows; leave out those that ban or force tokens, such "
        "as min_new_tokens, no_repeat_ngram_size and bad_words_ids"
    )
