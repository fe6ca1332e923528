"""A step as the model takes it, and what the model gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.lazy import lazy_property
from hf_paged.ops.operands import AdapterBatch, AttentionBatch


@dataclass
class ModelInput:
    """The step's indices lie end to end in one int32 tensor, so that they reach a device in one copy.

    `indices` holds token ids, positions, slots, query starts, context lengths, table starts, logit rows, the tokens'
    adapters, the block tables and then a tail that the forward does not read. Up to the tables, their places depend on
    the counts alone, which lets a CUDA graph replay any step with the same counts.
    """

    indices: Tensor
    num_tokens: int
    num_sequences: int
    num_logits: int
    max_query_len: int
    adapter_names: list[str | None] = field(default_factory=lambda: [None])  # None stands for the active ones.
    # Of the caller's extra values, the pairs of blocks to copy, the rows of `newest` to take, and the tokens that take
    # them, which are left out if they are the first ones.
    tail_sizes: list[int] = field(default_factory=lambda: [0] * 4)
    long_chunks: tuple[tuple[int, int, int, int], ...] = ()  # As in `AttentionBatch`.
    newest: Tensor | None = None  # What the step before has chosen, if the host does not know that yet.
    embeddings: list[tuple[int, Tensor]] = field(default_factory=list)  # Tokens given as embeddings, by first row.
    rope_lengths: list[int] = field(default_factory=list)  # For each token, if the step needs it. See `rope`.
    state_slots: list[int] = field(default_factory=list)  # For each sequence, if the model has states.
    wants_hidden_states: bool = False
    num_wanted: int | None = None  # Set if the step is padded for a graph: how many of its logits' rows are real.

    # To do in the cache before the forward, as in `SchedulerOutput`.
    num_blocks: int = 0  # Grow it to this size.
    dropped_swaps: list[int] = field(default_factory=list)
    swap_outs: list[tuple[int, list[int]]] = field(default_factory=list)
    swap_ins: list[tuple[int, list[int], list[int]]] = field(default_factory=list)
    loads: list[tuple[list[int], list[tuple[Tensor, Tensor]]]] = field(default_factory=list)  # blocks, their contents
    num_states: int = 0  # Grow the states to this many slots.
    state_copies: list[int] = field(default_factory=list)
    new_states: list[int] = field(default_factory=list)  # Slots to fill with zeros.

    @property
    def token_ids(self) -> Tensor:
        return self._columns[0]

    @property
    def positions(self) -> Tensor:
        return self._columns[1]

    @property
    def logit_rows(self) -> Tensor:
        """The tokens that need logits, ascending."""
        return self._columns[6]

    @lazy_property
    def head_rows(self) -> Tensor | None:
        """The tokens that go through the head, or None for all. Not every model takes an empty list of rows."""
        if self.num_logits == self.num_tokens:
            return None
        return self.logit_rows if self.num_logits else self.logit_rows.new_zeros(1)

    @property
    def extra(self) -> Tensor | None:
        return self._tail(0)

    @property
    def copies(self) -> Tensor | None:
        return None if (blocks := self._tail(1)) is None else blocks.view(-1, 2)

    def fill_in_newest(self) -> None:
        if (rows := self._tail(2)) is not None:
            assert self.newest is not None
            newest = self.newest.to(rows.device)
            if (places := self._tail(3)) is None:
                torch.index_select(newest, 0, rows, out=self.indices[: self.tail_sizes[2]])
            else:
                self.token_ids[places] = newest.index_select(0, rows)

    @lazy_property
    def batch(self) -> AttentionBatch:
        _, _, slots, query_starts, context_lens, table_starts, _, _, tables = self._columns
        return AttentionBatch(
            slots, query_starts, context_lens, table_starts, tables, self.max_query_len, long_chunks=self.long_chunks
        )

    def adapter_batch(self) -> AdapterBatch:
        return AdapterBatch(self.adapter_names, self._columns[7] if len(self.adapter_names) > 1 else None)

    def _tail(self, part: int) -> Tensor | None:
        size, start = self.tail_sizes[part], -sum(self.tail_sizes[part:])
        return self.indices[start : start + size or None] if size else None

    @lazy_property
    def _columns(self) -> tuple[Tensor, ...]:
        tokens, sequences = self.num_tokens, self.num_sequences
        choices = tokens if len(self.adapter_names) > 1 else 0
        sizes = [tokens, tokens, tokens, sequences + 1, sequences, sequences, self.num_logits, choices]
        return self.indices.split_with_sizes([*sizes, len(self.indices) - sum(sizes)])


class ModelOutput(NamedTuple):
    logits: Tensor  # float32 [num_logits, vocabulary], which the engine may overwrite
    hidden_states: tuple[Tensor, ...] = ()  # If asked for: [..., 1, num_tokens, features] for each layer
    extra: Tensor | None = None  # What the caller sent along, on a 16-byte boundary. The next step may overwrite it.
