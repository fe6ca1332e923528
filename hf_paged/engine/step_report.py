"""What a front end may learn of the engine's steps. Its callbacks run under the step lock, and must change nothing."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from hf_paged.engine.request_state import RequestState
from hf_paged.scheduling.output import SchedulerOutput
from hf_paged.scheduling.scheduler import Scheduler

# Is shown each step before it runs.
Watcher = Callable[[Scheduler[RequestState], SchedulerOutput[RequestState]], None]


class StepReport(NamedTuple):
    """A step that has run. A GPU's forward ends only when its tokens are fetched, and so counts as choosing."""

    is_ok: bool
    has_prefill: bool
    num_admitted: int
    num_running: int  # With those just admitted.
    schedule_seconds: float
    forward_seconds: float
    choose_seconds: float
    record_seconds: float


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("schedule", "forward", "choose", "record"), 0.0)
        self._last = perf_counter()

    def lap(self, phase: str) -> None:
        start, self._last = self._last, perf_counter()
        self.seconds[phase] += self._last - start
