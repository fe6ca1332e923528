"""Playing a workload against a system. The clock moves by each step's duration, and skips idle time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from statistics import fmean
from typing import Protocol

from hf_paged.bench.serving.server import Server, WatchedScheduler
from hf_paged.bench.serving.systems import make_scheduler
from hf_paged.bench.serving.workloads import Arrival, Workload
from hf_paged.scheduling.sequence import SequenceGroup

# This share of a saturated run is left out. All contexts are short at its start, which would flatter paging.
_WARM_UP_SHARE = 0.25


class Executor(Protocol):
    """Carries out one scheduler's plans."""

    def submit(self, arrival: Arrival) -> SequenceGroup:
        """Announce the request to the scheduler, and add it."""

    def step(self) -> tuple[float, int, list[SequenceGroup]]:
        """Runs a step. Returns its seconds, how many requests got a token, and the requests that finished."""


ExecutorFactory = Callable[[WatchedScheduler, Workload, int], Executor]  # The integer is the seed.


@dataclass(frozen=True)
class Metrics:
    """Means are over the time when the system was busy. docs/paper.md defines each."""

    completed: int
    throughput: float
    normalized_latency: float | None
    mean_batch: float
    kv_utilization: float
    kv_allocated: float
    blocks_saved: float
    mean_step_seconds: float
    preemptions: int


class _Totals:
    def __init__(self) -> None:
        self.steps = self.tokens = 0
        self.seconds = self.requests = self.filled = self.allocated = self.unshared = 0.0


def replay(
    make_executor: ExecutorFactory, server: Server, workload: Workload, rate: float | None, duration: float, seed: int
) -> Metrics:
    """Requests arrive for `duration` seconds, and all run to their end.

    With no rate, the queue never runs dry and the run stops after `duration`. Its `throughput` is then the rate
    that the system sustains: above it, the queue and the latency grow without bound.
    """
    scheduler = make_scheduler(server, workload)
    executor = make_executor(scheduler, workload, seed)
    arrivals = workload.arrivals(rate, duration, server.max_length, seed)
    warm_up, deadline = (_WARM_UP_SHARE * duration, duration) if rate is None else (0.0, inf)
    door = _Door(arrivals, scheduler, executor)
    totals, clock = _Totals(), 0.0
    withheld: list[SequenceGroup] = []
    latencies: list[float] = []
    while clock < deadline:
        if not scheduler.running and not scheduler.waiting:
            if door.next_time == inf:
                break
            clock = max(clock, door.next_time)
        if door.next_time <= clock:
            door.let_in(clock)
        seconds, num_tokens, finished = executor.step()
        clock += seconds
        if clock > warm_up:
            num_requests, filled, allocated, unshared = scheduler.usage
            totals.steps += 1
            totals.tokens += num_tokens
            totals.seconds += seconds
            totals.requests += seconds * num_requests
            totals.filled += seconds * filled
            totals.allocated += seconds * allocated
            totals.unshared += seconds * unshared
        if finished:
            withheld += finished
            if not scheduler.is_withholding:
                latencies += [(clock - time) / length for time, length in map(door.inside.pop, withheld)]
                withheld = []

    # Counting tokens, not requests, keeps a short saturated run from depending on which requests just ended.
    sustained = totals.tokens / totals.seconds / door.mean_output_len
    return Metrics(
        completed=len(latencies),
        throughput=sustained if rate is None else len(latencies) / max(clock, duration),
        normalized_latency=None if rate is None else fmean(latencies),
        mean_batch=totals.requests / totals.seconds,
        kv_utilization=totals.filled / totals.allocated,
        kv_allocated=totals.allocated / totals.seconds / (scheduler.limits.num_blocks * server.block_size),
        blocks_saved=1 - totals.allocated / totals.unshared,
        mean_step_seconds=totals.seconds / totals.steps,
        preemptions=scheduler.counters.preemptions,
    )


class _Door:
    """Holds back the arrivals that no step could admit yet, so that an overload takes no memory."""

    def __init__(self, arrivals: Iterator[Arrival], scheduler: WatchedScheduler, executor: Executor) -> None:
        self.inside: dict[SequenceGroup, tuple[float, int]] = {}  # Each one's time of arrival and output length.
        self._arrivals, self._scheduler, self._executor = arrivals, scheduler, executor
        self._next = next(arrivals)
        self.next_time = self._next.time
        self._num_requests = self._num_output_tokens = 0

    @property
    def mean_output_len(self) -> float:
        return self._num_output_tokens / self._num_requests

    def let_in(self, clock: float) -> None:
        scheduler = self._scheduler
        while self.next_time <= clock and len(scheduler.waiting) < scheduler.limits.max_sequences:
            arrival = self._next
            self.inside[self._executor.submit(arrival)] = arrival.time, arrival.output_len
            self._num_requests += 1
            self._num_output_tokens += arrival.output_len
            self._next = next(self._arrivals, Arrival(inf, [], 0))
            self.next_time = self._next.time
