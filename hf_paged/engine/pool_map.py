"""The pool's state, for someone who watches it. It holds block ids and counts, and never a token."""

import threading
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import count, islice
from time import monotonic

import numpy as np

from hf_paged.engine.core_client import CoreClient
from hf_paged.engine.request_state import RequestState
from hf_paged.scheduling.block_pool import BlockPool
from hf_paged.scheduling.output import SchedulerOutput
from hf_paged.scheduling.scheduler import Scheduler
from hf_paged.scheduling.sequence import Status

CACHED = -1  # In place of a number of holders: nobody holds the block, but a later prompt can find it.
# These bound the work of a step and of a reading, whatever the size of the pool and of the batch.
MAX_CELLS = 192
MAX_REQUESTS = 8
MAX_ROWS = 8
MAX_COLUMNS = 48
_STATUS_NAMES = {status: status.name.lower() for status in Status}


@dataclass
class RequestView:
    """A request's blocks at its latest step. They stay after it ends, so that a quick request can still be seen."""

    number: int
    prompt_tokens: int
    hit_tokens: int | None  # None if it was running before anyone watched.
    status: str = "running"
    new_tokens: int = 0  # Of all its sequences.
    num_sequences: int = 1
    first_column: int = 0  # Where in the block tables `tables` starts.
    tables: list[list[int]] = field(default_factory=list)
    holders: list[list[int]] = field(default_factory=list)  # For each block of `tables`.


@dataclass
class PoolView:
    time: float  # In seconds, from an arbitrary start.
    block_size: int
    num_blocks: int
    free: int
    cached: int
    owned: int
    shared: int
    saved: int  # How many more blocks the running sequences would hold if they shared none.
    first_block: int
    max_cells: int
    cells: list[int]  # For each block from `first_block` on, how many sequences hold it, or `CACHED`.
    running: int
    waiting: int
    new_tokens: int  # Counted only while someone watches.
    prefix_hit_tokens: int
    preemptions: int
    requests: list[RequestView]  # The newest first.


@dataclass
class _Progress:
    view: RequestView
    num_steps: int
    num_rows: int  # How many tokens its next step gives it.


class PoolMap:
    """Follows the steps from `watch` to `unwatch`. Any thread may read it, and a reading never waits for a step."""

    def __init__(self, client: CoreClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._unfinished: dict[RequestState, _Progress] = {}  # In the order in which they started.
        self._newest: deque[RequestView] = deque(maxlen=MAX_REQUESTS)
        self._numbers = count(1)
        self._new_tokens = 0
        self._is_watching = False

    def watch(self) -> None:
        with self._lock:
            if self._is_watching:
                return
            self._is_watching, self._client.watcher = True, self._note_step
            for request in list(core.requests) if (core := self._client.core) else ():
                if request.status is not Status.WAITING:
                    self._add(request, None)

    def unwatch(self) -> None:
        with self._lock:
            self._is_watching, self._client.watcher = False, None
            self._catch_up()
            # What becomes of the unfinished ones will not be seen.
            dropped = {progress.view.number for progress in self._unfinished.values()}
            self._newest = deque((view for view in self._newest if view.number not in dropped), MAX_REQUESTS)
            self._unfinished = {}

    def read(self, first_block: int = 0) -> PoolView:
        """A step may be under way, so two figures can be a step apart."""
        client, core = self._client, self._client.core
        scheduler = core.scheduler if core else None
        pool = scheduler.pool if scheduler else BlockPool(client.snapshots.num_blocks)
        running = list(scheduler.running) if scheduler else []
        used, cached = pool.num_used, pool.num_cached
        shared, saved = _count_sharing(running)
        end = min(first_block + MAX_CELLS, pool.num_blocks)
        ref_counts = enumerate(pool.ref_counts[first_block:end], first_block)
        cells = [CACHED if pool.is_cached(block) else holders for block, holders in ref_counts]
        with self._lock:
            self._catch_up()
            requests = [replace(view) for view in reversed(self._newest)]
        return PoolView(
            time=monotonic(),
            block_size=client.config.block_size,
            num_blocks=pool.num_blocks,
            free=max(0, pool.num_blocks - used - cached),
            cached=cached,
            owned=max(0, used - shared),
            shared=shared,
            saved=saved,
            first_block=first_block,
            max_cells=MAX_CELLS,
            cells=cells + [0] * (end - first_block - len(cells)),
            running=len(running),
            waiting=len(scheduler.waiting) if scheduler else 0,
            new_tokens=self._new_tokens,
            prefix_hit_tokens=client.counters.prefix_hit_tokens,
            preemptions=client.counters.preemptions,
            requests=requests,
        )

    def _note_step(self, scheduler: Scheduler[RequestState], output: SchedulerOutput[RequestState]) -> None:
        with self._lock:
            if not self._is_watching:  # The step began before `unwatch`.
                return
            self._catch_up()
            for chunk in output.chunks:
                if chunk.group not in self._unfinished:
                    # A prompt's first chunk starts after what the cache had.
                    self._add(chunk.group, 0 if chunk.sequence.past_len else chunk.start)
            for request, progress in islice(reversed(self._unfinished.items()), MAX_REQUESTS):
                if request.status is Status.RUNNING:
                    _copy_tables(request, scheduler.pool, progress.view)

    def _add(self, request: RequestState, hit_tokens: int | None) -> None:
        strategy = request.strategy
        view = RequestView(next(self._numbers), len(strategy.prompts[0]), hit_tokens)
        view.new_tokens = request.num_steps * len(strategy.sources)
        self._unfinished[request] = _Progress(view, request.num_steps, len(strategy.sources))
        self._newest.append(view)

    def _catch_up(self) -> None:
        """Count the tokens that have come since the last time, and let go of the requests that have ended."""
        for request, progress in list(self._unfinished.items()):
            is_done, status = request.is_done, request.status  # In this order, so that an end is never missed.
            if num_steps := request.num_steps - progress.num_steps:
                progress.view.new_tokens += num_steps * progress.num_rows
                self._new_tokens += num_steps * progress.num_rows
                progress.num_steps += num_steps
                progress.num_rows = len(request.strategy.sources)
            progress.view.status = _STATUS_NAMES[status]
            if is_done:
                del self._unfinished[request]


def _copy_tables(request: RequestState, pool: BlockPool, view: RequestView) -> None:
    sequences = request.sequences[:MAX_ROWS]
    first = max(max(sequence.num_freed, len(sequence.blocks) - MAX_COLUMNS) for sequence in sequences)
    view.num_sequences, view.first_column = len(request.sequences), first
    view.tables = [sequence.blocks[first:].tolist() for sequence in sequences]
    view.holders = [[pool.ref_counts[block] for block in table] for table in view.tables]


def _count_sharing(running: list[RequestState]) -> tuple[int, int]:
    """How many blocks are shared, and how many that saves. It reads block tables, as the pool may be far larger."""
    tables = b"".join(sequence.blocks[sequence.num_freed :] for request in running for sequence in request.sequences)
    _, holders = np.unique(np.frombuffer(tables, np.intc), return_counts=True)
    return int((holders > 1).sum()), int(holders.sum()) - len(holders)
