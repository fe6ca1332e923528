"""From a `SchedulerOutput` to a `ModelInput`."""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch

from hf_paged.models.model_input import ModelInput
from hf_paged.scheduling.output import Chunk, SchedulerOutput


def pack(
    output: SchedulerOutput[Any], block_size: int, num_padding: int | None = None, extra: "array[int] | None" = None
) -> ModelInput:
    """Lay the chunks' tokens end to end. A padding sequence has one token, which is written nowhere and gets logits."""
    token_ids, positions, slots, lengths, context_lens, table_starts, logit_rows = (list[int]() for _ in range(7))
    tables, unknown, newest_rows = array("i"), list[int](), list[int]()
    for _, sequence, start, end, draft, num_logits in output.chunks if num_padding is None else _single(output):
        blocks, tokens = sequence.blocks, sequence.tokens
        if is_unknown := start < end > len(tokens):
            unknown.append(len(token_ids) + end - start - 1)
            newest_rows.append(sequence.newest_row)
        if end - start == num_logits == 1:
            logit_rows.append(len(token_ids))
            token_ids.append(0 if is_unknown else tokens[start])
            positions.append(start)
            slots.append(blocks[start // block_size] * block_size + start % block_size)
        else:
            token_ids += tokens[start:end]
            token_ids += [0] * is_unknown + draft
            end += len(draft)
            positions += range(start, end)
            slots += [blocks[at // block_size] * block_size + at % block_size for at in range(start, end)]
            logit_rows += range(len(token_ids) - num_logits, len(token_ids))
        lengths.append(end - start)
        context_lens.append(end)
        table_starts.append(len(tables))
        tables += blocks
    for row in range(output.num_tokens, output.num_tokens + (num_padding or 0)):
        for column, value in ((token_ids, 0), (positions, 0), (slots, -1), (context_lens, 0), (table_starts, 0)):
            column.append(value)
        lengths.append(1)
        logit_rows.append(row)
    query_starts = list(accumulate(lengths, initial=0))
    indices = (
        array("i", token_ids + positions + slots + query_starts + context_lens + table_starts + logit_rows) + tables
    )
    if unknown and unknown[-1] == len(unknown) - 1:
        unknown = []
    tail = [len(output.copies), len(newest_rows), len(unknown)]
    indices.extend([0] * (-len(indices) % 4))
    if extra is not None:
        indices += extra
    indices.extend(output.copies + newest_rows + unknown)
    stateful = output.chunks if output.num_states else ()
    return ModelInput(
        torch.frombuffer(indices, dtype=torch.int32),
        num_tokens=len(token_ids),
        num_sequences=len(context_lens),
        num_logits=len(logit_rows),
        max_query_len=max(lengths, default=1),
        tail_sizes=[len(extra or ()), *tail],
        num_padding=num_padding,
        dropped_swaps=output.dropped_swaps,
        swap_outs=output.swap_outs,
        swap_ins=output.swap_ins,
        state_slots=[chunk.sequence.state for chunk in stateful],
        num_states=output.num_states,
        state_copies=output.state_copies,
        new_states=[chunk.sequence.state for chunk in stateful if chunk.start == 0],
    )


def _single(output: SchedulerOutput[Any]) -> Iterator[Chunk]:
    """A graph has one token in each sequence. So each guess becomes a sequence of its own, over the same blocks."""
    for chunk in output.chunks:
        yield chunk._replace(draft=[], num_logits=1) if chunk.draft else chunk
        for position, token_id in enumerate(chunk.draft, chunk.end):
            yield Chunk(chunk.group, chunk.sequence, position, position, [token_id], 1)
