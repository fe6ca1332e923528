"""Many threads, one batch. There is no engine thread: whoever waits for a result runs the steps, for everyone."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from hf_paged.config import PagedConfig
from hf_paged.engine.background import BackgroundStepper
from hf_paged.engine.core import EngineCore
from hf_paged.engine.request_state import RequestState
from hf_paged.engine.snapshot import ModelSnapshot, Snapshots
from hf_paged.engine.step_lock import StepLock
from hf_paged.engine.step_report import StepReport, Watcher
from hf_paged.models.errors import Unsupported
from hf_paged.runner.runner import Runner
from hf_paged.scheduling.output import Counters, Limits
from hf_paged.scheduling.scheduler import Scheduler
from hf_paged.scheduling.sequence import Status


class CoreClient:
    """Carries requests from any thread into the `EngineCore` and out again.

    A patched model holds one. It refers back to the model only while it has work, so `del model` frees both.
    """

    shows_progress = True
    overlaps_steps = True

    def __init__(self, config: PagedConfig) -> None:
        self.config = config
        self.counters = Counters()
        self.snapshots = Snapshots(config)
        self.core: EngineCore | None = None
        self.fatal_error: BaseException | None = None  # Once it is set, no step can ever run again.
        self.is_closed = False
        self.reported_fallbacks: set[str] = set()
        self.engine: Callable[[], Any] = lambda: None  # A weak reference to the model's `Engine`.
        self.pinned: ModelSnapshot | None = None  # From a front end that alone holds the model, and never changes it.
        self.watcher: Watcher | None = None
        self.on_step: Callable[[StepReport], None] | None = None
        self.redraws: list[Callable[[], None]] = []  # Of the progress bars that are open.
        self.max_chunk = 0  # If set, the most tokens that one prompt gets in a step in which others are decoding.
        self._lock = StepLock()
        self._background = BackgroundStepper()
        # Any thread appends to these two, and the holder of the lock empties them. A snapshot arrives without a
        # request when a caller has found that the model changed.
        self._arrivals: deque[tuple[ModelSnapshot, RequestState | None]] = deque()
        self._aborts: deque[RequestState] = deque()
        self._paused: dict[RequestState, None] = {}
        _clients.add(self)

    @property
    def blocks_used(self) -> int:
        return core.scheduler.pool.num_used if (core := self.core) else 0

    def snapshot(self, module: Any) -> ModelSnapshot:
        if self._lock.is_held_by_this_thread:
            raise Unsupported("the call comes from a callback or hook of a step of this same engine")
        if self.pinned:
            return self.pinned
        core = self.core
        # A busy server wants a snapshot for every request, and a new one takes milliseconds.
        latest = core.snapshot if core and self.config.frozen_weights else None
        if latest and latest.model.has_callers_modes() and latest.is_current():
            return latest
        return self.snapshots.take(module, self._pool_in_use())

    def renew(self, snapshot: ModelSnapshot, meanwhile: Callable[[], None] = lambda: None) -> ModelSnapshot:
        """The same snapshot, unless the model has changed since it was taken."""
        if snapshot is self.pinned or snapshot.is_current(meanwhile):
            return snapshot
        with snapshot.model.modes():
            return self.snapshots.take(snapshot.model.module, self._pool_in_use())

    def refresh(self, request: RequestState) -> None:
        """For a caller who comes back to a submitted request, and may have changed the model meanwhile."""
        if not request.is_done:
            self._arrivals.append((self.renew(request.snapshot, partial(self._keep_busy, request.snapshot)), None))

    def submit(self, requests: Iterable[RequestState], in_background: bool = False) -> None:
        """They advance while any thread waits. If their caller cannot wait, a background thread does."""
        arrivals = [(request.snapshot, request) for request in requests]
        self._arrivals.extend(arrivals)
        for _, request in arrivals if in_background else ():
            self._background.add(request, self._drive, self.close)

    def abort(self, requests: Iterable[RequestState]) -> None:
        """End those that are unfinished, within a step. It never waits, since a garbage collection may call it."""
        self._aborts.extend(request for request in requests if not request.is_done)
        self.settle()

    def settle(self) -> None:
        """Take in the aborts and arrivals without a step. If another thread holds the lock, that one will."""
        while self._lock.run(lambda: self._advance(lambda: True), wait=False) and self._aborts:
            pass

    def wait(self, is_satisfied: Callable[[], bool], requests: Iterable[RequestState] = ()) -> None:
        """Run steps, or let another thread run them, until the condition holds. Paused `requests` are resumed."""
        if self._lock.is_held_by_this_thread:
            raise RuntimeError("a callback or hook cannot wait for the engine whose step it is part of")
        try:
            while not is_satisfied():
                self._lock.run(lambda: self._advance(is_satisfied, requests), wait=True)
        finally:
            if self._aborts:  # They came while this thread held the lock, so their senders could not carry them out.
                self.settle()

    def capture_graphs(self, snapshot: ModelSnapshot) -> None:
        """Capture the CUDA graphs now, so that no request has to wait for one."""
        runner = snapshot.runner
        with snapshot.model.modes():
            while not self._lock.run(lambda: runner.capture_graphs(snapshot.model, snapshot.limits), wait=True):
                pass

    def close(self) -> None:
        """Fail what is unfinished, and free the pool and the background thread."""
        if self._lock.is_held_by_this_thread:
            raise RuntimeError("a callback or hook cannot close the engine whose step it is part of")
        self.is_closed = True
        while not self._lock.run(lambda: self._advance(lambda: True), wait=True):
            pass
        self._background.join()

    def reset_after_fork(self) -> None:
        """A child has none of the threads that were in the engine, so it drops their locks and requests unread."""
        if self.snapshots.runner and torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # OpenMP would wait forever for the parent's worker threads.
        inherited, counters, engine, was_closed = self._unfinished(), self.counters, self.engine, self.is_closed
        CoreClient.__init__(self, self.config)
        self.counters, self.engine, self.is_closed = counters, engine, was_closed
        for request in inherited:
            request.on_progress = None
            request.finish(RuntimeError("this request was started before a fork, and runs in the parent process only"))

    def _keep_busy(self, snapshot: ModelSnapshot) -> None:
        """The weights' values come from a card only after the step in flight. So queue another behind them."""

        def go_ahead() -> None:
            if self.core and self.core.fingerprint == snapshot.fingerprint and not self._aborts:
                self.core.go_ahead(self.watcher)

        if self._lock.run(go_ahead, wait=False) and self._aborts:  # Their senders found the lock held.
            self.settle()

    def _pool_in_use(self) -> tuple[Runner, Limits] | None:
        return (core.runner, core.scheduler.limits) if (core := self.core) else None

    def _new_core(self, snapshot: ModelSnapshot) -> EngineCore:
        return EngineCore(snapshot, Scheduler(snapshot.limits, self.counters), self.overlaps_steps)

    def _drive(self, request: RequestState) -> None:
        try:
            self.wait(lambda: request.is_done, [request])
        except BaseException as error:
            self._aborts.append(request)
            request.finish(error)
        try:
            self.settle()
        except BaseException as error:  # Not even cleaning up works.
            self.fatal_error = error

    # The methods below run under the lock.

    def _advance(self, is_satisfied: Callable[[], bool], wanted: Iterable[RequestState] = ()) -> None:
        self._settle()
        for request in wanted if self._paused else ():
            if request in self._paused:
                self._resume(request.snapshot)
                self._settle()
        if not is_satisfied():
            self._step()
            self._settle()

    def _step(self) -> None:
        if not (self.core and self.core.requests):
            return
        report = self.core.step(self.watcher, self.max_chunk)
        if self.on_step:
            self.on_step(report)
        for redraw in self.redraws[:]:
            redraw()
        if not report.is_ok:
            try:
                self.core.runner.wait_for_devices()
            except RuntimeError as error:  # Some CUDA errors last as long as the process.
                self.fatal_error = error

    def _settle(self) -> None:
        """Bring the batch up to date with the aborts and arrivals, and let an idle one give its memory back."""
        for request in self._unfinished() if self.is_closed else ():
            self._aborts.append(request)
            request.finish(RuntimeError("the engine was closed while this request was running"))
        while self._aborts:  # Each leaves its queue last, so that an interrupt cannot lose it.
            self._aborts[0].finish(status=Status.ABORTED)
            self._paused.pop(self._aborts[0], None)
            if self.core:
                self.core.remove(self._aborts[0])
            self._aborts.popleft()
        if self.core:
            self.core.repair()
            if not self.core.requests:
                self.core.rest()
        while self._arrivals and self._admit(*self._arrivals[0]):
            self._arrivals.popleft()
        keeps_pool = self.config.frozen_weights and not self.is_closed
        if self.core and not self.core.requests and (self.core.has_shrunk or not keeps_pool):
            self._drop_core()

    def _admit(self, snapshot: ModelSnapshot, request: RequestState | None) -> bool:
        """Returns False for a request that needs another autocast or cache, and must wait until the batch is empty."""
        if request and request.is_done:
            return True
        if self.core and self.core.fingerprint != snapshot.fingerprint:
            # The model has changed, perhaps only for this one call. The others wait until their own callers want more.
            self._paused.update(self.core.requests)
            for other in self.core.requests:
                other.status = Status.PAUSED
            self._drop_core()
        if request is None or (self.core and request in self.core.requests):
            return True
        if self.core and (self.core.runner is not snapshot.runner or self.core.autocast != snapshot.model.autocast):
            if self.core.requests:
                return False
            self._drop_core()
        self.core = self.core or self._new_core(snapshot)
        self.core.add(request)
        return True

    def _resume(self, old: ModelSnapshot) -> None:
        """Bring back the requests that began under this snapshot's model, with the model as it is now."""
        snapshot = self.renew(old)
        for request in list(self._paused):
            if (
                request.snapshot.fingerprint == old.fingerprint
                and request.snapshot.model.autocast == old.model.autocast
            ):
                request.status = Status.PREEMPTED if request.num_steps else Status.WAITING
                request.move_to(snapshot)
                self._arrivals.append((snapshot, request))
                del self._paused[request]

    def _drop_core(self) -> None:
        core, self.core = self.core, None
        if core:
            core.release()

    def _unfinished(self) -> list[RequestState]:
        arrived = [request for _, request in list(self._arrivals) if request]
        return [*arrived, *self._paused, *(self.core.requests if self.core else ())]


_clients: "WeakSet[CoreClient]" = WeakSet()


def _reset_all_after_fork() -> None:
    for client in list(_clients):
        client.reset_after_fork()


os.register_at_fork(after_in_child=_reset_all_after_fork)
