"""The running batch, and its step."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_paged.decoding.choice import Candidates, TokenQuery, choose
from hf_paged.decoding.strategy import Continuation
from hf_paged.engine.extras import live_rows
from hf_paged.engine.pairs import PairsState
from hf_paged.engine.request_state import RequestState, TooLarge
from hf_paged.engine.scoring import score_step
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.engine.speculation import Speculator
from hf_paged.engine.step_report import StepReport, Stopwatch, Watcher
from hf_paged.ops.out_of_memory import is_out_of_memory
from hf_paged.runner.sizing import grown_size, shrunk_limits
from hf_paged.scheduling.output import Chunk, SchedulerOutput
from hf_paged.scheduling.scheduler import Scheduler
from hf_paged.scheduling.sequence import Status

# The requests that are to get a token, each with the row of the step's logits at which its own start.
Choosing = list[tuple[RequestState, int]]


class EngineCore:
    """One pool and the requests in it, under one state of the weights. Only the holder of the step lock may use it.

    An error or Ctrl-C can leave any block half written. The requests' tokens are then all that is trusted, and
    `repair` rebuilds the rest from them.
    """

    def __init__(self, snapshot: ModelSnapshot, scheduler: Scheduler[RequestState]) -> None:
        self.snapshot: ModelSnapshot | None = None  # None while idle, so that the model can be freed.
        self.runner, self.autocast, self.fingerprint = snapshot.runner, snapshot.model.autocast, snapshot.fingerprint
        self.scheduler = scheduler
        self.requests: dict[RequestState, None] = {}
        self.max_blocks = 0  # What all requests together could come to hold.
        self.has_shrunk = False
        self._needs_inference_mode = False
        self._has_extras = False  # Whether any request has brought embeddings, or asked for hidden states.
        self._speculator = Speculator()
        # Set during every change, so that one which is cut short leaves it set. That includes the last pool's release.
        self._is_torn = bool(self.runner.cache.nbytes)
        self._recording: RequestState | None = None

    def step(self, watcher: Watcher | None = None, max_chunk: int = 0) -> StepReport:
        assert self.snapshot
        self._is_torn, watch = True, Stopwatch()
        self.scheduler.max_chunk = max_chunk
        output = self.scheduler.schedule()
        has_prefill = bool(output.num_admitted) or output.num_tokens > len(output.chunks)
        num_running = len(self.scheduler.running)
        try:
            with torch.inference_mode(self._needs_inference_mode), self.snapshot.model.modes():
                self._speculator.add_drafts(self.scheduler, output)
                if watcher:
                    watcher(self.scheduler, output)
                watch.lap("schedule")
                logits, choosing = self._run(output)
                watch.lap("forward")
                while choosing:  # Again for each request whose guess at this token was right.
                    picks, ends = self._choose(logits, choosing)
                    watch.lap("choose")
                    choosing = self._record(picks, ends, choosing)
                    watch.lap("record")
        except Exception as error:
            self._recover(output, error)
        else:
            self._is_torn = False
        return StepReport(not self._is_torn, has_prefill, output.num_admitted, num_running, *watch.seconds.values())

    def add(self, request: RequestState) -> None:
        self.repair()
        self._is_torn = True
        self.snapshot = request.snapshot
        self._needs_inference_mode |= request.snapshot.model.needs_inference_mode
        self._has_extras |= request.has_embeddings or request.hidden_states is not None
        self.requests[request] = None
        self.max_blocks += request.max_blocks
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
        self.runner.cache.release()
        self._speculator.clear()

    def rest(self) -> None:
        """Let go of the model, and of what was swapped out, while there is nothing to do."""
        self.snapshot, self._needs_inference_mode, self._has_extras = None, False, False
        self.runner.cache.drop_all_swapped()
        self._speculator.clear()

    def _run(self, output: SchedulerOutput[RequestState]) -> tuple[Tensor, Choosing]:
        assert self.snapshot
        for request in output.rejected:
            self._retire(request, self._too_large(request))
        num_blocks = grown_size(self.runner.cache, self.scheduler.pool, self.max_blocks)
        embeddings = _embeddings(output) if self._has_extras else []
        wants_hidden = self._has_extras and any(request.hidden_states for request in self.scheduler.running)
        logits, layers, _ = self.runner.run(self.snapshot.model, output, num_blocks, embeddings, wants_hidden)
        for chunk, row in _first_rows(output) if layers else ():
            if chunk.group.hidden_states:
                chunk.group.hidden_states.record(chunk, row, layers, chunk.group.strategy)
        self.scheduler.counters.steps += 1
        self.scheduler.counters.computed_tokens += output.num_tokens
        if output.scored:
            score_step(self.runner.ops, self.scheduler, output, logits)
            return logits, _rows_of_choice(output)
        if len(logits) == len(output.choosing):  # A row each.
            return logits, list(zip(output.choosing, range(len(logits)), strict=True))
        choosing, row = [], 0
        for request in output.choosing:
            choosing.append((request, row))
            row += len(request.sequences) + len(request.draft)
        return logits, choosing

    def _choose(self, logits: Tensor, choosing: Choosing) -> tuple[list[Candidates], list[int]]:
        """Each request says what it wants of its rows, and one batched pass answers them all. Returns the answers, and
        where each request's end among them."""
        rows = [first + source for request, first in choosing for source in request.strategy.sources]
        if len(rows) != len(logits) or rows != list(range(len(rows))):
            logits = logits[rows]
        queries: list[TokenQuery] = []
        ends, end = [], 0
        for request, _ in choosing:
            try:
                queries += request.strategy.query(logits, end)
            except Exception as error:
                if is_out_of_memory(error) and len(self.scheduler.running) > 1:
                    raise
                self._retire(request, error)
                queries += [TokenQuery()] * len(request.strategy.sources)
            ends.append(end := len(queries))
        return choose(self.runner.ops, logits, queries), ends

    def _record(self, picks: list[Candidates], ends: list[int], choosing: Choosing) -> Choosing:
        """Give each request its tokens. Returns those for which the step has already computed the next logits."""
        guessed, branch, start = [], self.scheduler.branch, 0
        for (request, row), end in zip(choosing, ends, strict=True):
            own_picks, start = picks[start:end], end
            if request.status is not Status.RUNNING:  # Its query has failed, or another thread has ended it.
                continue
            self._recording = request
            if continuations := self._advance(request, own_picks):
                branch(request, continuations)
                if request.is_scored or request.snapshot.model.restart_length:
                    self._prepare_next(request)
                if request.draft and self.scheduler.verify_guess(request):
                    request.num_guessed += 1
                    guessed.append((request, row + 1))
                request.report_step()
            else:
                self._retire(request)
            self._recording = None
        return guessed

    def _advance(self, request: RequestState, picks: list[Candidates]) -> list[Continuation]:
        strategy, keys = request.strategy, request.final_keys
        if keys:
            sequences = dict(
                zip(live_rows(strategy), map(request.sequences.__getitem__, strategy.sources), strict=True)
            )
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


def _first_rows(output: SchedulerOutput[RequestState]) -> Iterator[tuple[Chunk, int]]:
    """Each chunk, with the place of its first token among the step's."""
    row = 0
    for chunk in output.chunks:
        yield chunk, row
        row += chunk.end - chunk.start + len(chunk.draft)


def _embeddings(output: SchedulerOutput[RequestState]) -> list[tuple[int, Tensor]]:
    runs = []
    for (request, sequence, start, end, _, _), row in _first_rows(output):
        if request.has_embeddings:
            given = request.strategy.prompts[sequence.prompt_index].embeddings
            if given is not None and start < len(given):
                runs.append((row, given[start:end]))
    return runs


def _rows_of_choice(output: SchedulerOutput[RequestState]) -> Choosing:
    """For a step in which some rows of the logits are there only to be scored."""
    first_rows: dict[RequestState, int] = {}
    end_row = 0
    for chunk in output.chunks:
        end_row += chunk.num_logits
        first_rows.setdefault(chunk.group, end_row - 1 - len(chunk.draft))
    return [(request, first_rows[request]) for request in output.choosing]
