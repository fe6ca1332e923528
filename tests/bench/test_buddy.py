import random

import pytest

from hf_paged.bench.serving.buddy import BuddyAllocator


def test_the_papers_arena_holds_seven_full_length_slabs():
    assert BuddyAllocator(15_700).how_many_fit(2048) == 7


def test_a_request_is_rounded_up_and_takes_the_smallest_run_that_fits():
    arena = BuddyAllocator(20)
    assert arena.allocate(3) == range(16, 20)
    assert arena.allocate(5) == range(8)
    assert arena.num_used == 12


def test_free_neighbours_that_are_not_buddies_stay_apart():
    arena = BuddyAllocator(4)
    runs = [arena.allocate(1) for _ in range(4)]
    arena.free(runs[1])
    arena.free(runs[2])
    assert (arena.how_many_fit(1), arena.how_many_fit(2)) == (2, 0)


@pytest.mark.parametrize("size", [1, 7, 64, 100, 981])
def test_runs_never_overlap_or_leave_the_arena_and_all_merge_again(size):
    rng, arena, held = random.Random(size), BuddyAllocator(size), []
    for _ in range(500):
        wanted = rng.randint(1, max(1, size // rng.choice([2, 8, 32])))
        if arena.how_many_fit(wanted) and rng.random() < 0.6:
            held.append(run := arena.allocate(wanted))
            assert wanted <= len(run) < 2 * wanted and run.start % len(run) == 0 and run.stop <= size
        elif held:
            arena.free(held.pop(rng.randrange(len(held))))
        assert len({block for run in held for block in run}) == sum(map(len, held)) == arena.num_used
    for run in held:
        arena.free(run)
    assert [arena.how_many_fit(2**order) for order in range(11)] == [size >> order for order in range(11)]
