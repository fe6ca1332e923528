"""Choosing a step's tokens on the device, so that the next step can be launched before the host knows them."""

from array import array

import numpy as np
from torch import Tensor

from hf_paged.decoding.device_choice import can_pick, pick, pick_table
from hf_paged.decoding.ngram_drafter import NGramDrafter
from hf_paged.decoding.token_query import TokenQuery
from hf_paged.engine.request_state import RequestState
from hf_paged.ops.interface import Ops
from hf_paged.ops.transfer import Download
from hf_paged.scheduling.output import SchedulerOutput


def can_run_ahead(request: RequestState) -> bool:
    """Whether its next step can be described before the last one has ended."""
    strategy, limits = request.strategy, request.snapshot.limits
    if strategy.reads_logits or request.is_scored or request.hidden_states or request.runs_callers_code:
        return False
    if request.final_keys and (limits.window or limits.has_states):  # A step too many would change what is returned.
        return False
    return (
        len(strategy.sources) == len(request.sequences)  # Samples fork only when their first tokens are recorded.
        and isinstance(request.drafter, NGramDrafter | None)
        and can_pick(request.snapshot.runner.ops)
    )


def early_table(output: SchedulerOutput[RequestState], vocab_size: int) -> "array[int]":
    """What the step's rows want of their logits, before there are any."""
    queries: list[TokenQuery] = []
    for request in output.choosing:
        if fixed := request.strategy.fixed_queries:
            queries += fixed
            continue
        first = request.sequences[0]
        is_ahead = first.num_computed > len(first.tokens)
        own = request.strategy.query_early(is_ahead)
        if is_ahead and (own[0].penalized is not None or own[0].counted is not None):
            for query, sequence in zip(own, request.sequences, strict=True):
                query.newest_row = sequence.newest_row
        queries += own
    return pick_table(queries, vocab_size)


class DevicePicks:
    """A step's tokens, from when their choice is launched. `newest` are those of the step before, if it ran ahead."""

    def __init__(self, ops: Ops, logits: Tensor, table: Tensor, newest: Tensor | None) -> None:
        self._newest = newest  # Held, since the stream that reads it may not be the one that would reuse its memory.
        device = logits.device  # The head may lie on another card than the embedding.
        picked = pick(ops, logits, table.to(device), None if newest is None else newest.to(device))
        self.token_ids = picked.to(table.device)[:, 0]
        self._download = Download(picked)

    def wait(self) -> tuple[list[int], list[float]]:
        """Each row's token, and its log-probability."""
        picked = self._download.wait().numpy()
        return picked[:, 0].tolist(), picked[:, 1].view(np.float32).tolist()
