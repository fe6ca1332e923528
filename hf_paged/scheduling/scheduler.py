"""First come, first served continuous batching under a token budget. It sees no tensors."""

from array import array
from collections import OrderedDict
from functools import partial
from itertools import count
from typing import Generic

from hf_paged.scheduling.block_pool import BlockPool
from hf_paged.scheduling.output import Chunk, Counters, Group, Limits, SchedulerOutput, blocks_in_window
from hf_paged.scheduling.sequence import Sequence, Status, Swapped

_NO_DRAFT: list[int] = []
_new_chunk = partial(tuple.__new__, Chunk)  # Half the time of the constructor, which is written in Python.
# Each scored position has a row of logits, which is far larger than all else that a token needs in a step.
_MAX_SCORED = 1024


class Scheduler(Generic[Group]):
    """It assumes that each step it schedules is carried out. After a step that fails, start a new scheduler."""

    def __init__(self, limits: Limits, counters: Counters) -> None:
        self.limits = limits
        self.counters = counters
        self.pool = BlockPool(limits.num_blocks, limits.retained_blocks)
        self._states = BlockPool(2**31)  # `max_sequences` is what bounds these.
        self._state_copies: list[int] = []
        self.running: dict[Group, None] = {}
        self.waiting: OrderedDict[Group, None] = OrderedDict()
        self.num_swapped_blocks = 0
        self._tickets = count()
        self._dropped_swaps: list[int] = []
        # If set, a prompt beside others that are decoding gets that many tokens a step, and lets later ones by.
        self.max_chunk = 0
        self._held_back: list[Sequence] = []  # The prompts to which that applies in this step.
        self._being_scored: set[bytes] = set()  # The keys of the blocks that the step is to score.

    def add(self, group: Group) -> None:
        self.waiting[group] = None

    def remove(self, group: Group) -> None:
        """Free all that the group holds, whether it finished, failed or was aborted."""
        self.running.pop(group, None)
        self.waiting.pop(group, None)
        self._drop_swap(group)
        group.draft = []
        for sequence in group.sequences:
            self._free(sequence)

    def branch(self, group: Group, continuations: list[tuple[int, "array[int]"]]) -> None:
        """Replace the group's sequences by these (parent, tokens). A parent with several children is forked, and one
        with none is freed."""
        parents = group.sequences
        if len(parents) == len(continuations) == 1:
            parents[0].tokens = continuations[0][1]
            return
        heirs = {parent: parents[parent] for parent, _ in continuations}
        childless = [sequence for index, sequence in enumerate(parents) if index not in heirs]
        children, dropped = [], iter(childless)
        for parent, tokens in continuations:
            children.append(heirs.pop(parent) if parent in heirs else self._fork(parents[parent], next(dropped, None)))
            children[-1].tokens = tokens
        for sequence in childless:
            self._free(sequence)
        group.sequences = children

    def extend(self, group: Group) -> None:
        """After a `branch` that gave the sequences runs of tokens: let each skip the blocks that the cache holds."""
        block_size, pool = self.limits.block_size, self.pool
        group.is_extended = True
        for sequence in group.sequences if self.limits.prefix_caching else ():
            for index in range(sequence.num_computed // block_size, sequence.num_reusable(block_size)):
                if (block := pool.find(sequence.block_key(index, block_size))) is None:
                    break
                pool.share([block])
                pool.release(sequence.blocks[index:])
                sequence.blocks[index:] = array("i", [block])
                self.counters.prefix_hit_tokens += (index + 1) * block_size - sequence.num_computed
                sequence.num_computed = (index + 1) * block_size

    def restart(self, group: Group) -> None:
        """Have the group compute all its tokens again, as the first in the queue."""
        self.remove(group)
        self.waiting[group] = None
        self.waiting.move_to_end(group, last=False)
        group.status = Status.PREEMPTED

    def schedule(self) -> SchedulerOutput[Group]:
        return self._schedule(is_ahead=False)

    def schedule_ahead(self) -> SchedulerOutput[Group] | None:
        """The next step, before the last one's tokens are known, as if every sequence went on. None if it must wait for
        those tokens, or would be empty."""
        if not self._can_go_ahead():
            return None
        output = self._schedule(is_ahead=True)
        if output.chunks:
            return output
        self._dropped_swaps, self._state_copies = output.dropped_swaps, output.state_copies
        return None

    def publish_late(self, ahead: SchedulerOutput[Group]) -> None:
        """Call it once the step before `ahead` is recorded. A sequence that has ended there holds no blocks."""
        for sequence in ahead.unpublished:
            if sequence.blocks and sequence.num_computed == len(sequence.tokens):
                num_full = sequence.num_computed // self.limits.block_size
                self._publish(sequence, num_full - 1, num_full)

    def _can_go_ahead(self) -> bool:
        """Not if it could preempt a group: that would free blocks whose tokens are still to be recorded."""
        running, width = self.running, 0
        for group in running:
            if not group.runs_ahead:
                return False
            width += group.width
        first = next(iter(self.waiting), None)
        if not running or (first and not first.runs_ahead and width + first.width <= self.limits.max_sequences):
            return False
        return width <= self.pool.num_free or sum(map(self._blocks_to_append, running)) <= self.pool.num_free

    def _schedule(self, is_ahead: bool) -> SchedulerOutput[Group]:
        self._held_back = []
        output: SchedulerOutput[Group] = SchedulerOutput(
            dropped_swaps=self._dropped_swaps, state_copies=self._state_copies
        )
        self._dropped_swaps, self._state_copies = [], []
        self._being_scored.clear()
        preemptions = self.counters.preemptions
        # Admit nobody after a preemption: they would take the blocks we just freed.
        if self._continue_running(output, is_ahead) and preemptions == self.counters.preemptions:
            self._admit_waiting(output, is_ahead)
        self.counters.peak_blocks_used = max(self.counters.peak_blocks_used, self.pool.num_used)
        output.num_states = self._states.num_touched
        return output

    def add_draft(self, output: SchedulerOutput[Group], index: int, draft: list[int]) -> None:
        """Extend a lone sequence's chunk, in the step just scheduled, by as much of the draft as is spare."""
        chunk, limits = output.chunks[index], self.limits
        blocks, num_free = chunk.sequence.blocks, self.pool.num_free
        if limits.window:
            num_held = len(blocks) - chunk.sequence.num_freed
            num_free = max(0, min(num_free, blocks_in_window(limits.window, limits.block_size) - num_held))
        room = min(
            (len(blocks) + num_free) * limits.block_size - chunk.end, limits.max_batch_tokens - output.num_tokens
        )
        chunk.group.draft = draft = draft[: max(0, room)]
        while len(blocks) * limits.block_size < chunk.end + len(draft):
            blocks.append(self.pool.allocate())
        output.chunks[index] = chunk._replace(draft=draft, num_logits=1 + len(draft))
        output.num_tokens += len(draft)
        self.counters.peak_blocks_used = max(self.counters.peak_blocks_used, self.pool.num_used)

    def verify_guess(self, group: Group) -> bool:
        """Whether the newest token is the draft's next, and so is computed already. If not, the draft is dropped."""
        (sequence,), block_size = group.sequences, self.limits.block_size
        if group.draft[0] != sequence.tokens[-1]:
            num_blocks = -(-sequence.num_computed // block_size)
            self.pool.release(sequence.blocks[num_blocks:])  # Before the next step, so that they preempt nobody.
            del sequence.blocks[num_blocks:]
            group.draft = []
            return False
        group.draft = group.draft[1:]
        sequence.num_computed += 1
        num_full, rest = divmod(sequence.num_computed, block_size)
        if not rest:  # Only now may others find the block.
            self._publish(sequence, num_full - 1, num_full)
        return True

    def _fork(self, parent: Sequence, dropped: Sequence | None) -> Sequence:
        child = parent.fork(self.pool, dropped)
        if parent.state >= 0:
            child.state = self._states.allocate()
            self._state_copies += parent.state, child.state
        return child

    def _free(self, sequence: Sequence) -> None:
        if sequence.state >= 0:
            self._states.release([sequence.state])
        sequence.free(self.pool)

    def _continue_running(self, output: SchedulerOutput[Group], is_ahead: bool) -> bool:
        """Returns whether the step has room for more."""
        running, limits, chunks, pool = self.running, self.limits, output.chunks, self.pool
        block_size, budget, window = limits.block_size, limits.max_batch_tokens, limits.window
        has_preempted = False
        for group in list(running):
            if has_preempted and group not in running:
                return False
            # Most groups in most steps: one sequence, with one new token for which there is room.
            if len(group.sequences) == 1 and output.num_tokens < budget and not (window or group.is_scored):
                sequence = group.sequences[0]
                start = sequence.num_computed
                owed, has_slot = len(sequence.tokens) - start, start < len(sequence.blocks) * block_size
                if (owed == 1 or (not owed and start < sequence.ahead_end)) and (has_slot or pool.num_free):
                    if not has_slot:
                        sequence.blocks.append(pool.allocate())
                    sequence.num_computed = end = start + 1
                    chunks.append(_new_chunk((group, sequence, start, end, _NO_DRAFT, 1)))
                    output.choosing.append(group)
                    output.num_tokens += 1
                    if not end % block_size:
                        if owed:
                            self._publish(sequence, start // block_size, end // block_size)
                        else:
                            output.unpublished.append(sequence)
                    continue
            is_unknown = is_ahead and group.sequences[0].num_computed == len(group.sequences[0].tokens)
            if is_unknown and any(sequence.num_computed >= sequence.ahead_end for sequence in group.sequences):
                continue
            if not self._has_room(group, output):
                return False
            if window:
                for sequence in group.sequences:
                    sequence.free_before((sequence.num_computed - window + 1) // block_size, self.pool)
            num_new_blocks = self._blocks_to_extend(group) if group.is_extended else self._blocks_to_append(group)
            while num_new_blocks > self.pool.num_free:
                has_preempted = True
                if self._preempt_latest(output) is group:
                    return False
            if group.is_extended:
                self._extend_blocks(group, output)
            elif num_new_blocks:
                self._append_blocks(group, output)
            if is_unknown:
                self._schedule_unknown(group, output)
            elif not self._schedule_tokens(group, output):
                return False
        return True

    def _admit_waiting(self, output: SchedulerOutput[Group], is_ahead: bool) -> None:
        if not self.waiting:
            return
        width = sum(group.width for group in self.running)
        while self.waiting:
            group = next(iter(self.waiting))
            width += group.width
            if self.running and (width > self.limits.max_sequences or not self._has_room(group, output)):
                return
            if (is_ahead and not group.runs_ahead) or self._gains_by_waiting(group):
                return
            if not self._place(group, output):
                if not self.running:
                    self.remove(group)
                    output.rejected.append(group)
                return
            del self.waiting[group]
            output.num_admitted += 1
            self.running[group], group.is_extended = None, False
            for sequence in group.sequences if self.limits.has_states else ():
                # A state is rebuilt from the first token on, even if a sibling has already filled the shared blocks.
                sequence.state, sequence.num_computed = self._states.allocate(), 0
            if not self._schedule_tokens(group, output):
                return

    def _gains_by_waiting(self, group: Group) -> bool:
        """Whether a running prompt is about to compute a block, or its scores, that this group could then share."""
        if group.is_scored and group.recall_scores(self.pool) in self._being_scored:
            return True
        size, sequence = self.limits.block_size, group.sequences[0]
        return self.limits.prefix_caching and any(
            (index := other.num_computed // size) < min(sequence.num_reusable(size), len(other.tokens) // size)
            and other.block_key(index, size) == sequence.block_key(index, size)
            for other in self._held_back
        )

    def _has_room(self, group: Group, output: SchedulerOutput[Group]) -> bool:
        """A group wider than the whole budget has a step to itself."""
        return not output.num_tokens or output.num_tokens + len(group.sequences) <= self.limits.max_batch_tokens

    def _blocks_to_append(self, group: Group) -> int:
        """What the newest tokens need: a block past a full one, or a copy of a shared one."""
        block_size, sequences = self.limits.block_size, group.sequences
        if len(sequences) == 1:
            return int(sequences[0].num_computed == len(sequences[0].blocks) * block_size)
        open_blocks = {seq.blocks[-1] for seq in sequences if seq.num_computed < len(seq.blocks) * block_size}
        # Only siblings share a block that is not full, and the last of them writes in place.
        return len(sequences) - len(open_blocks)

    def _append_blocks(self, group: Group, output: SchedulerOutput[Group]) -> None:
        pool = self.pool
        for sequence in group.sequences:
            blocks = sequence.blocks
            if sequence.num_computed == len(blocks) * self.limits.block_size:
                blocks.append(pool.allocate())
            elif pool.ref_counts[shared := blocks[-1]] > 1:
                blocks[-1] = pool.allocate()
                pool.release([shared])
                output.copies += shared, blocks[-1]

    def _blocks_to_extend(self, group: Group) -> int:
        """What each run's first token needs, and the blocks after that token's."""
        size = self.limits.block_size
        later = sum((len(seq.tokens) - 1) // size - seq.num_computed // size for seq in group.sequences)
        return self._blocks_to_append(group) + later

    def _extend_blocks(self, group: Group, output: SchedulerOutput[Group]) -> None:
        self._append_blocks(group, output)
        for sequence in group.sequences:
            while len(sequence.blocks) * self.limits.block_size < len(sequence.tokens):
                sequence.blocks.append(self.pool.allocate())
        group.is_extended = False

    def _schedule_tokens(self, group: Group, output: SchedulerOutput[Group]) -> bool:
        """Schedule the group's uncomputed tokens, or as many as fit. Returns whether the step has room for more."""
        sequences = group.sequences
        budget = max(self.limits.max_batch_tokens - output.num_tokens, len(sequences))
        if group.is_scored:
            output.scored.append(group)
            room = max(_MAX_SCORED - output.num_scored, len(sequences))
            if sum(max(0, len(sequence.tokens) - sequence.first_scored) for sequence in sequences) > room:
                budget = min(budget, room)
        block_size, owed, has_blocks = self.limits.block_size, 0, True
        for sequence in sequences:
            owed += len(sequence.tokens) - sequence.num_computed
            has_blocks &= len(sequence.tokens) <= len(sequence.blocks) * block_size
        is_held_back = 0 < self.max_chunk < min(owed, budget) and self._would_stall_others(group)
        if is_held_back:
            budget = self.max_chunk
            self._held_back.append(sequences[0])
        elif owed <= budget and has_blocks:
            for sequence in sequences:
                self._schedule_chunk(group, sequence, len(sequence.tokens), int(group.chooses_tokens), output)
            output.choosing.append(group)
            return True
        # Hold back every sequence's last token, since all must get their logits in one step. Going in order fills a
        # shared block before a later sibling reads it.
        for sequence in sequences:
            end = min(len(sequence.tokens) - 1, sequence.num_computed + budget, len(sequence.blocks) * block_size)
            if end > sequence.num_computed:
                budget -= end - sequence.num_computed
                self._schedule_chunk(group, sequence, end, 0, output)
        return is_held_back

    def _schedule_unknown(self, group: Group, output: SchedulerOutput[Group]) -> None:
        """Schedule for each sequence the token that the step before is choosing."""
        for sequence in group.sequences:
            start = sequence.num_computed
            output.chunks.append(_new_chunk((group, sequence, start, start + 1, _NO_DRAFT, 1)))
            sequence.num_computed = start + 1
            if not sequence.num_computed % self.limits.block_size:
                output.unpublished.append(sequence)
        output.num_tokens += len(group.sequences)
        output.choosing.append(group)

    def _would_stall_others(self, group: Group) -> bool:
        """Whether it is on its prompt, and another group is not."""
        if not any(len(sequence.tokens) - sequence.num_computed > 1 for sequence in group.sequences):
            return False
        firsts = (other.sequences[0] for other in self.running if other is not group)
        return any(len(sequence.tokens) - sequence.num_computed <= 1 for sequence in firsts)

    def _schedule_chunk(
        self, group: Group, sequence: Sequence, end: int, num_logits: int, output: SchedulerOutput[Group]
    ) -> None:
        start, block_size = sequence.num_computed, self.limits.block_size
        if sequence.first_scored < end:
            first = max(start, sequence.first_scored)
            num_logits = end - first
            output.num_scored += num_logits
            for index in range(first // block_size, end // block_size) if self.limits.prefix_caching else ():
                self._being_scored.add(sequence.block_key(index, block_size))
        output.chunks.append(Chunk(group, sequence, start, end, _NO_DRAFT, num_logits))
        output.num_tokens += end - start
        sequence.num_computed = end
        if start // block_size != end // block_size:
            self._publish(sequence, start // block_size, end // block_size)

    def _publish(self, sequence: Sequence, first_block: int, end_block: int) -> None:
        # Each layer writes the whole step before it attends, so a later arrival can share these blocks at once.
        if self.limits.prefix_caching:
            for index in range(first_block, end_block):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index, self.limits.block_size))

    def _place(self, group: Group, output: SchedulerOutput[Group]) -> bool:
        """Give a waiting group blocks for all the tokens it has, if they are there."""
        block_size, pool = self.limits.block_size, self.pool
        reusable, cached = self._find_reusable(group)
        num_blocks = [-(-len(sequence.tokens) // block_size) for sequence in group.sequences]
        needed = sum(num_blocks) - sum(reusable) + sum(not pool.ref_counts[block] for block in cached.values())
        if self.limits.window and needed > pool.num_blocks and not any(x.past_len for x in group.sequences):
            return self._place_sliding(group)
        # The margin keeps a newcomer from being preempted straight away.
        if needed + (pool.num_blocks // 100 if self.running else 0) > pool.num_free:
            return False

        block_by_key = dict(cached)
        pool.share(cached.values())  # Hold them, so that the allocations below cannot evict them.
        for sequence, num_reused, total in zip(group.sequences, reusable, num_blocks, strict=True):
            sequence.blocks.extend(block_by_key[sequence.block_key(index, block_size)] for index in range(num_reused))
            pool.share(sequence.blocks)
            sequence.blocks.extend(pool.allocate() for _ in range(total - num_reused))
            sequence.num_computed = num_reused * block_size
            if len(group.sequences) > 1:
                for index in range(num_reused, (len(sequence.tokens) - 1) // block_size):
                    block_by_key[sequence.block_key(index, block_size)] = sequence.blocks[index]
        pool.release(cached.values())

        for sequence in group.sequences:
            if sequence.past_len > sequence.num_computed and not group.swapped:
                sequence.num_computed = sequence.past_len
                output.loads.append(sequence)
        if group.swapped:
            self._swap_in(group, group.swapped, reusable, output)
        elif group.status is Status.WAITING:
            self.counters.prefix_hit_tokens += sum(reusable) * block_size
        group.status = Status.RUNNING
        return True

    def _place_sliding(self, group: Group) -> bool:
        """For tokens that could never all be in the pool at once. Each sequence gets one block, and then one more at
        every step, while its window frees the earlier ones."""
        needed = len(group.sequences) * blocks_in_window(self.limits.window, self.limits.block_size)
        if needed > self.pool.num_free:
            return False
        self._drop_swap(group)
        for sequence in group.sequences:
            sequence.blocks.append(self.pool.allocate())
        group.status = Status.RUNNING
        return True

    def _find_reusable(self, group: Group) -> tuple[list[int], dict[bytes, int]]:
        """How many leading blocks each sequence can take from the cache or an earlier sibling, and the cached ones."""
        block_size = self.limits.block_size
        reusable = []
        cached: dict[bytes, int] = {}
        of_siblings: set[bytes] = set()
        for sequence in group.sequences:
            keys = [sequence.block_key(index, block_size) for index in range(sequence.num_reusable(block_size))]
            num_found = 0
            for key in keys:
                if key not in of_siblings:
                    if (block := self.pool.find(key)) is None:
                        break
                    cached[key] = block
                num_found += 1
            reusable.append(num_found)
            of_siblings.update(keys)
        return reusable, cached

    def _preempt_latest(self, output: SchedulerOutput[Group]) -> Group:
        group, _ = self.running.popitem()
        self._swap_out(group, output)
        for sequence in group.sequences:
            self._free(sequence)
        self.waiting[group] = None
        self.waiting.move_to_end(group, last=False)
        group.status = Status.PREEMPTED
        self.counters.preemptions += 1
        return group

    def _swap_out(self, group: Group, output: SchedulerOutput[Group]) -> None:
        """Save the group's blocks. It recomputes instead if it is still on its prompt, if a window has freed some of
        its blocks, or if the swap pool is full."""
        is_partial = any(seq.num_freed or seq.num_computed < len(seq.tokens) - 1 for seq in group.sequences)
        if is_partial or not self.limits.swap_blocks:
            return
        positions: dict[int, int] = {}
        tables = [[positions.setdefault(block, len(positions)) for block in seq.blocks] for seq in group.sequences]
        if self.num_swapped_blocks + len(positions) <= self.limits.swap_blocks:
            group.swapped = Swapped(next(self._tickets), len(positions), tables)
            output.swap_outs.append((group.swapped.ticket, list(positions)))
            self.num_swapped_blocks += len(positions)
            self.counters.swapped_blocks += len(positions)

    def _swap_in(self, group: Group, swapped: Swapped, reusable: list[int], output: SchedulerOutput[Group]) -> None:
        positions: list[int] = []
        blocks: list[int] = []
        for sequence, table, num_reused in zip(group.sequences, swapped.tables, reusable, strict=True):
            positions += table[num_reused : len(sequence.blocks)]
            blocks += sequence.blocks[num_reused : len(table)]
            sequence.num_computed = len(sequence.tokens) - 1
            self._publish(sequence, num_reused, sequence.num_computed // self.limits.block_size)
        output.swap_ins.append((swapped.ticket, positions, blocks))
        self._end_swap(group)

    def _drop_swap(self, group: Group) -> None:
        if group.swapped:
            self._dropped_swaps.append(group.swapped.ticket)
            self._end_swap(group)

    def _end_swap(self, group: Group) -> None:
        assert group.swapped
        self.num_swapped_blocks -= group.swapped.num_blocks
        group.swapped = None
