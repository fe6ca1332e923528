"""Stock's stopping criteria, split into those that the engine applies and those that it calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from hf_paged.decoding.sampling_params import FinishReason, Stop
from hf_paged.patching.batch_view import BatchView

_STATELESS = (transformers.MaxTimeCriteria, transformers.StopStringCriteria)


class Stopping:
    def __init__(self, criteria: list[Any], ends_rows: Callable[[list[list[int]]], list[bool]] | None) -> None:
        self._ends_rows = ends_rows
        self.max_length: int = min(c.max_length for c in criteria if isinstance(c, transformers.MaxLengthCriteria))
        self.eos_ids: set[int] = set()
        self.called = []
        for criterion in criteria:
            if type(criterion) is transformers.EosTokenCriteria:
                self.eos_ids.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is not transformers.MaxLengthCriteria:
                self.called.append(criterion)
        self.has_custom = any(type(criterion) not in _STATELESS for criterion in self.called)
        self.pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # Stock's test.

    def for_request(self, view: BatchView) -> Stop | None:
        return partial(self._reasons, view) if self.called or self._ends_rows else None

    def _reasons(
        self, view: BatchView, histories: list[list[int]], scores: tuple[Tensor, ...] | None
    ) -> list[FinishReason | None]:
        ended = self._ends_rows(histories) if self._ends_rows else [False] * len(histories)
        reasons: list[FinishReason | None] = ["stop_sequence" if ends else None for ends in ended]
        if not self.called:
            return reasons
        padded = view.padded(histories)
        for criterion in self.called:
            if type(criterion) is transformers.StopStringCriteria:
                verdict = torch.cat([criterion(rows, scores) for rows in view.alone(padded)])
            else:  # Some give one answer for the whole batch.
                verdict = padded.new_zeros(len(padded), dtype=torch.bool) | criterion(padded, scores)
            reason: FinishReason = "length" if type(criterion) is transformers.MaxTimeCriteria else "stop_sequence"
            reasons = [
                known or (reason if stops else None) for known, stops in zip(reasons, verdict.tolist(), strict=True)
            ]
        return reasons
