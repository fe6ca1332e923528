"""Sequences with their block tables, and the groups in which they are scheduled."""

from array import array
from enum import Enum, auto
from hashlib import sha256
from typing import Any, NamedTuple

from hf_paged.scheduling.block_pool import BlockPool

UNSCORED = 1 << 62  # Past any position.


class Sequence:
    """The first `num_computed` tokens have their keys and values in `blocks`; the rest are still to compute.

    Sequences share blocks by content only under the same `namespace`, which stands for everything besides the
    tokens that the contents depend on.
    """

    __slots__ = (
        "_keys", "adapter", "ahead_end", "blocks", "first_scored", "namespace", "newest_row", "num_computed",
        "num_freed", "past", "past_len", "prefill_len", "prompt_index", "state", "tokens",
    )  # fmt: skip

    def __init__(self, tokens: "array[int]", namespace: bytes, prompt_index: int = 0) -> None:
        self.tokens = tokens  # Not a copy: whoever chooses the tokens appends to it.
        self.namespace = namespace
        self.prompt_index = prompt_index
        self.adapter: str | None = None  # None for the active ones. The namespace must tell adapters apart.
        self.blocks = array("i")
        self.num_computed = 0
        self.newest_row = -1  # While only the device knows its next token: the place of that among a step's tokens.
        self.ahead_end = 0  # From this position on, a token is computed only once the host has seen it.
        self.first_scored = UNSCORED  # From this position on, every token needs logits, and so no cache can serve it.
        self.num_freed = 0  # How many leading blocks a window has left behind. Their ids stay in the table, unheld.
        self.prefill_len = len(tokens)  # How many tokens stock would compute in its first forward.
        self.state = -1  # The slot of its recurrent state, while it runs on a model that has one.
        # The keys and values that the caller gave for its first `past_len` tokens. Only the runner looks inside.
        self.past: Any = None
        self.past_len = 0
        self._keys: list[bytes] = []

    def block_key(self, index: int, block_size: int) -> bytes:
        """A digest of the namespace and every token up to the end of a full block."""
        keys = self._keys
        while len(keys) <= index:
            start = len(keys) * block_size
            parent = keys[-1] if keys else sha256(self.namespace).digest()
            keys.append(sha256(parent + self.tokens[start : start + block_size].tobytes()).digest())
        return keys[index]

    def num_reusable(self, block_size: int) -> int:
        """How many leading blocks others may have computed for it. The last token lies in a block of its own."""
        return min(len(self.tokens) - 1, self.first_scored) // block_size

    def fork(self, pool: BlockPool, dropped: "Sequence | None" = None) -> "Sequence":
        """The child takes over the holds of a sibling that is about to be `dropped`, as far as their tables agree. So
        beams pay for the blocks in which they differ, and not for their whole length."""
        child = Sequence(self.tokens, self.namespace, self.prompt_index)
        child.blocks, child.num_computed, child._keys = self.blocks[:], self.num_computed, self._keys[:]
        child.num_freed, child.prefill_len, child.ahead_end = self.num_freed, self.prefill_len, self.ahead_end
        child.past, child.past_len, child.adapter = self.past, self.past_len, self.adapter
        first = common = self.num_freed
        if dropped and dropped.num_freed == first:
            common = min(len(self.blocks), len(dropped.blocks))
            while common > first and self.blocks[common - 1] != dropped.blocks[common - 1]:
                common -= 1
            common = dropped.num_freed = common if self.blocks[first:common] == dropped.blocks[first:common] else first
        pool.share(self.blocks[common:])
        return child

    def free(self, pool: BlockPool) -> None:
        # Last block first: a prefix is of no use without its start, so the start is evicted last.
        pool.release(reversed(self.blocks[self.num_freed :]))
        self.forget_blocks()

    def free_before(self, index: int, pool: BlockPool) -> None:
        if index > self.num_freed:
            pool.release(reversed(self.blocks[self.num_freed : index]))
            self.num_freed = index

    def extend_namespace(self, suffix: bytes) -> None:
        self.namespace += suffix
        self._keys = []

    def forget_blocks(self) -> None:
        self.blocks = array("i")
        self.num_computed, self.num_freed, self.state = 0, 0, -1


class Status(Enum):
    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()  # It has run, has given up its blocks, and waits again.
    PAUSED = auto()  # The model has changed since it began. It goes on when its caller asks for more.
    FINISHED = auto()
    ABORTED = auto()
    FAILED = auto()


class Swapped(NamedTuple):
    ticket: int
    num_blocks: int
    tables: list[list[int]]  # For each sequence, its blocks' positions in the saved copy.


class SequenceGroup:
    """Sequences that get their tokens in the same step, and are preempted together: beams, samples or lockstep rows."""

    def __init__(self, sequences: list[Sequence], width: int) -> None:
        self.sequences = sequences
        self.width = width  # The most sequences it will have.
        self.status = Status.WAITING
        self.draft: list[int] = []  # Guesses at a lone sequence's next tokens, which the running step verifies.
        self.is_scored = False  # Whether any sequence may have a `first_scored`.
        self.chooses_tokens = True  # If not, the sequences' last tokens need no logits unless they are scored.
        self.is_extended = False  # Whether it has just been given runs of tokens, which have no blocks yet.
        self.runs_ahead = False  # Whether it may be in a step that is scheduled before the last one's tokens are known.
        self.swapped: Swapped | None = None

    def recall_scores(self, pool: BlockPool) -> bytes | None:
        """Move `first_scored` past what the pool's notes hold. Returns the key of a note that would take it further."""
        return None

    def forget_blocks(self) -> None:
        """Drop the block tables without freeing them, because their pool is gone."""
        self.swapped, self.draft = None, []
        for sequence in self.sequences:
            sequence.forget_blocks()
