"""Choosing a step's tokens on a card, in one launch for which the host does not wait."""

from array import array
from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from hf_paged.decoding.token_query import Candidates, TokenQuery
from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.cuda.pick_table import BEST, BEST_WITH_LOGPROB, DRAW, EDITS, NO_EDITS, SETTINGS
from hf_paged.ops.interface import Ops
from hf_paged.ops.transfer import upload

_GREEDY = [SETTINGS.pack(mode, 0, 0.0, 1.0, 1.0, 0.0) for mode in (BEST, BEST_WITH_LOGPROB)]


def choose_on_card(ops: CudaOps, logits: Tensor, queries: Sequence[TokenQuery]) -> list[Candidates]:
    """`choose`, with one upload and one wait. Only the rows that want several candidates need more than the kernel."""
    vocab_size = logits.shape[1]
    table = torch.frombuffer(pick_table(queries, vocab_size), dtype=torch.int32)
    picks = pick(ops, logits, upload(table, logits.device))
    listed = [row for row, query in enumerate(queries) if query.num_candidates > 1 and query.sampling is None]
    if not listed:
        return as_candidates(picks.cpu())
    first, count = listed[0], min(max(queries[row].num_candidates for row in listed), vocab_size)
    scores, token_ids = logits[first : listed[-1] + 1].topk(count)
    together = torch.cat((picks.flatten(), scores.view(torch.int32).flatten(), token_ids.int().flatten())).cpu()
    answers = as_candidates(together[: picks.numel()].view(-1, 2))
    score_bits, ids = together[picks.numel() :].view(2, -1, count)
    all_ids, all_scores = ids.tolist(), score_bits.view(torch.float32).tolist()
    for row in listed:
        best = all_scores[row - first]
        # The kernel has found the best token's log-probability.
        logsumexp = best[0] - answers[row].scores[0] if queries[row].normalized else 0.0
        answers[row] = Candidates(all_ids[row - first], best, logsumexp)
    return answers


def can_pick(ops: Ops) -> bool:
    """Whether the backend has the kernel, which gives one token a row."""
    return isinstance(ops, CudaOps)


def pick_table(queries: Sequence[TokenQuery], vocab_size: int) -> "array[int]":
    """All that `pick` needs to know of the queries, as int32."""
    rows, tail, pack = [], _Tail(vocab_size), SETTINGS.pack
    bans: dict[tuple[int, ...], bytes] = {(): NO_EDITS}
    for query in queries:
        if (params := query.sampling) is None:
            rows.append(_GREEDY[query.normalized])
        else:
            top_k = params.top_k if params.top_k < vocab_size else 0
            rows.append(pack(DRAW, top_k, query.uniform, params.temperature, params.top_p, params.min_p))
        if query.repetition_penalty != 1 or query.frequency_penalty or query.presence_penalty or query.mask:
            rows.append(tail.add(query))
        else:  # Under `min_new_tokens`, most rows ban the same tokens.
            rows.append(bans.get(query.banned) or bans.setdefault(query.banned, tail.add(query)))
    table = array("i", b"".join(rows))
    table += tail.words
    return table


def pick(ops: Ops, logits: Tensor, table: Tensor, newest: Tensor | None = None) -> Tensor:
    """int32 `[rows, 2]`: each row's token id, and the bits of its float32 score. It overwrites `logits`.

    `table` is `pick_table`'s, on the device. `newest` holds the tokens that the queries' `newest_row` stand for.
    """
    assert isinstance(ops, CudaOps)
    return ops.pick(logits, table, newest)


def as_candidates(picks: Tensor) -> list[Candidates]:
    """`pick`'s result, once it is on the host."""
    values = picks.numpy()
    return list(map(Candidates, values[:, :1].tolist(), values[:, 1:].view(np.float32).tolist(), repeat(0.0)))


class _Tail:
    """The lists and masks at the table's end. Rows that have the same ban or mask share it."""

    def __init__(self, vocab_size: int) -> None:
        self.words = array("i")
        self._mask_bytes = -(-vocab_size // 32) * 4
        self._starts: dict[bytes | tuple[int, ...], int] = {}

    def add(self, query: TokenQuery) -> bytes:
        """Returns the row's `EDITS`."""
        words, starts, banned, mask = self.words, self._starts, query.banned, query.mask
        if banned not in starts:
            starts[banned] = len(words)
            words.extend(banned)
        if mask and mask not in starts:
            starts[mask] = len(words)
            words.frombytes(mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0"))
        start = len(words)
        if query.penalized:
            words.frombytes(np.frombuffer(query.penalized, dtype=np.int64).astype(np.int32).tobytes())
        penalized, counted = (start, len(words) - start), (len(words), len(query.counted or ()))
        if query.counted and query.counts:
            words += query.counted
            words += query.counts
        return EDITS.pack(
            query.repetition_penalty, query.frequency_penalty, query.presence_penalty, query.newest_row, *penalized,
            *counted, starts[banned], len(banned), starts[mask] if mask else -1,
        )  # fmt: skip
