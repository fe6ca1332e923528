"""The running batch, and its step."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_paged.decoding.choice import Candidates, TokenQuery, choose
from hf_paged.decoding.strategy import Continuation
from hf_paged.engine.extras import live_rows
from hf_paged.engine.overlap import DevicePicks, can_run_ahead, early_table
from hf_paged.engine.pairs import PairsState
from hf_paged.engine.request_state import RequestState, TooLarge
from hf_paged.engine.scoring import score_step
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.engine.speculation import Speculator, expects_drafts
from hf_paged.engine.step_report import StepReport, Stopwatch, Watcher
from hf_paged.engine.step_rows import Choosing, embedded_rows, first_rows, number_rows, rows_of_choice
from hf_paged.models.inspection import has_global_hooks
from hf_paged.models.step import restoring_current_step
from hf_paged.ops.out_of_memory import is_out_of_memory
from hf_paged.ops.transfer import upload
from hf_paged.runner.sizing import grown_size, shrunk_limits
from hf_paged.scheduling.output import SchedulerOutput
from hf_paged.scheduling.scheduler import Scheduler
from hf_paged.scheduling.sequence import Status

_RUNNING = Status.RUNNING  # Looking up an enum's member is slow.


@dataclass
class _Step:
    """Once it is launched, it has either the `picks` that the device is making, or `logits` to choose from."""

    output: SchedulerOutput[RequestState]
    num_running: int
    picks: DevicePicks | None = None
    logits: Tensor | None = None


class EngineCore:
    """One pool and the requests in it, under one state of the weights. Only the holder of the step lock may use it.

    An error or Ctrl-C can leave any block half written. The requests' tokens are then all that is trusted, and
    `repair` rebuilds the rest from them.

    With `overlaps`, the next step is launched before this one's tokens are fetched, wherever it can be. It stays in
    flight between calls, and nothing of it is recorded until the next.
    """

    def __init__(self, snapshot: ModelSnapshot, scheduler: Scheduler[RequestState], overlaps: bool = False) -> None:
        self.snapshot: ModelSnapshot | None = None  # None while idle, so that the model can be freed.
        self.runner, self.autocast, self.fingerprint = snapshot.runner, snapshot.model.autocast, snapshot.fingerprint
        self.scheduler = scheduler
        self.requests: dict[RequestState, None] = {}
        self.max_blocks = 0  # What all requests together could come to hold.
        self.has_shrunk = False
        self._needs_inference_mode = False
        self._has_extras = False  # Whether any request has brought embeddings, or asked for hidden states.
        self._speculator = Speculator()
        self._overlaps = overlaps
        self._in_flight: deque[_Step] = deque()  # Those that are scheduled and not yet recorded, two at most.
        # Set during every change, so that one which is cut short leaves it set. That includes the last pool's release.
        self._is_torn = bool(self.runner.cache.nbytes)
        self._recording: RequestState | None = None

    def step(self, watcher: Watcher | None = None, max_chunk: int = 0) -> StepReport:
        """Record one step, and report on it."""
        self._is_torn, watch, scheduler, in_flight = True, Stopwatch(), self.scheduler, self._in_flight
        scheduler.max_chunk = max_chunk
        if is_new := not in_flight:
            in_flight.append(_Step(scheduler.schedule(), len(scheduler.running)))
        step, output = in_flight[0], in_flight[0].output
        has_prefill = bool(output.num_admitted) or output.num_tokens > len(output.chunks)

        def run() -> None:
            if is_new:
                self._speculator.add_drafts(scheduler, output)
                self._launch(step, None, watcher, watch)
            self._go_ahead(watcher, watch)
            self._finish(step, watch)
            in_flight.popleft()
            if in_flight:
                scheduler.publish_late(in_flight[0].output)

        self._attempt(run)
        return StepReport(
            not self._is_torn, has_prefill, output.num_admitted, step.num_running, *watch.seconds.values()
        )

    def go_ahead(self, watcher: Watcher | None = None) -> None:
        """The next `step`'s first half, for a caller who is about to wait for the device: it records nothing."""
        if self._in_flight and not self._is_torn:
            self._is_torn = True
            self._attempt(lambda: self._go_ahead(watcher, Stopwatch()))

    def add(self, request: RequestState) -> None:
        self.repair()
        self._is_torn = True
        self.snapshot = request.snapshot
        self._needs_inference_mode |= request.snapshot.model.needs_inference_mode
        self._has_extras |= request.has_embeddings or request.hidden_states is not None
        self.requests[request] = None
        self.max_blocks += request.max_blocks
        request.runs_ahead = self._overlaps and can_run_ahead(request)
        self.scheduler.add(request)
        self._speculator.add(request)
        self._is_torn = False

    def remove(self, request: RequestState) -> None:
        self.repair()
        self._is_torn = True
        if request in self.requests:
            self._retire(request)
        self._is_torn = False

    def repair(self) -> None:
        if self._is_torn:
            if self._recording:
                self._recording.finish(RuntimeError("the step that was recording this request's token was interrupted"))
                self._recording = None
            for request in self.requests:
                if request.is_done:
                    request.finish()
            self.requests = {request: None for request in self.requests if not request.is_done}
            self.max_blocks = sum(request.max_blocks for request in self.requests)
            self.release()
            self.scheduler = Scheduler(self.scheduler.limits, self.scheduler.counters)
            for request in self.requests:
                request.forget_blocks()
                if request.status is Status.RUNNING:
                    request.status = Status.PREEMPTED
                self.scheduler.add(request)
                self._speculator.add(request)
            self._is_torn = False

    def release(self) -> None:
        """Give the memory of all blocks back."""
        self._drop_in_flight()
        self.runner.cache.release()
        self._speculator.clear()

    def rest(self) -> None:
        """Let go of the model, and of what was swapped out, while there is nothing to do."""
        self._drop_in_flight()
        self.snapshot, self._needs_inference_mode, self._has_extras = None, False, False
        self.runner.cache.drop_all_swapped()
        self._speculator.clear()

    def _drop_in_flight(self) -> None:
        """They must end before their memory goes, which may happen on another stream."""
        dropped, self._in_flight = self._in_flight, deque()
        if dropped:
            with suppress(RuntimeError):  # Nobody wants their results. An error that lasts will fail the next step.
                self.runner.wait_for_devices()

    def _attempt(self, work: Callable[[], None]) -> None:
        assert self.snapshot
        model = self.snapshot.model
        try:
            with torch.inference_mode(self._needs_inference_mode), model.modes(), restoring_current_step():
                work()
        except Exception as error:
            self._recover(self._in_flight[-1].output, error)
        else:
            self._is_torn = False

    def _go_ahead(self, watcher: Watcher | None, watch: Stopwatch) -> None:
        """Launch a step behind the one in flight, if it can do without that one's tokens."""
        assert self.snapshot
        last = self._in_flight[0]
        if not last.picks or len(self._in_flight) > 1:
            return
        number_rows(last.output)
        # A hook would see the tokens that follow an end.
        if has_global_hooks() or self.snapshot.model.runs_callers_code or expects_drafts(last.output):
            return
        if output := self.scheduler.schedule_ahead():
            self._in_flight.append(_Step(output, len(self.scheduler.running)))
            self._launch(self._in_flight[1], last.picks, watcher, watch)

    def _launch(self, step: _Step, before: DevicePicks | None, watcher: Watcher | None, watch: Stopwatch) -> None:
        assert self.snapshot
        output, model = step.output, self.snapshot.model
        if watcher:
            watcher(self.scheduler, output)
        watch.lap("schedule")
        for request in output.rejected:
            self._retire(request, self._too_large(request))
        num_blocks = grown_size(self.runner.cache, self.scheduler.pool, self.max_blocks)
        embeddings = embedded_rows(output) if self._has_extras else []
        wants_hidden = self._has_extras and any(request.hidden_states for request in self.scheduler.running)
        is_early = before or all(chunk.group.runs_ahead and not chunk.draft for chunk in output.chunks)
        table = early_table(output, model.num_logits) if is_early and output.choosing else None
        newest = before.token_ids if before else None
        result = self.runner.run(model, output, num_blocks, embeddings, wants_hidden, table, newest)
        for chunk, row in first_rows(output) if result.hidden_states else ():
            if chunk.group.hidden_states:
                chunk.group.hidden_states.record(chunk, row, result.hidden_states, chunk.group.strategy)
        self.scheduler.counters.computed_tokens += output.num_tokens
        if table is None:
            step.logits = result.logits
        else:
            assert result.extra is not None
            step.picks = DevicePicks(self.runner.ops, result.logits, result.extra, newest)
        watch.lap("forward")

    def _finish(self, step: _Step, watch: Stopwatch) -> None:
        output = step.output
        self.scheduler.counters.steps += 1
        if step.picks:
            token_ids, logprobs = step.picks.wait()
            watch.lap("choose")
            for request, _ in self._append(rows_of_choice(output, len(token_ids)), token_ids, logprobs):
                rows = [sequence.newest_row for sequence in request.sequences]  # Some may have ended since the launch.
                self._record(request, [Candidates((token_ids[row],), (logprobs[row],), 0.0) for row in rows])
            watch.lap("record")
            return
        assert step.logits is not None
        if output.scored:
            score_step(self.runner.ops, self.scheduler, output, step.logits)
            watch.lap("forward")
        choosing = rows_of_choice(output, len(step.logits))
        while choosing:  # Again for each request whose guess at this token was right.
            picks, starts = self._choose(step.logits, choosing)
            watch.lap("choose")
            # A row of wide beams has asked for no candidates.
            token_ids = [best[0] if best else -1 for best, _, _ in picks]
            logprobs = [scores[0] - logsumexp if scores else 0.0 for _, scores, logsumexp in picks]
            guessed = set()
            for request, start in self._append(starts, token_ids, logprobs):
                if self._record(request, picks[start : start + len(request.strategy.sources)]):
                    guessed.add(request)
            choosing = [(request, row + 1) for request, row in choosing if request in guessed] if guessed else []
            watch.lap("record")

    def _choose(self, logits: Tensor, choosing: Choosing) -> tuple[list[Candidates], Choosing]:
        """Each request says what it wants of its rows, and one batched pass answers them all. Returns the answers, and
        where each request's start among them."""
        rows = [first + source for request, first in choosing for source in request.strategy.sources]
        if len(rows) != len(logits) or rows != list(range(len(rows))):
            logits = logits.index_select(0, upload(torch.tensor(rows, dtype=torch.long, device="cpu"), logits.device))
        queries: list[TokenQuery] = []
        starts = []
        for request, _ in choosing:
            starts.append((request, start := len(queries)))
            try:
                queries += request.strategy.fixed_queries or request.strategy.query(logits, start)
            except Exception as error:
                if is_out_of_memory(error) and len(self.scheduler.running) > 1:
                    raise
                self._retire(request, error)
                queries += [TokenQuery()] * len(request.strategy.sources)
        return choose(self.runner.ops, logits, queries), starts

    def _append(self, choosing: Choosing, token_ids: list[int], logprobs: list[float]) -> Choosing:
        """Most requests in most steps are one row that simply goes on. Record those, and return the others."""
        others = []
        for request, row in choosing:
            if request.status is not _RUNNING:  # It has been ended since the step was scheduled.
                continue
            strategy, sequence = request.strategy, request.sequences[0]
            has_room = len(sequence.tokens) < sequence.ahead_end
            is_simple = strategy.is_plain and has_room and not (request.draft or request.is_scored)
            self._recording = request
            if is_simple and strategy.append(token_ids[row], logprobs[row]):
                request.report_step()
            else:
                others.append((request, row))
            self._recording = None
        return others

    def _record(self, request: RequestState, picks: list[Candidates]) -> bool:
        """Give the request its tokens. Returns whether the step has already computed its next logits."""
        self._recording, is_guessed = request, False
        if continuations := self._advance(request, picks):
            self.scheduler.branch(request, continuations)
            if request.is_scored or request.snapshot.model.restart_length:
                self._prepare_next(request)
            if request.draft and (is_guessed := self.scheduler.verify_guess(request)):
                request.num_guessed += 1
            if not request.num_steps and self._overlaps:  # Its samples have forked, and its prompt is scored.
                request.runs_ahead = request.runs_ahead or can_run_ahead(request)
            request.report_step()
        else:
            self._retire(request)
        self._recording = None
        return is_guessed

    def _advance(self, request: RequestState, picks: list[Candidates]) -> list[Continuation]:
        strategy, keys = request.strategy, request.final_keys
        if keys:
            sources = map(request.sequences.__getitem__, strategy.sources)
            sequences = {row: (x, len(x.tokens)) for row, x in zip(live_rows(strategy), sources, strict=True)}
        try:
            continuations = strategy.advance(picks)
            if keys:
                keys.read_ended(self.runner.cache, sequences, strategy, goes_on=bool(continuations))
            most = request.snapshot.model.max_positions
            for _, tokens in continuations:
                if most and len(tokens) > most:
                    raise ValueError(
                        f"the text has reached the model's {most} positions without an end; lower max_new_tokens"
                    )
        except Exception as error:
            request.finish(error)
            return []
        return continuations

    def _prepare_next(self, request: RequestState) -> None:
        """For a request whose next step may be more than its new tokens."""
        if isinstance(request, PairsState):
            request.begin_level()
            self.scheduler.extend(request)
            return
        request.is_scored = False
        if crossing := [x for x in request.sequences if len(x.tokens) == request.snapshot.model.restart_length]:
            self.scheduler.restart(request)
            for sequence in crossing:
                request.begin_prefill(sequence)

    def _too_large(self, request: RequestState) -> Exception:
        if self.has_shrunk:
            return torch.OutOfMemoryError("memory ran out, and what is left cannot hold this request even alone")
        return TooLarge(
            f"after {request.num_steps} new tokens without an end, the request has outgrown the cache's "
            f"{self.scheduler.limits.num_blocks} blocks. Ask for fewer tokens, or raise num_blocks or cache_memory"
        )

    def _retire(self, request: RequestState, error: BaseException | None = None) -> None:
        self.scheduler.remove(request)
        self.max_blocks -= request.max_blocks
        request.finish(error)
        del self.requests[request]

    def _recover(self, output: SchedulerOutput[RequestState], error: Exception) -> None:
        """After running out of memory, try again with lower limits. Any other error fails the step's requests."""
        if is_out_of_memory(error):
            self.scheduler.limits = shrunk_limits(self.scheduler, self.runner.cache, output, self.max_blocks)
            self.has_shrunk = True
            if self.scheduler.limits.num_blocks:
                return
        for request in [chunk.group for chunk in output.chunks] or self.requests:
            request.finish(error)
