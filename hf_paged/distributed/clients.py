"""The engine on a sharded model. Rank 0 schedules and chooses tokens, and the other ranks run its steps with it.

A follower listens only while its own script waits for a result. So rank 0 sends only what a follower is bound to wait
for: a step, or news of a request.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from zlib import crc32

import torch

from hf_paged.config import PagedConfig
from hf_paged.distributed import messages
from hf_paged.distributed.heartbeat import RankFailure
from hf_paged.distributed.output_sync import Mirror, Reporter
from hf_paged.distributed.shard import Shard, shard_of
from hf_paged.distributed.tp_group import TPGroup
from hf_paged.engine.core_client import CoreClient
from hf_paged.engine.request_state import RequestState
from hf_paged.engine.snapshot import ModelSnapshot, Snapshots
from hf_paged.models.errors import Unsupported
from hf_paged.models.model_input import ModelInput, ModelOutput
from hf_paged.models.paged_model import PagedModel
from hf_paged.models.spec import CacheLayout
from hf_paged.ops.interface import Ops
from hf_paged.runner.runner import Runner
from hf_paged.runner.sizing import plan_limits
from hf_paged.scheduling.output import Counters, Limits
from hf_paged.scheduling.sequence import Status

_DISMISSED = "rank 0 has finished its work"


def new_client(config: PagedConfig, model: Any) -> CoreClient:
    """For a sharded model, all ranks must call this together."""
    if (shard := shard_of(model)) is None:
        return CoreClient(config)
    with shard.tp_group.together():
        try:
            return (Follower if shard.tp_group.rank else Leader)(config, model, shard)
        except Unsupported as cause:
            raise ValueError(f"{cause}. Only the engine can run a sharded model; use tp_size=1") from None


class _Announcer:
    """Writes rank 0's messages. Its client and its runners share it."""

    def __init__(self, tp_group: TPGroup, counters: Counters) -> None:
        self.tp_group = tp_group
        self.reporter = Reporter()
        self.blocks_used = 0
        self._counters = counters

    def send(self, runner: Runner | None, runner_id: int = 0, step: ModelInput | None = None) -> None:
        cache = (runner.cache.num_blocks, runner.cache.has_swapped) if runner else (0, False)
        reports = self.reporter.take_reports()
        self.tp_group.send(
            messages.encode(messages.Message(self._counters, self.blocks_used, *cache, runner_id, reports, step))
        )
        if step is None:  # It may be the last message, and no rank may end before the slowest has it.
            self.tp_group.wait_for_all()


class _RankRunner(Runner):
    def __init__(self, layout: CacheLayout, ops: Ops, cuda_graphs: bool, runner_id: int, announcer: _Announcer) -> None:
        super().__init__(layout, ops, cuda_graphs)
        self.id = runner_id
        self._announcer = announcer

    def execute(self, model: PagedModel, step: ModelInput) -> ModelOutput:
        tp_group = self._announcer.tp_group
        with tp_group.together(), tp_group.stepping():
            if tp_group.rank == 0:
                self._announcer.send(self, self.id, step)
            return super().execute(model, step)


class _RankSnapshots(Snapshots):
    """The ranks agree on their limits once, at the start. Later any thread may take a snapshot at any time."""

    def __init__(self, config: PagedConfig, model: Any, announcer: _Announcer) -> None:
        super().__init__(config)
        self._announcer = announcer
        self._num_runners = 0
        tp_group, paged = announcer.tp_group, PagedModel(model, self._findings)
        layout = replace(paged.cache_layout(config.block_size), is_int8=config.kv_cache_dtype == "int8")
        setup = crc32(repr((config, model._paged_shard.whole_shapes, len(layout.devices), layout.dtype)).encode())
        # This also waits until every rank holds its weights, so that the memory which is free then stays free.
        if any(other != [setup] for other in tp_group.compare([setup])):
            raise ValueError("the ranks differ in their model, dtype or paged_config; give them all the same")
        own = plan_limits(config, layout, paged.vocab_size, tp_group.num_local_ranks)
        num_blocks, swap_blocks = map(min, zip(*tp_group.compare([own.num_blocks, own.swap_blocks]), strict=True))
        self._limits = replace(own, num_blocks=num_blocks, swap_blocks=swap_blocks)
        self._item_bytes = layout.stored_dtype.itemsize

    def new_runner(self, layout: CacheLayout, ops: Ops) -> Runner:
        self._num_runners += 1
        # The same on all ranks, unless they have gone through different dtypes.
        runner_id = crc32(f"{self._num_runners} {layout.dtype}".encode())
        return _RankRunner(layout, ops, self.config.cuda_graphs, runner_id, self._announcer)

    def plan_limits(self, layout: CacheLayout, vocab_size: int) -> Limits:
        if self.config.num_blocks:
            return self._limits
        num_blocks = self._limits.num_blocks * self._item_bytes // layout.stored_dtype.itemsize
        return replace(self._limits, num_blocks=num_blocks)


class _Rank(CoreClient):
    overlaps_steps = False  # The other ranks get a step's tokens from rank 0's host.

    def __init__(self, config: PagedConfig, model: Any, shard: Shard) -> None:
        super().__init__(config)
        self.tp_group = shard.tp_group
        self.tp_group.heartbeat.listen(partial(_set_fatal_error, weakref.ref(self)))
        self._announcer = _Announcer(self.tp_group, self.counters)
        self._in_background: weakref.WeakSet[RequestState] = weakref.WeakSet()
        self.snapshots = _RankSnapshots(config, model, self._announcer)
        self.snapshot(model)

    def submit(self, requests: Iterable[RequestState], in_background: bool = False) -> None:
        listed = list(requests)
        self._in_background.update(listed if in_background else ())
        super().submit(listed, in_background)

    def capture_graphs(self, snapshot: ModelSnapshot) -> None:
        """A rank that runs its own script listens only for its requests' steps, so these capture as they come."""

    def reset_after_fork(self) -> None:
        super().reset_after_fork()
        self.is_closed = True  # The other ranks know only the parent.


def _set_fatal_error(reference: "weakref.ref[_Rank]", cause: str) -> None:
    if client := reference():
        client.fatal_error = RankFailure(cause)
        if client.snapshots.runner:
            client.snapshots.runner.graphs = None  # NCCL cannot shut down while a graph holds its collectives.


class Leader(_Rank):
    def __init__(self, config: PagedConfig, model: Any, shard: Shard) -> None:
        super().__init__(config, model, shard)
        self._is_mirrored = True
        self._submitting = threading.Lock()

    def lead_alone(self) -> None:
        """From now on the others only `follow`: they make no calls, and get no results."""
        self._is_mirrored = False

    def capture_graphs(self, snapshot: ModelSnapshot) -> None:
        if not self._is_mirrored:
            CoreClient.capture_graphs(self, snapshot)

    def dismiss(self) -> None:
        """Let the others return from `follow`."""
        self.close()
        self.tp_group.heartbeat.end(_DISMISSED)
        self.tp_group.heartbeat.wait_until_told()

    def submit(self, requests: Iterable[RequestState], in_background: bool = False) -> None:
        listed = list(requests)
        with self._submitting:
            for request in listed if self._is_mirrored else ():
                self._announcer.reporter.add(request)
            super().submit(listed, in_background)

    def abort(self, requests: Iterable[RequestState]) -> None:
        super().abort(self._note_aborts(requests))

    def close(self) -> None:
        self._note_aborts(self._announcer.reporter.requests)
        super().close()

    def reset_after_fork(self) -> None:
        super().reset_after_fork()
        self._is_mirrored, self._submitting, self._announcer.reporter = False, threading.Lock(), Reporter()

    def _note_aborts(self, requests: Iterable[RequestState]) -> list[RequestState]:
        unfinished = [request for request in requests if not request.is_done]
        for request in unfinished:
            self._announcer.reporter.note_abort(request, is_awaited=request in self._in_background)
        return unfinished

    def _step(self) -> None:
        self._announcer.blocks_used = self.blocks_used
        with self.tp_group.together():  # A step catches its errors, so this is for Ctrl-C.
            super()._step()

    def _advance(self, is_satisfied: Callable[[], bool], wanted: Iterable[RequestState] = ()) -> None:
        super()._advance(is_satisfied, wanted)
        # News travels with the next step. If this thread runs no more, the news needs a message of its own.
        if is_satisfied() and self._announcer.reporter.has_awaited_news():
            self._announcer.blocks_used = self.blocks_used
            with suppress(RankFailure), self.tp_group.together():  # This rank's results are whole all the same.
                self._announcer.send(self.core.runner if self.core else None)


class Follower(_Rank):
    """Has no core of its own. Its step is to wait for rank 0's next message, and to do what that says."""

    shows_progress = False

    def __init__(self, config: PagedConfig, model: Any, shard: Shard) -> None:
        super().__init__(config, model, shard)
        self._mirror = Mirror()
        self._snapshot: ModelSnapshot | None = None
        self._blocks_used = 0

    @property
    def blocks_used(self) -> int:
        return self._blocks_used if self._mirror.requests else 0

    def follow(self, model: Any) -> None:
        """Run the steps of a leader that leads alone, until it dismisses this rank."""
        snapshot = self.snapshot(model)
        try:
            with self.tp_group.together():
                while True:
                    self._obey(snapshot)
        except RankFailure as failure:
            if str(failure) != _DISMISSED:
                raise

    def abort(self, requests: Iterable[RequestState]) -> None:
        """Rank 0's background thread may be a step ahead, so this rank's goes on until it hears of the end."""
        super().abort([request for request in requests if request not in self._in_background])

    def close(self) -> None:
        self._mirror.fail(RuntimeError("the engine was closed while this request was running"))
        super().close()

    def _unfinished(self) -> list[RequestState]:
        return super()._unfinished() + [request for request, _ in self._mirror.requests.values()]

    def _settle(self) -> None:
        while self._arrivals:
            self._snapshot, request = self._arrivals.popleft()
            if request:
                with self._failing_requests():
                    self._mirror.add(request)
        if self._aborts:
            while self._aborts:
                self._aborts.popleft().finish(status=Status.ABORTED)
            self._mirror.drop_finished()
        if not self._mirror.requests:
            self._snapshot = None

    def _step(self) -> None:
        if self._snapshot:
            with self._failing_requests():
                self._obey(self._snapshot)

    @contextmanager
    def _failing_requests(self) -> Iterator[None]:
        try:
            with self.tp_group.together():
                yield
        except Exception as error:
            self._mirror.fail(error)

    def _obey(self, snapshot: ModelSnapshot) -> None:
        message, runner, model = messages.decode(self.tp_group.receive()), snapshot.runner, snapshot.model
        assert isinstance(runner, _RankRunner)
        self._blocks_used, self.counters, step = message.blocks_used, message.counters, message.step
        # Only rank 0 knows when the blocks are no longer needed. Its cache shrinks only by being released.
        if not message.num_blocks or (step and message.num_blocks < runner.cache.num_blocks):
            runner.cache.release()
        elif not message.has_swapped:
            runner.cache.drop_all_swapped()
        for report in message.reports:
            self._mirror.deliver(report)
        if step is None:
            return self.tp_group.wait_for_all()
        if message.runner_id != runner.id or (step.num_wanted is not None and model.graph_key is None):
            raise ValueError(
                "this rank and rank 0 differ in dtype, autocast or hooks; make the same changes on every rank, and "
                "none while requests are running"
            )
        with torch.inference_mode(model.needs_inference_mode), model.modes():
            runner.execute(model, step)
