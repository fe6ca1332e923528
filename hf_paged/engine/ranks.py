"""The engine's loop on a sharded model. Rank 0 schedules and chooses tokens, and the others carry out its orders.

A follower listens only while its own script waits for a result. So rank 0 sends only what a follower is bound to wait
for: a step, or news of a job. Each message says, in this order: the counters, the state of the cache, the jobs' news
and, for a step, the order.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, fields, replace
from functools import partial
from zlib import crc32

import torch
from torch import Tensor

from hf_paged.cache.kv_cache import CacheLayout
from hf_paged.engine.config import PagedConfig
from hf_paged.engine.job import Call, Job
from hf_paged.engine.loop import Loop
from hf_paged.engine.mirroring import Mirror, Reporter
from hf_paged.engine.orders import read_order, write_order
from hf_paged.engine.packing import Order
from hf_paged.engine.plan import Counters, Limits
from hf_paged.engine.runner import Runner
from hf_paged.engine.sizing import plan_limits
from hf_paged.models.bound import BoundModel
from hf_paged.models.family import Family
from hf_paged.ops.interface import Ops
from hf_paged.parallel.lifeline import RankFailure
from hf_paged.parallel.message import Reader, Writer
from hf_paged.parallel.team import Team

_DISMISSED = "rank 0 has finished its work"


def new_loop(config: PagedConfig, family: Family) -> Loop:
    """For a sharded model, all ranks must call this together."""
    if family.shard is None:
        return Loop(config)
    with family.shard.team.together():
        return (Follower if family.shard.team.rank else Leader)(config, family)


class _Rank(Loop):
    def __init__(self, config: PagedConfig, family: Family) -> None:
        super().__init__(config)
        assert family.shard
        self.team = team = family.shard.team
        self._num_runners = 0
        self._attended_by_worker: weakref.WeakSet[Job] = weakref.WeakSet()
        team.lifeline.listen(partial(_set_fatal_error, weakref.ref(self)))

        model = BoundModel(family)
        layout = model.cache_layout(config.block_size)
        setup = crc32(repr((config, family.shard.widths, len(family.layers), layout.dtype)).encode())
        # This also waits until every rank holds its weights, so that what is free then stays free.
        if any(other != [setup] for other in team.compare([setup])):
            raise ValueError("the ranks differ in their model, dtype or paged_config; give them all the same")
        own = plan_limits(config, layout, model.vocab_size, team.num_local_ranks)
        num_blocks, swap_blocks = map(min, zip(*team.compare([own.num_blocks, own.swap_blocks]), strict=True))
        self._limits, self._item_bytes = (
            replace(own, num_blocks=num_blocks, swap_blocks=swap_blocks),
            layout.dtype.itemsize,
        )
        self.open_call(family)

    def submit_unattended(self, job: Job) -> None:
        self._attended_by_worker.add(job)
        super().submit_unattended(job)

    def _plan_limits(self, layout: CacheLayout, vocab_size: int) -> Limits:
        """Any thread may open a call at any time, so the ranks cannot confer again."""
        if self.config.num_blocks:
            return self._limits
        return replace(self._limits, num_blocks=self._limits.num_blocks * self._item_bytes // layout.dtype.itemsize)

    def _next_runner_id(self, layout: CacheLayout) -> int:
        """The same on all ranks, unless they have gone through different dtypes."""
        self._num_runners += 1
        return crc32(f"{self._num_runners} {layout.dtype}".encode()) >> 1


def _set_fatal_error(reference: "weakref.ref[_Rank]", cause: str) -> None:
    if loop := reference():
        loop.fatal_error = RankFailure(cause)
        if loop.runner:
            loop.runner.graphs = None  # NCCL cannot shut down while a graph holds its collectives.


class _Announcer:
    """What the leader's loop and its runners share."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.reporter = Reporter()
        self.blocks_used = 0
        self.counters = Counters()

    def send(self, runner: Runner | None, runner_id: int = 0, order: Order | None = None) -> None:
        writer = Writer()
        writer.numbers([self.blocks_used, *astuple(self.counters)], "q")
        num_blocks, has_swapped = (runner.cache.num_blocks, runner.cache.has_swapped) if runner else (0, False)
        writer.numbers([num_blocks, has_swapped, runner_id, order is not None])
        self.reporter.write(writer)
        if order:
            write_order(writer, order)
        self.team.send(writer.finish())
        if order is None:  # It may be the last, and no rank may end before the slowest has it.
            self.team.wait_for_all()


class _LeadingRunner(Runner):
    def __init__(self, layout: CacheLayout, ops: Ops, announcer: _Announcer, runner_id: int) -> None:
        super().__init__(layout, ops)
        self._announcer = announcer
        self._id = runner_id

    def carry_out(self, model: BoundModel, order: Order) -> Tensor | None:
        with self._announcer.team.together(), self._announcer.team.stepping():
            self._announcer.send(self, self._id, order)
            return super().carry_out(model, order)


class Leader(_Rank):
    def __init__(self, config: PagedConfig, family: Family) -> None:
        assert family.shard
        self._announcer = _Announcer(family.shard.team)
        self._is_mirrored = True
        self._submitting = threading.Lock()
        super().__init__(config, family)
        self.counters = self._announcer.counters

    def lead_alone(self) -> None:
        """From now on the others only `follow`: they make no calls, and get no results."""
        self._is_mirrored = False

    def dismiss(self) -> None:
        """Let the others return from `follow`."""
        self.close()
        self.team.lifeline.end(_DISMISSED)
        self.team.lifeline.wait_until_told()

    def submit(self, jobs: Iterable[Job]) -> None:
        listed = list(jobs)
        with self._submitting:
            for job in listed if self._is_mirrored else ():
                self._announcer.reporter.add(job)
            super().submit(listed)

    def abort(self, jobs: Iterable[Job]) -> None:
        super().abort(self._note_aborts(jobs))

    def close(self) -> None:
        self._note_aborts(self._announcer.reporter.jobs)
        super().close()

    def _note_aborts(self, jobs: Iterable[Job]) -> list[Job]:
        unfinished = [job for job in jobs if not job.is_done]
        for job in unfinished:
            self._announcer.reporter.note_abort(job, is_awaited=job in self._attended_by_worker)
        return unfinished

    def _new_runner(self, layout: CacheLayout, ops: Ops) -> Runner:
        return _LeadingRunner(layout, ops, self._announcer, self._next_runner_id(layout))

    def _step(self) -> None:
        self._announcer.blocks_used = self.blocks_used
        with self.team.together():  # Only an interrupt gets out of a step.
            super()._step()

    def _end_turn(self) -> None:
        if self._announcer.reporter.has_awaited_news():
            self._announcer.blocks_used = self.blocks_used
            with suppress(RankFailure), self.team.together():  # This rank's results are whole all the same.
                self._announcer.send(self.batch.runner if self.batch else None)


class Follower(_Rank):
    def __init__(self, config: PagedConfig, family: Family) -> None:
        self._mirror = Mirror()
        self._call: Call | None = None
        self._runner_ids: weakref.WeakKeyDictionary[Runner, int] = weakref.WeakKeyDictionary()
        self._blocks_used = 0
        super().__init__(config, family)

    @property
    def blocks_used(self) -> int:
        return self._blocks_used if self._mirror.jobs else 0

    def follow(self, family: Family) -> None:
        """Carry out the steps of a leader that runs alone, until it dismisses this rank."""
        call = self.open_call(family)
        try:
            with self.team.together():
                while True:
                    self._obey(call)
        except RankFailure as failure:
            if str(failure) != _DISMISSED:
                raise

    def abort(self, jobs: Iterable[Job]) -> None:
        """Rank 0's worker may be a step ahead, so this rank's goes on until it hears that the job is over."""
        super().abort([job for job in jobs if job not in self._attended_by_worker])

    def close(self) -> None:
        self._mirror.fail(RuntimeError("the engine was closed while this request was running"))
        super().close()

    def _new_runner(self, layout: CacheLayout, ops: Ops) -> Runner:
        runner = Runner(layout, ops)
        self._runner_ids[runner] = self._next_runner_id(layout)
        return runner

    def _settle(self) -> None:
        while self._arrivals:
            self._call, job = self._arrivals.popleft()
            if job:
                with self._failing_jobs():
                    self._mirror.add(job)
        if self._aborts:
            while self._aborts:
                self._aborts.popleft().finish()
            self._mirror.drop_finished()
        if not self._mirror.jobs:
            self._call = None

    def _step(self) -> None:
        if self._call:
            with self._failing_jobs():
                self._obey(self._call)

    @contextmanager
    def _failing_jobs(self) -> Iterator[None]:
        try:
            with self.team.together():
                yield
        except Exception as error:
            self._mirror.fail(error)

    def _obey(self, call: Call) -> None:
        reader, runner, model = Reader(self.team.receive()), call.runner, call.model
        self._blocks_used, *counts = reader.numbers("q")
        for counter, value in zip(fields(Counters), counts, strict=True):
            setattr(self.counters, counter.name, value)
        num_blocks, has_swapped, runner_id, has_order = reader.numbers()
        # Only rank 0 knows when the blocks are no longer needed. Its cache shrinks only by being released.
        if not num_blocks or (has_order and num_blocks < runner.cache.num_blocks):
            runner.cache.release()
        elif not has_swapped:
            runner.cache.drop_all_swapped()
        self._mirror.read(reader)
        if not has_order:
            return self.team.wait_for_all()
        order = read_order(reader)
        if runner_id != self._runner_ids[runner] or (order.is_replayed and not runner.can_replay(model)):
            raise ValueError(
                "this rank and rank 0 differ in dtype, autocast or hooks; make the same changes on every rank, and "
                "none while requests are running"
            )
        with torch.inference_mode(model.needs_inference_mode), model.modes(), self.team.stepping():
            runner.follow_streams()
            if num_blocks > runner.cache.num_blocks:
                runner.cache.grow(num_blocks)
            runner.carry_out(model, order)
