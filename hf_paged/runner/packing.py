"""From a `SchedulerOutput` to a `ModelInput`. It runs in every step, so it works a column at a time where it can."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from hf_paged.models.model_input import ModelInput
from hf_paged.ops.interface import Ops
from hf_paged.runner.buckets import Bucket
from hf_paged.scheduling.output import Chunk, SchedulerOutput

_UNKNOWN = -1  # In place of a token that only the device knows.


class _Columns(NamedTuple):
    token_ids: list[int]
    positions: list[int]
    slots: list[int]
    query_starts: list[int]
    context_lens: list[int]
    logit_rows: list[int]
    max_query_len: int
    unknown: list[int]  # The places of the tokens that only the device knows.
    newest_rows: list[int]  # And where it has them.


def is_decode(output: SchedulerOutput[Any]) -> bool:
    """Whether every token is a sequence's latest, or a guess at the following ones."""
    if sum([chunk.num_logits for chunk in output.chunks]) != output.num_tokens:
        return False
    return output.num_tokens == len(output.chunks) or all(chunk.end == chunk.start + 1 for chunk in output.chunks)


def long_chunks(output: SchedulerOutput[Any], ops: Ops) -> tuple[tuple[int, int, int, int], ...]:
    """As `AttentionBatch` has them, for a step without padding."""
    found, first_token, table_start = [], 0, 0
    for _, sequence, start, end, draft, _ in output.chunks if output.num_tokens > len(output.chunks) else ():
        context_len = end + len(draft)
        if ops.is_long_chunk(context_len - start, context_len):
            found.append((first_token, context_len - start, context_len, table_start))
        first_token += context_len - start
        table_start += len(sequence.blocks)
    return tuple(found)


def pack(
    output: SchedulerOutput[Any], block_size: int, bucket: Bucket | None = None, extra: "array[int] | None" = None,
    adapter_names: Sequence[str | None] = (None,),
) -> ModelInput:  # fmt: skip
    """Lay the chunks' tokens end to end, and pad them to the bucket. Padding takes the last of `adapter_names`."""
    chunks = output.chunks
    if bucket and bucket.is_decode and output.num_tokens > len(chunks):
        chunks = list(_single(chunks))
    tables = [chunk.sequence.blocks for chunk in chunks]
    columns = _decode_columns(chunks, tables, block_size) or _chunk_columns(chunks, block_size)
    token_ids, positions, slots, query_starts, context_lens, logit_rows, max_query_len, unknown, newest_rows = columns
    table_starts = list(accumulate(map(len, tables), initial=0))[:-1]
    choices = _choices(chunks, adapter_names)
    num_wanted = len(logit_rows)
    if bucket:
        _pad(columns, bucket)
        table_starts += [0] * (bucket.num_sequences - len(chunks))
        choices += [len(adapter_names) - 1] * (bucket.num_tokens - len(choices)) if len(adapter_names) > 1 else []
        max_query_len = 1 if bucket.is_decode else bucket.num_tokens
    indices = array("i")
    for column in (token_ids, positions, slots, query_starts, context_lens, table_starts, logit_rows, choices):
        indices.frombytes(_as_int32(column))
    indices.frombytes(b"".join(tables or [array("i", [0])]))
    indices.extend([0] * (-len(indices) % 4))
    if extra is not None:
        indices += extra
    if unknown and unknown[-1] == len(unknown) - 1:
        unknown = []
    indices.frombytes(_as_int32(output.copies + newest_rows + unknown))
    stateful = output.chunks if output.num_states else ()
    return ModelInput(
        torch.frombuffer(indices, dtype=torch.int32),
        num_tokens=len(token_ids),
        num_sequences=len(context_lens),
        num_logits=len(logit_rows),
        max_query_len=max_query_len,
        adapter_names=list(adapter_names),
        tail_sizes=[len(extra or ()), len(output.copies), len(newest_rows), len(unknown)],
        num_wanted=num_wanted if bucket else None,
        dropped_swaps=output.dropped_swaps,
        swap_outs=output.swap_outs,
        swap_ins=output.swap_ins,
        state_slots=[chunk.sequence.state for chunk in stateful],
        num_states=output.num_states,
        state_copies=output.state_copies,
        new_states=[chunk.sequence.state for chunk in stateful if chunk.start == 0],
    )


def _as_int32(values: list[int]) -> bytes:
    return struct.pack(f"{len(values)}i", *values)  # In less than half the time of an array's `fromlist`.


def _decode_columns(chunks: list[Chunk], tables: "list[array[int]]", size: int) -> _Columns | None:
    """None unless each chunk is one of its sequence's tokens, with logits."""
    count = len(chunks)
    _, sequences, starts, ends, drafts, num_logits = zip(*chunks, strict=True) if chunks else [()] * 6
    if any(drafts) or num_logits.count(1) != count or sum(ends) - sum(starts) != count:
        return None
    token_ids = [x.tokens[at] if at < len(x.tokens) else _UNKNOWN for x, at in zip(sequences, starts, strict=True)]
    slots = [table[at // size] * size + at % size for table, at in zip(tables, starts, strict=True)]
    rows = list(range(count))
    unknown = [row for row in rows if token_ids[row] == _UNKNOWN]
    newest_rows = [sequences[row].newest_row for row in unknown]
    return _Columns(token_ids, list(starts), slots, [*rows, count], list(ends), rows, 1, unknown, newest_rows)


def _chunk_columns(chunks: list[Chunk], size: int) -> _Columns:
    token_ids, positions, slots, lengths, context_lens, logit_rows, unknown, newest = (list[int]() for _ in range(8))
    for _, sequence, start, end, draft, num_logits in chunks:
        token_ids += sequence.tokens[start:end]
        if start < end > len(sequence.tokens):
            unknown.append(len(token_ids))
            newest.append(sequence.newest_row)
            token_ids.append(_UNKNOWN)
        token_ids += draft
        end += len(draft)
        positions += range(start, end)
        for first in range(start - start % size, end, size):
            offset = sequence.blocks[first // size] * size - first
            slots += range(offset + max(first, start), offset + min(first + size, end))
        logit_rows += range(len(token_ids) - num_logits, len(token_ids))
        lengths.append(end - start)
        context_lens.append(end)
    query_starts = list(accumulate(lengths, initial=0))
    return _Columns(token_ids, positions, slots, query_starts, context_lens, logit_rows, max(lengths), unknown, newest)


def _choices(chunks: list[Chunk], names: Sequence[str | None]) -> list[int]:
    """Each token's place in `names`, unless there is only one."""
    choices: list[int] = []
    places = {name: place for place, name in enumerate(names)}
    for _, sequence, start, end, draft, _ in chunks if len(names) > 1 else ():
        choices += [places[sequence.adapter]] * (end - start + len(draft))
    return choices


def _pad(columns: _Columns, bucket: Bucket) -> None:
    """Padding tokens are written nowhere. In a decode step each is a sequence with no context. In any other they
    belong to no sequence, and the padding sequences have no tokens."""
    token_ids, positions, slots, query_starts, context_lens, logit_rows, *_ = columns
    num_tokens, num_empty = len(token_ids), bucket.num_sequences - len(context_lens)
    for column, value in ((token_ids, 0), (positions, 0), (slots, -1)):
        column += [value] * (bucket.num_tokens - num_tokens)
    context_lens += [0] * num_empty
    if bucket.is_decode:
        query_starts += range(num_tokens + 1, bucket.num_tokens + 1)
        logit_rows += range(num_tokens, bucket.num_tokens)
    else:
        query_starts += [num_tokens] * num_empty
        logit_rows += (logit_rows[-1:] or [0]) * (bucket.num_sequences - len(logit_rows))


def _single(chunks: list[Chunk]) -> Iterator[Chunk]:
    """A decode graph has one token in each sequence. So each guess becomes a sequence, over the same blocks."""
    for chunk in chunks:
        yield chunk._replace(draft=[], num_logits=1) if chunk.draft else chunk
        for position, token_id in enumerate(chunk.draft, chunk.end):
            yield Chunk(chunk.group, chunk.sequence, position, position, [token_id], 1)
