"""Stock's stopping criteria, split into those that the engine applies and those that it calls."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from hf_paged.decoding.step import FinishReason, Step, Stop
from hf_paged.decoding.stop_strings import StopStrings
from hf_paged.lazy import lazy_property
from hf_paged.patching.batch_view import BatchView, GrowingIds
from hf_paged.patching.stop_string_criteria import QuickStopStringCriteria

_STATELESS = (transformers.MaxTimeCriteria, transformers.StopStringCriteria, QuickStopStringCriteria)


class Stopping:
    def __init__(self, criteria: list[Any], ends_rows: Callable[[Step], list[bool]] | None) -> None:
        self.ends_rows = ends_rows
        self.max_length: int = min(c.max_length for c in criteria if isinstance(c, transformers.MaxLengthCriteria))
        self.eos_ids: set[int] = set()
        self.called = []
        for criterion in criteria:
            if type(criterion) is transformers.EosTokenCriteria:
                self.eos_ids.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is not transformers.MaxLengthCriteria:
                self.called.append(criterion)
        self.has_custom = any(type(criterion) not in _STATELESS for criterion in self.called)
        self.reads_ids = any(
            type(criterion) not in (transformers.MaxTimeCriteria, QuickStopStringCriteria) for criterion in self.called
        )
        self.pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # Stock's test.

    def for_request(self, view: BatchView, rows_per_prompt: int) -> Stop | None:
        return _RequestCriteria(self, view, rows_per_prompt) if self.called or self.ends_rows else None


class _RequestCriteria:
    """The caller's code sees the padded rows, as in stock. Stop strings see each prompt as if it had come alone."""

    def __init__(self, stopping: Stopping, view: BatchView, rows_per_prompt: int) -> None:
        self._stopping = stopping
        self._view = view
        self._rows_per_prompt = rows_per_prompt
        self._tails: dict[StopStrings, list[tuple[int, ...]]] = {}

    def __call__(self, step: Step, scores: list[Tensor] | None) -> list[FinishReason | None]:
        reasons: list[FinishReason | None] = [None] * len(step.token_ids)
        if ends_rows := self._stopping.ends_rows:
            reasons = ["stop_sequence" if ends else None for ends in ends_rows(step)]
        if self._stopping.reads_ids:
            self._ids.follow(step)
        for criterion in self._stopping.called:
            reason: FinishReason = "length" if type(criterion) is transformers.MaxTimeCriteria else "stop_sequence"
            verdicts = self._verdicts(criterion, step, scores)
            reasons = [known or (reason if stops else None) for known, stops in zip(reasons, verdicts, strict=True)]
        return reasons

    def _verdicts(self, criterion: Any, step: Step, scores: list[Tensor] | None) -> list[bool]:
        if type(criterion) is QuickStopStringCriteria:
            return self._find(criterion.strings, step)
        if type(criterion) is transformers.MaxTimeCriteria:  # It reads only the clock, so any one row will do.
            return [bool(criterion(self._view.input_ids[:1], None))] * len(step.token_ids)
        if type(criterion) is transformers.StopStringCriteria:
            return torch.cat([criterion(rows, None) for rows in self._ids.alone()]).tolist()
        padded = self._ids.padded()
        verdict: Tensor = criterion(padded, None if scores is None else tuple(scores))
        # Some give one answer for the whole batch.
        return (padded.new_zeros(len(padded), dtype=torch.bool) | verdict).tolist()

    def _find(self, strings: StopStrings, step: Step) -> list[bool]:
        if strings not in self._tails:
            tails = [tuple(prompt.token_ids[-strings.reach :]) for prompt in self._view.prompts]
            self._tails[strings] = [tail for tail in tails for _ in range(self._rows_per_prompt)]
        pairs = zip(step.inherited(self._tails[strings]), step.token_ids, strict=True)
        tails = self._tails[strings] = [(*tail, token_id)[-strings.reach :] for tail, token_id in pairs]
        return list(map(strings.ends, tails))

    @lazy_property
    def _ids(self) -> GrowingIds:
        return GrowingIds(self._view, self._rows_per_prompt)
