"""The systems that the paper compares with. Each sequence gets one contiguous slab for its whole life.

They make the same plans as the engine's scheduler, so the same runner and kernels carry them out.
"""

from array import array
from collections.abc import Callable

from hf_paged.bench.serving.buddy import BuddyAllocator, next_power_of_two
from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.server import Usage, WatchedScheduler
from hf_paged.scheduling.output import Chunk, Limits, SchedulerOutput
from hf_paged.scheduling.sequence import Sequence, SequenceGroup, Status

Reservation = Callable[[int, int], int]  # From a prompt's and an output's length to the tokens to reserve.

_NO_DRAFT: list[int] = []


class OrcaScheduler(WatchedScheduler):
    """Admits requests in order at every step, when their slabs fit. It never shares, and never has to preempt."""

    def __init__(self, limits: Limits, reservation: Reservation) -> None:
        super().__init__(limits)
        self.arena = BuddyAllocator(limits.num_blocks)
        self._reservation = reservation
        self._slab_blocks: dict[SequenceGroup, int] = {}  # The slab size that each waiting request needs.
        self._slabs: dict[SequenceGroup, list[range]] = {}  # The slabs that each running request holds.
        self._num_slabs = 0
        self._copies: list[int] = []

    def announce(self, group: SequenceGroup, output_len: int) -> None:
        limits = self.limits
        num_blocks = -(-self._reservation(len(group.sequences[0].tokens), output_len) // limits.block_size)
        if (slab := next_power_of_two(num_blocks)) * group.width > limits.num_blocks:
            raise SetupError(
                f"this system reserves {group.width} x {slab * limits.block_size} KV slots for a request, but there "
                f"are {limits.num_blocks * limits.block_size}; give the cache more memory or lower --max-length"
            )
        self._slab_blocks[group] = num_blocks

    def remove(self, group: SequenceGroup) -> None:
        del self.running[group]
        self._free_slabs(group)

    def branch(self, group: SequenceGroup, continuations: list[tuple[int, "array[int]"]]) -> None:
        """A parent's first child continues in the parent's slab. Every other child copies it into a free slab."""
        parents = group.sequences
        if group.width == 1:
            parents[0].tokens = continuations[0][1]
            return
        taken = {parents[parent].blocks[0] for parent, _ in continuations}
        spare = [slab for slab in self._slabs[group] if slab.start not in taken]
        childless = dict(enumerate(parents))
        group.sequences = [
            childless.pop(parent) if parent in childless else self._copy(parents[parent], spare.pop())
            for parent, _ in continuations
        ]
        for child, (_, tokens) in zip(group.sequences, continuations, strict=True):
            child.tokens = tokens

    def schedule(self) -> SchedulerOutput[SequenceGroup]:
        self._admit()
        output = SchedulerOutput(copies=self._copies, choosing=list(self.running))
        self._copies, chunks, num_tokens, filled = [], output.chunks, 0, 0
        for group in output.choosing:
            for sequence in group.sequences:
                start, end = sequence.num_computed, len(sequence.tokens)
                chunks.append(Chunk(group, sequence, start, end, _NO_DRAFT, 1))
                sequence.num_computed = end
                num_tokens += end - start
                filled += end
        output.num_tokens, allocated = num_tokens, self.arena.num_used * self.limits.block_size
        self.usage = Usage(len(self.running), filled, allocated, allocated)
        return output

    def _admit(self) -> None:
        while self.waiting:
            group = next(iter(self.waiting))
            if self.running and self._num_slabs + group.width > self.limits.max_sequences:
                return
            if self.arena.how_many_fit(self._slab_blocks[group]) < group.width:
                return
            num_blocks = self._slab_blocks.pop(group)
            slabs = self._slabs[group] = [self.arena.allocate(num_blocks) for _ in range(group.width)]
            self._num_slabs += group.width
            group.sequences[0].blocks = array("i", slabs[0])
            self.running[group], group.status = self.waiting.pop(group), Status.RUNNING

    def _copy(self, parent: Sequence, slab: range) -> Sequence:
        child = Sequence(parent.tokens, parent.namespace, parent.prompt_index)
        child.blocks, child.num_computed = array("i", slab), parent.num_computed
        for index in range(-(-parent.num_computed // self.limits.block_size)):
            self._copies += parent.blocks[index], slab[index]
        return child

    def _free_slabs(self, group: SequenceGroup) -> None:
        self._num_slabs -= group.width
        for slab in self._slabs.pop(group):
            self.arena.free(slab)


class StaticScheduler(OrcaScheduler):
    """FasterTransformer with dynamic batching: the earliest requests that fit run as a batch, and return together.

    It computes no padding, which is kinder than the original.
    """

    def remove(self, group: SequenceGroup) -> None:
        del self.running[group]
        if not self.running:
            for member in list(self._slabs):
                self._free_slabs(member)

    @property
    def is_withholding(self) -> bool:
        return bool(self.running)

    def _admit(self) -> None:
        if not self.running:
            super()._admit()
