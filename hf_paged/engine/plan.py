"""What the scheduler takes and what it decides, in integers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hf_paged.cache.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    block_size: int
    num_blocks: int
    max_batch_tokens: int
    max_sequences: int
    swap_blocks: int = 0
    prefix_caching: bool = True
    retained_blocks: int = 0  # See `BlockPool.num_retained`.


class Swapped(NamedTuple):
    ticket: int
    num_blocks: int
    tables: list[list[int]]  # For each sequence, its blocks' positions in the saved copy.


class Group:
    """Sequences that get their tokens in the same step, and are preempted together: beams, samples or lockstep rows."""

    __slots__ = ("draft", "scores_prompt", "sequences", "swapped", "was_admitted", "width")

    def __init__(self, sequences: list[Sequence], width: int) -> None:
        self.sequences = sequences
        self.width = width  # The most sequences it will have.
        self.draft: list[int] = []  # Guesses at a lone sequence's next tokens, to verify if the step has room.
        self.scores_prompt = False  # While set, every token is computed, cached or not, and gets logits.
        self.swapped: Swapped | None = None
        self.was_admitted = False

    def forget_blocks(self) -> None:
        """For when their pool is gone."""
        self.swapped = None
        for sequence in self.sequences:
            sequence.forget_blocks()


class Chunk(NamedTuple):
    """Compute `sequence.tokens[start:end]`, then `draft`. The last `num_logits` positions need logits."""

    group: Group
    sequence: Sequence
    start: int
    end: int
    draft: list[int]
    num_logits: int


@dataclass
class Plan:
    """One step, in the order in which it must be carried out."""

    dropped_swaps: list[int] = field(default_factory=list)
    swap_outs: list[tuple[int, list[int]]] = field(default_factory=list)  # ticket, blocks
    swap_ins: list[tuple[int, list[int], list[int]]] = field(default_factory=list)  # ticket, positions, blocks
    copies: list[int] = field(default_factory=list)  # source, target, source, ...
    chunks: list[Chunk] = field(default_factory=list)
    num_tokens: int = 0
    choosing: list[Group] = field(default_factory=list)  # Those whose sequences all get logits, in row order.
    rejected: list[Group] = field(default_factory=list)  # Too large for a pool that has shrunk since they came.


@dataclass
class Counters:
    peak_blocks_used: int = 0
    steps: int = 0
    computed_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    swapped_blocks: int = 0
    fallbacks: int = 0


def blocks_needed(prompt_len: int, max_new_tokens: int, width: int, block_size: int) -> int:
    """The most that `width` continuations of a prompt can hold at once. The last token is never cached."""
    shared = prompt_len // block_size
    own = -(-(prompt_len + max_new_tokens - 1) // block_size) - shared
    return shared + own * (width if max_new_tokens > 1 else 1)
