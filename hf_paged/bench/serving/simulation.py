"""Steps with no model: the scheduler's plans are priced, and placeholders are chosen as tokens."""

from array import array
from random import Random

from hf_paged.bench.serving.cost_model import CostModel
from hf_paged.bench.serving.hardware import Hardware
from hf_paged.bench.serving.model_configs import ModelShape
from hf_paged.bench.serving.server import WatchedScheduler
from hf_paged.bench.serving.workloads import Arrival, Workload
from hf_paged.scheduling.sequence import Sequence, SequenceGroup


class SimulatedExecutor:
    def __init__(
        self, shape: ModelShape, hardware: Hardware, scheduler: WatchedScheduler, workload: Workload, seed: int
    ) -> None:
        self._costs = CostModel(shape, hardware, scheduler.limits.block_size)
        self._scheduler = scheduler
        self._workload = workload
        self._rng = Random(f"beams {seed}")
        self._remaining: dict[SequenceGroup, int] = {}

    def submit(self, arrival: Arrival) -> SequenceGroup:
        group = SequenceGroup([Sequence(array("i", arrival.prompt), b"")], self._workload.width)
        self._scheduler.announce(group, arrival.output_len)
        self._scheduler.add(group)
        self._remaining[group] = arrival.output_len
        return group

    def step(self) -> tuple[float, int, list[SequenceGroup]]:
        scheduler, remaining = self._scheduler, self._remaining
        output = scheduler.schedule()
        seconds, finished = self._costs.seconds(output), []
        for group in output.choosing:
            if left := remaining[group] - 1:
                remaining[group] = left
                scheduler.branch(group, self._continuations(group))
            else:
                del remaining[group]
                scheduler.remove(group)
                finished.append(group)
        return seconds, len(output.choosing), finished

    def _continuations(self, group: SequenceGroup) -> list[tuple[int, "array[int]"]]:
        """Each row gets a token of its own, or the scheduler would find siblings equal and share their blocks."""
        width, sequences = self._workload.width, group.sequences
        if len(sequences) == width and (width == 1 or not self._workload.is_beam_search):
            for row, sequence in enumerate(sequences):
                sequence.tokens.append(row)
            return [(row, sequence.tokens) for row, sequence in enumerate(sequences)]
        # With no scores to rank, every beam is as likely as any other to be a parent.
        parents = [0] * width if len(sequences) == 1 else [int(width * self._rng.random()) for _ in range(width)]
        return [(parent, sequences[parent].tokens + array("i", [row])) for row, parent in enumerate(parents)]
