"""The product's scheduler as a contestant. Its decisions are all its own."""

from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.server import Usage, WatchedScheduler
from hf_paged.scheduling.output import SchedulerOutput, blocks_needed
from hf_paged.scheduling.sequence import SequenceGroup


class PagedScheduler(WatchedScheduler):
    def announce(self, group: SequenceGroup, output_len: int) -> None:
        limits = self.limits
        needed = blocks_needed(len(group.sequences[0].tokens), output_len, group.width, limits.block_size)
        if needed > limits.num_blocks:
            raise SetupError(
                f"a request needs up to {needed * limits.block_size} KV slots, but there are "
                f"{limits.num_blocks * limits.block_size}; give the cache more memory or lower --max-length"
            )

    def schedule(self) -> SchedulerOutput[SequenceGroup]:
        output = super().schedule()
        num_blocks = num_computed = 0
        for group in self.running:
            for sequence in group.sequences:
                num_blocks += len(sequence.blocks)
                num_computed += sequence.num_computed
        unshared, allocated = num_blocks * self.limits.block_size, self.pool.num_used * self.limits.block_size
        # After the step's copies only full blocks are shared, so each empty slot belongs to exactly one sequence.
        self.usage = Usage(len(self.running), allocated - (unshared - num_computed), allocated, unshared)
        return output
