"""Scoring given tokens in a step, and keeping a prompt's scores beside its blocks in the prefix cache."""

from typing import Any, NamedTuple

from torch import Tensor

from hf_paged.decoding.scoring import TokenScores, Top, score_tokens
from hf_paged.ops.interface import Ops
from hf_paged.scheduling.block_pool import BlockPool
from hf_paged.scheduling.output import Chunk, SchedulerOutput
from hf_paged.scheduling.scheduler import Scheduler
from hf_paged.scheduling.sequence import UNSCORED, Sequence


class BlockScores(NamedTuple):
    """What the logits at a block's positions gave. The last of them scored the token after the block."""

    next_token: int
    top_n: int
    logprobs: list[float]
    top: list[Top]


def score_step(ops: Ops, scheduler: Scheduler[Any], output: SchedulerOutput[Any], logits: Tensor) -> None:
    """Give every request the scores that the step's logits hold for it, in one pass over them."""
    rows, token_ids, slots, scored, end_row = [], [], [], [], 0
    for chunk in output.chunks:
        end_row += chunk.num_logits
        if chunk.sequence.first_scored < chunk.end:
            scored.append(chunk)
            scores, index = chunk.group.token_scores, chunk.group.sequences.index(chunk.sequence)
            for position, token_id, slot in scores.between(index, chunk.end - chunk.num_logits, chunk.end):
                rows.append(end_row - chunk.end + position)
                token_ids.append(token_id)
                slots.append((scores, slot))
    if rows:
        top_n = max(chunk.group.token_scores.top_n for chunk in scored)
        for (scores, slot), logprob, top in zip(slots, *score_tokens(ops, logits, rows, token_ids, top_n), strict=True):
            scores.logprobs[slot], scores.top[slot] = logprob, top[: scores.top_n]
    for chunk in scored:
        if chunk.group.chooses_tokens:
            _note_scores(chunk, scheduler.pool, scheduler.limits.block_size)
        chunk.sequence.first_scored = chunk.end if chunk.end < len(chunk.sequence.tokens) else UNSCORED


def recall_scores(sequence: Sequence, scores: TokenScores, pool: BlockPool, block_size: int) -> bytes | None:
    """Take a prompt's next scores from the cache. Returns the key of the first block for which it has none."""
    for index in range(sequence.first_scored // block_size, (len(sequence.tokens) - 1) // block_size):
        key, start, end = sequence.block_key(index, block_size), index * block_size, (index + 1) * block_size
        known: BlockScores | None = pool.find_note(key)
        if not known or known.next_token != sequence.tokens[end] or known.top_n < scores.top_n:
            return key
        scores.logprobs[start:end] = known.logprobs
        scores.top[start:end] = [top[: scores.top_n] for top in known.top]
        sequence.first_scored = end
    return None


def _note_scores(chunk: Chunk, pool: BlockPool, block_size: int) -> None:
    sequence, scores = chunk.sequence, chunk.group.token_scores
    for index in range(sequence.first_scored // block_size, min(chunk.end, len(sequence.tokens) - 1) // block_size):
        start, end = index * block_size, (index + 1) * block_size
        known = BlockScores(sequence.tokens[end], scores.top_n, scores.logprobs[start:end], scores.top[start:end])
        pool.attach_note(sequence.block_key(index, block_size), known)
