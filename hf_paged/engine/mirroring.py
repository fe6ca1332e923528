"""Giving every rank the same results. Each makes the same jobs, and rank 0 reports what became of its own."""

import builtins
from array import array
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, get_args
from zlib import crc32

import torch
from torch import Tensor

from hf_paged.decoding.decoder import FinishReason, Row
from hf_paged.engine.job import Job
from hf_paged.parallel.lifeline import RankFailure
from hf_paged.parallel.message import Reader, Writer

_REASONS = (None, *get_args(FinishReason))
_PLAIN_ERRORS = vars(builtins) | {"OutOfMemoryError": torch.OutOfMemoryError, "RankFailure": RankFailure}


@dataclass
class _Entry:
    number: int
    signature: int
    num_reported: int = 0
    was_aborted: bool = False
    is_awaited: bool = True


class _Report(NamedTuple):
    signature: int
    num_steps: int
    is_done: bool
    rows: list[Row]  # Only what is new.
    prompt_logprobs: list[float]
    scores: list[Tensor]
    logits: list[Tensor]
    error: BaseException | None


class Reporter:
    """On rank 0."""

    def __init__(self) -> None:
        self._entries: dict[Job, _Entry] = {}
        self._numbers = count()

    @property
    def jobs(self) -> list[Job]:
        return list(self._entries)

    def add(self, job: Job) -> None:
        self._entries[job] = _Entry(next(self._numbers), _signature(job))

    def note_abort(self, job: Job, is_awaited: bool) -> None:
        """Unless the others await the job's end, it is no reason to send them a message."""
        if entry := self._entries.get(job):
            entry.was_aborted, entry.is_awaited = True, is_awaited

    def has_awaited_news(self) -> bool:
        return any(_has_tokens(job, entry) or entry.is_awaited for job, entry in self._news())

    def write(self, writer: Writer) -> None:
        news = self._news()
        writer.number(len(news))
        for job, entry in news:
            writer.number(entry.number)
            if _write_report(writer, job, entry):
                del self._entries[job]

    def _news(self) -> list[tuple[Job, _Entry]]:
        return [(job, entry) for job, entry in self._entries.copy().items() if job.is_done or _has_tokens(job, entry)]


class Mirror:
    """On the other ranks. A report may come before the script has made its job, or after it has aborted it."""

    def __init__(self) -> None:
        self.jobs: dict[int, tuple[Job, int]] = {}  # With their signatures.
        self._num_added = 0
        self._early: defaultdict[int, list[_Report]] = defaultdict(list)

    def add(self, job: Job) -> None:
        number, self._num_added = self._num_added, self._num_added + 1
        self.jobs[number] = job, _signature(job)
        for report in self._early.pop(number, ()):
            self._deliver(number, report)

    def drop_finished(self) -> None:
        self.jobs = {number: pair for number, pair in self.jobs.copy().items() if not pair[0].is_done}

    def fail(self, error: BaseException) -> None:
        for job, _ in list(self.jobs.values()):
            job.finish(error)
        self.drop_finished()

    def read(self, reader: Reader) -> None:
        for _ in range(reader.number()):
            self._deliver(reader.number(), _read_report(reader))

    def _deliver(self, number: int, report: _Report) -> None:
        if number >= self._num_added:
            self._early[number].append(report)
        elif pair := self.jobs.get(number):
            job, signature = pair
            if report.signature != signature:
                raise ValueError(
                    "this rank and rank 0 were given different prompts or settings; every rank must make the same "
                    "calls in the same order"
                )
            _apply(job, report)
            if job.is_done:
                self.jobs.pop(number, None)


def _has_tokens(job: Job, entry: _Entry) -> bool:
    return job.num_steps > entry.num_reported and bool(job.decoder.outputs)


def _signature(job: Job) -> int:
    """Of what was asked for, except for the seed: rank 0's is the one that counts."""
    decoder, settings = job.decoder, job.decoder.settings
    asked = settings.max_new_tokens, settings.num_returned, decoder.rows_per_prompt, settings.shaping
    signature = crc32(repr((*asked, settings.seed is None, [len(prompt) for prompt in decoder.prompts])).encode())
    for prompt in decoder.prompts:
        signature = crc32(array("q", prompt.token_ids), signature)
    return signature >> 1


def _write_report(writer: Writer, job: Job, entry: _Entry) -> bool:
    """Returns whether it was the last."""
    is_done, decoder, new = job.is_done, job.decoder, slice(entry.num_reported, job.num_steps)
    writer.numbers([entry.signature, job.num_steps, is_done, len(decoder.outputs)])
    for row in decoder.outputs:
        writer.numbers([_REASONS.index(row.finish_reason), len(row.top[new]), *row.token_ids[new]])
        writer.numbers(row.logprobs[new], "d")
        writer.numbers(row.beam_indices)
        writer.numbers([] if row.score is None else [row.score], "d")
        for best in row.top[new]:
            writer.numbers(token_id for token_id, _ in best)
            writer.numbers((logprob for _, logprob in best), "d")
    writer.numbers([] if entry.num_reported else job.prompt_logprobs, "d")
    entry.num_reported = job.num_steps
    if is_done:
        for tensors in (decoder.scores, decoder.logits):
            writer.number(len(tensors))
            for tensor in tensors:
                writer.tensor(tensor.float())
        error = job.error or (RuntimeError("rank 0 aborted this request") if entry.was_aborted else None)
        writer.text(f"{type(error).__name__}:{error}" if error else "")
    return is_done


def _read_report(reader: Reader) -> _Report:
    signature, num_steps, is_done, num_rows = reader.numbers()
    rows = []
    for _ in range(num_rows):
        reason, num_top, *token_ids = reader.numbers()
        row = Row(token_ids, reader.numbers("d"), finish_reason=_REASONS[reason], beam_indices=reader.numbers())
        row.score = next(iter(reader.numbers("d")), None)
        row.top = [list(zip(reader.numbers(), reader.numbers("d"), strict=True)) for _ in range(num_top)]
        rows.append(row)
    prompt_logprobs = reader.numbers("d")
    if not is_done:
        return _Report(signature, num_steps, False, rows, prompt_logprobs, [], [], None)
    scores, logits = ([reader.tensor(torch.float32) for _ in range(reader.number())] for _ in range(2))
    return _Report(signature, num_steps, True, rows, prompt_logprobs, scores, logits, _rebuild_error(reader.text()))


def _rebuild_error(text: str) -> BaseException | None:
    """Of the same class if that is a plain one, so that the same `except` catches it on every rank."""
    if not text:
        return None
    name, _, message = text.partition(":")
    kind = _PLAIN_ERRORS.get(name)
    if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, UnicodeError):
        try:
            return kind(message)
        except TypeError:  # It takes more than a message.
            pass
    return RuntimeError(f"rank 0 raised {name}: {message}")


def _apply(job: Job, report: _Report) -> None:
    if job.is_done:
        return
    decoder, first_step = job.decoder, job.num_steps
    job.prompt_logprobs += report.prompt_logprobs
    decoder.scores, decoder.logits, decoder.num_steps = report.scores, report.logits, report.num_steps
    if decoder.outputs:
        for row, new in zip(decoder.outputs, report.rows, strict=True):
            row.top += new.top
            row.logprobs += new.logprobs
            row.token_ids += new.token_ids
            row.finish_reason = new.finish_reason
    else:  # Beams, which come whole.
        decoder.outputs = report.rows
    if decoder.on_step:
        pad_id = decoder.settings.pad_id or 0
        for step in range(first_step, report.num_steps):
            decoder.on_step([next(iter(row.token_ids[step : step + 1]), pad_id) for row in decoder.outputs])
    if not report.is_done or report.error:
        job.report_step()
    if report.is_done:
        job.finish(report.error)
