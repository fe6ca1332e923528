"""Giving every rank the same results. Each makes the same requests, and rank 0 reports what became of its own."""

import builtins
from array import array
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count
from zlib import crc32

import torch

from hf_paged.decoding.pair_tree import PairTree
from hf_paged.decoding.strategy import OutputRow
from hf_paged.distributed.heartbeat import RankFailure
from hf_paged.distributed.messages import Report, RowReport
from hf_paged.engine.request_state import RequestState
from hf_paged.scheduling.sequence import Status

_PLAIN_ERRORS = vars(builtins) | {"OutOfMemoryError": torch.OutOfMemoryError, "RankFailure": RankFailure}


@dataclass
class _Entry:
    number: int
    signature: int
    num_reported: int = 0
    is_awaited: bool = True


class Reporter:
    """On rank 0."""

    def __init__(self) -> None:
        self._entries: dict[RequestState, _Entry] = {}
        self._numbers = count()

    @property
    def requests(self) -> list[RequestState]:
        return list(self._entries)

    def add(self, request: RequestState) -> None:
        self._entries[request] = _Entry(next(self._numbers), _signature(request))

    def note_abort(self, request: RequestState, is_awaited: bool) -> None:
        """Unless the others await the request's end, it is no reason to send them a message."""
        if entry := self._entries.get(request):
            entry.is_awaited = is_awaited

    def has_awaited_news(self) -> bool:
        return any(_has_tokens(request, entry) or entry.is_awaited for request, entry in self._news())

    def take_reports(self) -> list[Report]:
        reports = []
        for request, entry in self._news():
            reports.append(_report(request, entry))
            if reports[-1].is_done:
                del self._entries[request]
        return reports

    def _news(self) -> list[tuple[RequestState, _Entry]]:
        return [
            (request, entry)
            for request, entry in self._entries.copy().items()
            if request.is_done or _has_tokens(request, entry)
        ]


class Mirror:
    """On the other ranks. A report may come before the script has made its request, or after it has aborted it."""

    def __init__(self) -> None:
        self.requests: dict[int, tuple[RequestState, int]] = {}  # With their signatures.
        self._num_added = 0
        self._early: defaultdict[int, list[Report]] = defaultdict(list)

    def add(self, request: RequestState) -> None:
        number, self._num_added = self._num_added, self._num_added + 1
        self.requests[number] = request, _signature(request)
        for report in self._early.pop(number, ()):
            self.deliver(report)

    def drop_finished(self) -> None:
        self.requests = {number: pair for number, pair in self.requests.copy().items() if not pair[0].is_done}

    def fail(self, error: BaseException) -> None:
        for request, _ in list(self.requests.values()):
            request.finish(error)
        self.drop_finished()

    def deliver(self, report: Report) -> None:
        number = report.number
        if number >= self._num_added:
            self._early[number].append(report)
        elif pair := self.requests.get(number):
            request, signature = pair
            if report.signature != signature:
                raise ValueError(
                    "this rank and rank 0 were given different prompts or settings; every rank must make the same "
                    "calls in the same order"
                )
            _apply(request, report)
            if request.is_done:
                self.requests.pop(number, None)


def _has_tokens(request: RequestState, entry: _Entry) -> bool:
    return request.num_steps > entry.num_reported and bool(request.strategy.outputs)


def _signature(request: RequestState) -> int:
    """A checksum of what was asked for. It leaves out the seed, since only rank 0's counts."""
    strategy, params = request.strategy, request.strategy.params
    asked = replace(params, seed=None, process=None, stop=None), params.seed is None, strategy.rows_per_prompt
    checksum = crc32(repr((asked, [(len(prompt), prompt.token_ids) for prompt in strategy.prompts])).encode())
    for pair in strategy.pairs if isinstance(strategy, PairTree) else ():
        checksum = crc32(pair.answer, crc32(pair.inputs, checksum))
    return checksum


def _report(request: RequestState, entry: _Entry) -> Report:
    is_done, strategy, first = request.is_done, request.strategy, entry.num_reported
    rows = [
        RowReport(
            row.new_tokens(first), row.logprobs[first:], row.top[first:], row.finish_reason, row.score, row.beam_indices
        )
        for row in strategy.outputs
    ]
    report = Report(entry.number, entry.signature, request.num_steps, is_done, rows)
    if request.token_scores and not first:
        report.token_scores = request.token_scores.logprobs, request.token_scores.top
    entry.num_reported = request.num_steps
    if is_done:
        report.scores, report.logits = strategy.scores, strategy.logits
        if error := RuntimeError("rank 0 aborted this request") if request.status is Status.ABORTED else request.error:
            report.error = type(error).__name__, str(error).encode(errors="replace").decode()
    return report


def _rebuild_error(name: str, message: str) -> BaseException:
    """Of the same class if that is a plain one, so that the same `except` catches it on every rank."""
    kind = _PLAIN_ERRORS.get(name)
    if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, UnicodeError):
        try:
            return kind(message)
        except TypeError:  # It takes more than a message.
            pass
    return RuntimeError(f"rank 0 raised {name}: {message}")


def _apply(request: RequestState, report: Report) -> None:
    if request.is_done:
        return
    strategy, first_step = request.strategy, request.num_steps
    if request.token_scores and report.token_scores:
        request.token_scores.logprobs, request.token_scores.top = report.token_scores
    strategy.scores, strategy.logits, strategy.num_steps = report.scores, report.logits, report.num_steps
    # Only rank 0 computes with the tokens, so here a row holds the new ones alone.
    rows = strategy.outputs if first_step and strategy.outputs else [OutputRow(array("i"), 0) for _ in report.rows]
    for row, new in zip(rows, report.rows, strict=True):
        row.top += new.top
        row.logprobs += new.logprobs
        row.tokens.extend(new.token_ids)
        row.score, row.beam_indices, row.finish_reason = new.score, new.beam_indices, new.finish_reason
    strategy.outputs = rows
    if strategy.on_step:
        for step in range(first_step, report.num_steps):
            strategy.on_step(
                [row.tokens[step] if step < len(row.tokens) else strategy.params.pad_id or 0 for row in rows]
            )
    if not report.is_done or report.error:
        request.report_step()
    if report.is_done:
        request.finish(report.error and _rebuild_error(*report.error))
