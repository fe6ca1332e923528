import gc
import weakref
from dataclasses import asdict

import pytest

from hf_paged import Request
from hf_paged.engine.pool_map import CACHED, MAX_CELLS, MAX_COLUMNS, MAX_REQUESTS, PoolMap
from tests.tiny import model_pair, random_prompts, stock_rows, token_ids

BLOCK = 4


def watched(**config):
    stock, paged = model_pair(**{"block_size": BLOCK, "num_blocks": 200, "frozen_weights": True} | config)
    pool_map = PoolMap(paged.engine.client)
    pool_map.watch()
    return stock, paged.engine, pool_map


def request(prompt, num_tokens, **settings):
    return Request(prompt, max_new_tokens=num_tokens, min_new_tokens=num_tokens, **settings)


def steps(engine, requests):
    """Runs the requests, and yields between their steps."""
    states = engine.prepare(requests)
    with engine.submitted(states):
        while not all(state.is_done for state in states):
            done = engine.stats().steps
            engine.wait(lambda done=done: engine.stats().steps > done, states)
            yield


def test_an_unused_pool_is_all_free():
    _, engine, pool_map = watched()
    engine.generate([])
    view = pool_map.read()
    assert (view.free, view.cached, view.owned, view.shared, view.requests) == (200, 0, 0, 0, [])
    assert view.cells == [0] * MAX_CELLS


def test_beams_share_their_prompt_and_stay_visible_after_their_end():
    stock, engine, pool_map = watched()
    (prompt,) = random_prompts(5 * BLOCK)
    results = engine.generate([request(prompt, 3, num_beams=4)])
    assert token_ids(results) == stock_rows(stock, prompt, max_new_tokens=3, min_new_tokens=3, num_beams=4)
    view = pool_map.read()
    (beams,) = view.requests
    assert (beams.status, beams.prompt_tokens, beams.new_tokens, beams.num_sequences) == ("finished", 20, 12, 4)
    assert [table[:5] for table in beams.tables] == [[0, 1, 2, 3, 4]] * 4
    assert sorted(table[5] for table in beams.tables) == [5, 6, 7, 8]
    assert beams.holders == [[4, 4, 4, 4, 4, 1]] * 4
    assert view.cells[:10] == [CACHED] * 5 + [0] * 5


def test_a_repeated_prompt_is_found_even_if_it_lasts_one_step():
    _, engine, pool_map = watched()
    (prompt,) = random_prompts(5 * BLOCK + 2)
    for _ in range(2):
        engine.generate([request(prompt, 1)])
    view = pool_map.read()
    second, first = view.requests
    assert (first.hit_tokens, second.hit_tokens, view.prefix_hit_tokens, view.new_tokens) == (0, 20, 20, 2)
    assert first.tables[0][:5] == second.tables[0][:5] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("config", [{}, {"shape": "mistral-window"}], ids=["plain", "window"])
def test_the_figures_are_the_pools_at_every_step(config):
    _, engine, pool_map = watched(num_blocks=24, max_batch_tokens=16, **config)
    same, *others = random_prompts(18, 7, 30, 11)
    requests = [request(same, 14, num_beams=3), request(same, 9), *(request(prompt, 20) for prompt in others)]
    views = []
    for _ in steps(engine, requests):
        views.append(view := pool_map.read())
        ref_counts, stats = engine.client.core.scheduler.pool.ref_counts, engine.stats()
        assert [max(0, cell) for cell in view.cells] == ref_counts + [0] * (24 - len(ref_counts))
        assert (view.free, view.cached, view.owned) == tuple(map(view.cells.count, (0, CACHED, 1)))
        assert view.shared == sum(count > 1 for count in ref_counts)
        assert view.saved == sum(ref_counts) - stats.blocks_used
        assert (view.running, view.waiting, view.preemptions) == (stats.running, stats.waiting, stats.preemptions)
    assert all(max(getattr(view, name) for view in views) for name in ("shared", "cached", "waiting"))
    assert views[-1].new_tokens == 3 * 14 + 9 + 3 * 20
    assert sum(seen.hit_tokens for seen in views[-1].requests) == engine.stats().prefix_hit_tokens


def test_scoring_can_be_watched_and_makes_no_new_tokens():
    _, engine, pool_map = watched()
    context, *answers = random_prompts(2 * BLOCK, 3, 4)
    assert len(engine.score([(context, answer) for answer in answers])) == 2
    view = pool_map.read()
    assert (view.new_tokens, [seen.status for seen in view.requests]) == (0, ["finished"])


def test_it_is_the_same_whatever_the_tokens():
    views = []
    for seed in (0, 1):
        _, engine, pool_map = watched(speculation="off")
        engine.generate([request(prompt, 6) for prompt in random_prompts(9, 21, seed=seed)])
        views.append(asdict(pool_map.read()) | {"time": 0})
    assert views[0] == views[1]
    assert len(views[0]["requests"]) == 2


def test_it_joins_and_leaves_in_the_middle_of_a_request():
    _, engine, pool_map = watched(speculation="off")
    pool_map.unwatch()
    running = steps(engine, [request(random_prompts(9)[0], 8)])
    next(running), next(running)
    assert engine.client.watcher is None
    pool_map.watch()
    next(running)
    view = pool_map.read()
    assert view.new_tokens == 1
    assert [(x.status, x.hit_tokens, x.new_tokens, x.tables) for x in view.requests] == [
        ("running", None, 3, [[0, 1, 2]])
    ]
    state = weakref.ref(next(iter(engine.client.core.requests)))
    pool_map.unwatch()
    list(running)
    gc.collect()
    assert (state(), pool_map.read().requests, engine.client.watcher) == (None, [], None)


class _Unscannable(list):
    def __iter__(self):
        raise AssertionError("the whole pool was read")


def test_a_reading_stays_small_for_a_large_pool_and_batch():
    _, engine, pool_map = watched(num_blocks=1_000_000, block_size=1)
    engine.generate([request(prompt, 1) for prompt in random_prompts(*[5] * 20, 100)])
    pool = engine.client.core.scheduler.pool
    pool.ref_counts = _Unscannable(pool.ref_counts + [0] * (999_999 - pool.num_touched) + [3])
    view = pool_map.read()
    assert (len(view.cells), len(view.requests)) == (MAX_CELLS, MAX_REQUESTS)
    assert (view.requests[0].first_column, len(view.requests[0].tables[0])) == (100 - MAX_COLUMNS, MAX_COLUMNS)
    assert pool_map.read(999_998).cells == [0, 3]
    assert pool_map.read(2_000_000).cells == []
