"""A plan as one run of integers, so that it reaches a device in one copy."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.engine.plan import Plan
from hf_paged.models.step import StepInputs
from hf_paged.ops.interface import AttentionBatch


class StepShape(NamedTuple):
    num_tokens: int
    num_sequences: int
    num_logits: int
    max_query_len: int
    max_context_len: int


class PackedStep(NamedTuple):
    """`values` holds tokens, positions, slots, query starts, context lengths, table starts, logit rows, the block
    tables and then the pairs of blocks to copy. Up to the tables, their places depend on the shape alone."""

    shape: StepShape
    values: Tensor
    num_copies: int

    def copies(self, values: Tensor) -> Tensor:
        """The pairs, out of a copy of `values` that may be longer."""
        end = len(self.values)
        return values[end - 2 * self.num_copies : end].view(-1, 2)


class Order(NamedTuple):
    """All that a runner needs for a step. Of the plan it reads only the swaps and the number of tokens."""

    plan: Plan
    packed: PackedStep | None
    is_replayed: bool  # From a CUDA graph.
    embeddings: list[tuple[int, Tensor]]


def pack(plan: Plan, block_size: int, num_padding: int = 0) -> PackedStep:
    """Padding sequences have one token, which is written nowhere and gets logits."""
    token_ids, positions, slots, context_lens, table_starts, logit_rows, tables = (array("i") for _ in range(7))
    query_starts = array("i", [0])
    max_query_len = 1
    for _, sequence, start, end, draft, num_logits in plan.chunks:
        blocks, context_len = sequence.blocks, end + len(draft)
        if context_len == start + 1:
            token_ids.append(sequence.tokens[start])
            positions.append(start)
            slots.append(blocks[start // block_size] * block_size + start % block_size)
        else:
            token_ids += sequence.tokens[start:end]
            token_ids.extend(draft)
            positions.extend(range(start, context_len))
            slots.extend([blocks[at // block_size] * block_size + at % block_size for at in range(start, context_len)])
            max_query_len = max(max_query_len, context_len - start)
        num_tokens = len(token_ids)
        query_starts.append(num_tokens)
        context_lens.append(context_len)
        table_starts.append(len(tables))
        tables += blocks
        logit_rows.extend(range(num_tokens - num_logits, num_tokens))
    for row in range(plan.num_tokens, plan.num_tokens + num_padding):
        for column, value in ((token_ids, 0), (positions, 0), (slots, -1), (context_lens, 0), (table_starts, 0)):
            column.append(value)
        query_starts.append(row + 1)
        logit_rows.append(row)
    shape = StepShape(len(token_ids), len(context_lens), len(logit_rows), max_query_len, max(context_lens))
    values = token_ids + positions + slots + query_starts + context_lens + table_starts + logit_rows + tables
    values.extend(plan.copies)
    return PackedStep(shape, torch.frombuffer(values, dtype=torch.int32), len(plan.copies) // 2)


def unpack(values: Tensor, shape: StepShape, embeddings: list[tuple[int, Tensor]]) -> StepInputs:
    """Views of `values`, wherever they lie now."""
    tokens, sequences = shape.num_tokens, shape.num_sequences
    sizes = [tokens, tokens, tokens, sequences + 1, sequences, sequences, shape.num_logits]
    token_ids, positions, slots, query_starts, context_lens, table_starts, logit_rows, tables = values.split_with_sizes(
        [*sizes, len(values) - sum(sizes)]
    )
    batch = AttentionBatch(
        slots, query_starts, context_lens, table_starts, tables, shape.max_query_len, shape.max_context_len
    )
    return StepInputs(token_ids, positions, logit_rows, batch, embeddings)
