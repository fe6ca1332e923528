"""The pool and the scheduler, on a pretend cache whose slots hold the tokens that led up to them."""

import random
import sys
from array import array
from collections import Counter

import pytest

from hf_paged.scheduling.output import Counters, Limits, blocks_needed
from hf_paged.scheduling.scheduler import Scheduler
from hf_paged.scheduling.sequence import Sequence, SequenceGroup


def extended(group, parent, token):
    return parent, group.sequences[parent].tokens + array("i", [token])


def carry_out(output, scheduler, memory, swapped):
    size = scheduler.limits.block_size
    for ticket in output.dropped_swaps:
        del swapped[ticket]
    for ticket, blocks in output.swap_outs:
        swapped[ticket] = [list(memory[block]) for block in blocks]
    for ticket, positions, blocks in output.swap_ins:
        saved = swapped.pop(ticket)
        for position, block in zip(positions, blocks, strict=True):
            memory[block] = list(saved[position])
    sources, targets = output.copies[::2], output.copies[1::2]
    assert not set(sources) & set(targets)
    for source, target in zip(sources, targets, strict=True):
        memory[target] = list(memory[source])
    writers = {}
    for chunk in output.chunks:
        for position in range(chunk.start, chunk.end):
            block = chunk.sequence.blocks[position // size]
            assert writers.setdefault(block, chunk.sequence) is chunk.sequence
            memory[block][position % size] = chunk.sequence.tokens[: position + 1]
    for chunk in output.chunks:
        for position in range(chunk.end):
            assert (
                memory[chunk.sequence.blocks[position // size]][position % size]
                == chunk.sequence.tokens[: position + 1]
            )


@pytest.mark.parametrize("seed", range(150))
def test_random_arrivals_forks_and_aborts(seed):
    rng = random.Random(seed)
    size, num_blocks = rng.choice([1, 2, 4, 8]), rng.randint(8, 40)
    limits = Limits(size, num_blocks, rng.choice([1, 5, 16, 99]), rng.choice([1, 4, 99]), rng.choice([0, 6, 999]),
                    retained_blocks=rng.choice([0, 3, 99]))  # fmt: skip
    scheduler, memory, swapped = Scheduler(limits, Counters()), [[None] * size for _ in range(num_blocks)], {}
    tokens_left, scheduler.max_chunk = {}, seed % 3
    for step in range(20_000):
        if step < 60 and rng.random() < 0.5:
            prompt, width, budget = (
                rng.choices([0, 1], [9, 1], k=rng.randint(1, 20)),
                rng.randint(1, 4),
                rng.randint(1, 12),
            )
            if blocks_needed(len(prompt), budget, width, size) <= num_blocks:
                group = SequenceGroup([Sequence(array("i", prompt), b"")], width)
                tokens_left[group] = budget
                scheduler.add(group)
        if tokens_left and step < 80 and rng.random() < 0.08:
            group = rng.choice(list(tokens_left))
            scheduler.remove(group)
            del tokens_left[group]
        output = scheduler.schedule()
        assert not output.rejected
        assert output.num_tokens <= max(limits.max_batch_tokens, 4)
        assert scheduler.num_swapped_blocks <= limits.swap_blocks
        assert [*scheduler.running, *scheduler.waiting] == list(tokens_left)  # First come, first served.
        carry_out(output, scheduler, memory, swapped)
        for group in output.choosing:
            tokens_left[group] -= 1
            if tokens_left[group]:
                count = rng.randint(1, group.width)
                parents = rng.choices(range(len(group.sequences)), k=count)
                scheduler.branch(group, [extended(group, parent, rng.randrange(2)) for parent in parents])
            else:
                scheduler.remove(group)
                del tokens_left[group]
        held = Counter(block for group in tokens_left for sequence in group.sequences for block in sequence.blocks)
        assert held == {block: count for block, count in enumerate(scheduler.pool.ref_counts) if count}
        assert scheduler.pool.num_used == len(held)
        if step > 60 and not tokens_left:
            break
    assert not tokens_left
    assert (scheduler.pool.num_used, scheduler.num_swapped_blocks) == (0, 0)


def test_a_step_does_the_same_work_however_long_the_queue():
    def lines_run(num_waiting):
        scheduler, lines = Scheduler(Limits(16, 100, 64, 8), Counters()), []
        for number in range(num_waiting):
            scheduler.add(SequenceGroup([Sequence(array("i", [number] * 20), b"")], 1))

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(10):
                for group in scheduler.schedule().choosing:
                    scheduler.branch(group, [extended(group, 0, 5)])
        finally:
            sys.settrace(previous)
        return len(lines)

    assert lines_run(1_000) == lines_run(10_000) > 0


def test_a_draft_takes_only_free_blocks_and_gives_back_those_of_wrong_guesses():
    scheduler = Scheduler(Limits(2, 7, 99, 8), Counters())
    first, second = (SequenceGroup([Sequence(array("i", [number] * 4), b"")], 1) for number in (1, 2))
    scheduler.add(first)
    scheduler.add(second)
    output = scheduler.schedule()
    scheduler.add_draft(output, 0, [7] * 9)
    scheduler.add_draft(output, 1, [7] * 9)
    assert (first.draft, second.draft, output.num_tokens, scheduler.pool.num_free) == ([7] * 6, [], 14, 0)
    for token, is_right in ((7, True), (8, False)):
        scheduler.branch(first, [extended(first, 0, token)])
        assert scheduler.verify_guess(first) == is_right
    scheduler.branch(second, [extended(second, 0, 8)])
    assert [(chunk.start, chunk.end) for chunk in scheduler.schedule().chunks] == [(5, 6), (4, 5)]
    assert (scheduler.counters.preemptions, scheduler.pool.num_free) == (0, 1)


def test_a_long_prompt_beside_a_decoding_one_is_held_back_and_lets_short_ones_by():
    scheduler = Scheduler(Limits(4, 99, 64, 8), Counters())
    scheduler.max_chunk = 8
    decoding, long, short, twin = (
        SequenceGroup([Sequence(array("i", tokens), b"")], 1) for tokens in ([1], [2] * 21, [3] * 5, [2] * 22)
    )

    def step():
        output = scheduler.schedule()
        for group in output.choosing:
            scheduler.branch(group, [extended(group, 0, 5)])
        return {chunk.group: chunk.end - chunk.start for chunk in output.chunks}

    for group in (decoding, long, short, twin):
        scheduler.add(group)
    assert step() == {decoding: 1, long: 8, short: 5}
    assert step() == {decoding: 1, long: 8, short: 1}  # The twin waits for the blocks that it can share.
    assert step() == {decoding: 1, long: 5, short: 1, twin: 2}
    for group in (decoding, long, short, twin):
        scheduler.remove(group)
    scheduler.add(alone := SequenceGroup([Sequence(array("i", [4] * 30), b"")], 1))
    assert step() == {alone: 30}
