"""Many callers, one batch. There is no engine thread: whoever is waiting for a result takes the turn to run steps."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from os import urandom
from typing import Any

from hf_paged.cache.kv_cache import CacheLayout
from hf_paged.engine.attendant import Attendant
from hf_paged.engine.batch import RunningBatch
from hf_paged.engine.config import PagedConfig
from hf_paged.engine.job import Call, Job
from hf_paged.engine.plan import Counters, Limits
from hf_paged.engine.runner import Runner
from hf_paged.engine.sizing import plan_limits
from hf_paged.engine.turn import Turn
from hf_paged.models.bound import BoundModel, Unsupported
from hf_paged.models.family import Family
from hf_paged.ops.interface import Ops
from hf_paged.ops.selection import select_ops
from hf_paged.ops.selfcheck import HeadShape


class Loop:
    """A patched model holds one. It refers back to the model only while it has work, so `del model` frees both."""

    def __init__(self, config: PagedConfig) -> None:
        self.config = config
        self.counters = Counters()
        self.batch: RunningBatch | None = None
        self.runner: Runner | None = None
        self.num_blocks = 0  # The cap that the latest call was given.
        self.fatal_error: BaseException | None = None  # Once set, no step can ever run again.
        self.reported_fallbacks: set[str] = set()
        self._is_closed = False
        self._opening = threading.Lock()
        self._turn = Turn()
        self._attendant = Attendant()
        self._arrivals: deque[tuple[Call, Job | None]] = deque()  # Without a job, only news of the model.
        self._aborts: deque[Job] = deque()
        self._parked: dict[Job, None] = {}  # Begun under other weights or adapters than the batch's.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets an engine of its own."""
        return Loop, (self.config,)

    @property
    def blocks_used(self) -> int:
        return batch.scheduler.pool.num_used if (batch := self.batch) else 0

    def open_call(self, family: Family) -> Call:
        """Look at the model as it is now. Raises `Unsupported` if the engine cannot serve it."""
        if self._turn.is_used_by_this_thread:
            raise Unsupported("the call comes from a callback or hook of a step of this same engine")
        # A busy server opens a call for every request, and binding the model each time would cost milliseconds.
        running = batch.call if self.config.frozen_weights and (batch := self.batch) else None
        if running and running.model.has_callers_modes() and running.is_current():
            return running
        with self._opening:
            model, config = BoundModel(family), self.config
            layout = model.cache_layout(config.block_size)
            if self.runner is None or self.runner.cache.layout != layout:
                shape = HeadShape(
                    layout.dtype, layout.num_heads, layout.num_kv_heads, layout.head_dim, layout.block_size
                )
                self.runner = self._new_runner(layout, select_ops(config.backend, set(layout.devices), shape))
            if (batch := self.batch) and batch.runner is self.runner:
                limits = batch.scheduler.limits
            else:
                limits = self._plan_limits(layout, model.vocab_size)
            self.num_blocks = limits.num_blocks
            fingerprint = model.fingerprint()
            return Call(model, self.runner, limits, fingerprint, fingerprint if config.frozen_weights else urandom(16))

    def renew(self, call: Call) -> Call:
        """The same call, unless the model has changed since it began."""
        if call.is_current():
            return call
        family = call.model.family
        with call.model.modes():
            return self.open_call(type(family)(family.model))

    def refresh(self, job: Job) -> None:
        """For a caller who comes back to a submitted job, and may have changed the model meanwhile."""
        if not job.is_done:
            self._arrivals.append((self.renew(job.call), None))

    def submit(self, jobs: Iterable[Job]) -> None:
        """Queue the jobs. They advance while any thread is in `wait`."""
        self._arrivals.extend([(job.call, job) for job in jobs])

    def submit_unattended(self, job: Job) -> None:
        """Queue a job whose caller cannot `wait`. A worker does, for as long as there are such jobs."""
        self.submit([job])
        self._attendant.add(self, job)

    def fail(self, job: Job, error: BaseException) -> None:
        """End the job now. Its blocks come back with the next turn."""
        job.finish(error)
        self._aborts.append(job)

    def abort(self, jobs: Iterable[Job]) -> None:
        """End those that are unfinished, within a step. It never waits, as a garbage collection may call it."""
        self._aborts.extend(job for job in jobs if not job.is_done)
        while self._turn.take():
            self._use_turn(lambda: True)
            if not self._aborts:
                break

    def wait(self, job: Job, has_news: Callable[[], bool] = lambda: False) -> None:
        """Return when the job is done or has news."""
        while not (job.is_done or has_news()):
            if job in self._parked:
                self._resume(job.call)
            self._run_until(lambda: job.is_done or has_news() or job in self._parked)

    def _resume(self, old: Call) -> None:
        """Bring back the jobs that began under the same model as this call, under the model as it is now."""
        call = self.renew(old)
        with self._opening:
            for job in [job for job in list(self._parked) if job.call.fingerprint == old.fingerprint]:
                if job.call.model.autocast == old.model.autocast:
                    job.move_to(call)
                    self._arrivals.append((call, job))
                    self._parked.pop(job, None)

    def _run_until(self, is_satisfied: Callable[[], bool]) -> None:
        if self._turn.is_used_by_this_thread:
            raise RuntimeError("a callback or hook cannot wait for the engine whose step it is part of")
        try:
            if self._turn.take_unless(is_satisfied):
                self._use_turn(is_satisfied)
        finally:
            if self._aborts:
                self.abort(())

    def close(self) -> None:
        """Fail what is unfinished, and free the pool and the worker."""
        jobs = [job for _, job in list(self._arrivals) if job] + list(self.batch.jobs.values() if self.batch else ())
        jobs += self._parked
        for job in jobs:
            self.fail(job, RuntimeError("the engine was closed while this request was running"))
        self._is_closed = True
        self._turn.take_unless(lambda: False)
        self._use_turn(lambda: True)
        self._attendant.join()

    def _new_runner(self, layout: CacheLayout, ops: Ops) -> Runner:
        return Runner(layout, ops)

    def _plan_limits(self, layout: CacheLayout, vocab_size: int) -> Limits:
        return plan_limits(self.config, layout, vocab_size)

    def _step(self) -> None:
        if self.batch and not self.batch.step():
            try:
                self.batch.runner.wait_for_devices()
            except RuntimeError as error:  # Some CUDA errors last as long as the process.
                self.fatal_error = error

    def _end_turn(self) -> None:
        """The last thing done with the turn, once the batch has settled."""

    def _use_turn(self, is_satisfied: Callable[[], bool]) -> None:
        def run_steps() -> None:
            self._settle()
            while not is_satisfied():
                self._step()
                self._settle()
                self._turn.announce_progress()
            self._end_turn()

        self._turn.use(run_steps)

    def _settle(self) -> None:
        """Bring the batch up to date with the aborts and arrivals, and let an idle one give its memory back."""
        while self._aborts:
            self._aborts[0].finish()
            self._parked.pop(self._aborts[0], None)
            if self.batch:
                self.batch.abort(self._aborts[0])
            self._aborts.popleft()
        if self.batch:
            self.batch.repair()
            if not self.batch.jobs:
                self.batch.rest()
        while self._arrivals and self._admit(*self._arrivals[0]):
            self._arrivals.popleft()
        if (
            self.batch
            and not self.batch.jobs
            and (self._is_closed or self.batch.has_shrunk or not self.config.frozen_weights)
        ):
            self._drop_batch()

    def _admit(self, call: Call, job: Job | None) -> bool:
        """A job for another autocast waits until the batch has run dry."""
        if job and job.is_done:
            return True
        if self.batch and self.batch.fingerprint != call.fingerprint:
            # They would run on a model that they did not begin with. Each waits until its own caller wants more.
            jobs = dict.fromkeys(self.batch.jobs.values())
            try:
                self._drop_batch()
            finally:  # Only now, or another thread could resume one that is still in the batch.
                self._parked.update(jobs)
        if job is None or (self.batch and job.group in self.batch.jobs):
            return True
        if self.batch and (self.batch.runner is not call.runner or self.batch.autocast != call.model.autocast):
            if self.batch.jobs:
                return False
            self._drop_batch()
        self.batch = self.batch or RunningBatch(call, self.counters)
        self.batch.add(call, job)
        return True

    def _drop_batch(self) -> None:
        batch, self.batch = self.batch, None
        if batch:
            batch.runner.cache.release()
