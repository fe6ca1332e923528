"""What the scheduler takes and what it decides, in integers."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from hf_paged.scheduling.sequence import Sequence, SequenceGroup

Group = TypeVar("Group", bound=SequenceGroup)


@dataclass(frozen=True)
class Limits:
    block_size: int
    num_blocks: int
    max_batch_tokens: int
    max_sequences: int
    swap_blocks: int = 0
    prefix_caching: bool = True
    retained_blocks: int = 0  # See `BlockPool.num_retained`.
    window: int = 0  # If set, no layer sees more than this many tokens, so the blocks before them are freed.
    has_states: bool = False  # Whether each sequence needs a slot for a recurrent state, beside its blocks.


class Chunk(NamedTuple):
    """Compute `sequence.tokens[start:end]`, then `draft`. The last `num_logits` positions need logits.

    In a step that is scheduled ahead, `start` may be `len(sequence.tokens)`: the token that the step before chooses.
    """

    group: Any  # The scheduler's `Group`. Python 3.10 has no generic named tuples.
    sequence: Sequence
    start: int
    end: int
    draft: list[int]
    num_logits: int


@dataclass
class SchedulerOutput(Generic[Group]):
    """One step, in the order in which it must be carried out."""

    dropped_swaps: list[int] = field(default_factory=list)
    swap_outs: list[tuple[int, list[int]]] = field(default_factory=list)  # ticket, blocks
    swap_ins: list[tuple[int, list[int], list[int]]] = field(default_factory=list)  # ticket, positions, blocks
    copies: list[int] = field(default_factory=list)  # source, target, source, ...
    loads: list[Sequence] = field(default_factory=list)  # Those whose blocks are to be filled with their `past`.
    num_states: int = 0  # How many slots for states need memory behind them.
    state_copies: list[int] = field(default_factory=list)  # source, target, source, ...
    chunks: list[Chunk] = field(default_factory=list)
    num_tokens: int = 0
    scored: list[Group] = field(default_factory=list)  # Those in the step that score given tokens.
    num_scored: int = 0  # How many positions get logits for that.
    choosing: list[Group] = field(default_factory=list)  # Those whose sequences all reach their ends, in row order.
    unpublished: list[Sequence] = field(default_factory=list)  # Those that fill a block with a token not yet known.
    num_admitted: int = 0  # How many groups join the batch, or come back to it.
    rejected: list[Group] = field(default_factory=list)  # They have outgrown the pool, or it has shrunk.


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


def blocks_in_window(window: int, block_size: int) -> int:
    """The most that one sequence needs at a time, if it computes its tokens a block at a time."""
    return -(-(window - 1) // block_size) + 1
