"""Steps with no model: the scheduler's plans are priced, and placeholders are chosen as tokens."""

from random import Random

from hf_paged.bench.serving.cost_model import CostModel
from hf_paged.bench.serving.hardware import Hardware
from hf_paged.bench.serving.model_configs import ModelShape
from hf_paged.bench.serving.server import WatchedScheduler
from hf_paged.bench.serving.workloads import Arrival, Workload
from hf_paged.cache.sequence import Sequence
from hf_paged.engine.plan import Group


class SimulatedExecutor:
    def __init__(
        self, shape: ModelShape, hardware: Hardware, scheduler: WatchedScheduler, workload: Workload, seed: int
    ) -> None:
        self._costs = CostModel(shape, hardware, scheduler.limits.block_size)
        self._scheduler = scheduler
        self._workload = workload
        self._rng = Random(f"beams {seed}")
        self._remaining: dict[Group, int] = {}
        # Each sequence gets a token of its own, or the scheduler would find siblings equal and share their blocks.
        self._from_prompt = [(0, row) for row in range(workload.width)]
        self._side_by_side = [(row, row) for row in range(workload.width)]

    def submit(self, arrival: Arrival) -> Group:
        group = Group([Sequence(arrival.prompt, b"")], self._workload.width)
        self._scheduler.announce(group, arrival.output_len)
        self._scheduler.add(group)
        self._remaining[group] = arrival.output_len
        return group

    def step(self) -> tuple[float, int, list[Group]]:
        scheduler, remaining, is_beam_search = self._scheduler, self._remaining, self._workload.is_beam_search
        plan = scheduler.schedule()
        seconds, finished = self._costs.seconds(plan), []
        for group in plan.choosing:
            if left := remaining[group] - 1:
                remaining[group] = left
                if len(group.sequences) == 1:
                    scheduler.branch(group, self._from_prompt)
                else:
                    scheduler.branch(group, self._next_beams() if is_beam_search else self._side_by_side)
            else:
                del remaining[group]
                scheduler.remove(group)
                finished.append(group)
        return seconds, len(plan.choosing), finished

    def _next_beams(self) -> list[tuple[int, int]]:
        """With no scores to rank, every beam is as likely as any other to be a parent."""
        width, random = self._workload.width, self._rng.random
        return [(int(width * random()), row) for row in range(width)]
