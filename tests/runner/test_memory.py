from functools import partial

import pytest
import torch

import hf_paged
from hf_paged import Request
from hf_paged.ops.reference import ReferenceOps
from hf_paged.runner.sizing import free_host_bytes
from tests.tiny import assert_matches_stock, left_padded, model_pair, random_prompts, stock_rows, token_ids

(PREFIX,) = random_prompts(48, seed=1)
SHARING = [PREFIX + prompt for prompt in random_prompts(3, 9, 5)]


def test_a_prefix_is_computed_once_in_a_call_and_again_in_the_next():
    stock, paged = model_pair()
    for calls in (1, 2):
        assert_matches_stock(stock, paged, SHARING, max_new_tokens=1)
        stats = paged.engine.stats()
        assert (stats.computed_tokens, stats.prefix_hit_tokens) == (calls * (48 + 17), calls * 2 * 48)
        assert paged.engine.cache.nbytes == 0


def test_frozen_weights_keep_the_prefix_until_unpatched():
    stock, paged = model_pair(frozen_weights=True)
    for prompt in SHARING:
        assert_matches_stock(stock, paged, [prompt], max_new_tokens=4)
    assert paged.engine.stats().prefix_hit_tokens == 2 * 48
    cache = paged.engine.cache
    assert cache.nbytes > 0
    hf_paged.unpatch(paged)
    assert cache.nbytes == 0


def test_a_block_is_reused_only_behind_the_same_tokens():
    stock, paged = model_pair()
    assert_matches_stock(stock, paged, [[*PREFIX, 5], [*PREFIX[16:], 5], [7, *PREFIX[1:], 5]], max_new_tokens=4)
    assert paged.engine.stats().prefix_hit_tokens == 0


def test_prefix_caching_can_be_turned_off():
    stock, paged = model_pair(prefix_caching=False)
    assert_matches_stock(stock, paged, SHARING, max_new_tokens=2)
    assert paged.engine.stats().prefix_hit_tokens == 0


def test_the_least_recently_used_prefix_goes_first():
    _, paged = model_pair(frozen_weights=True, num_blocks=5)
    first, second, third = random_prompts(33, 33, 33)
    hits = []
    for prompt in (first, second, first, third, first, second):
        before = paged.engine.stats().prefix_hit_tokens
        paged.engine.generate([Request(prompt, max_new_tokens=1)])
        hits.append(paged.engine.stats().prefix_hit_tokens - before)
    assert hits == [0, 0, 32, 0, 32, 0]


def test_cache_memory_sets_the_cap():
    _, paged = model_pair(cache_memory="40KiB")
    assert paged.engine.stats().blocks_total == 40 * 1024 // (2 * 2 * 2 * 16 * 8 * 4)


def test_a_containers_limit_bounds_free_memory(tmp_path):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    assert free_host_bytes(tmp_path) == 4000
    (tmp_path / "memory.max").write_text("max\n")
    assert free_host_bytes(tmp_path) > 5000


@pytest.mark.parametrize("limited", ["", "outer", "outer/own"])
@pytest.mark.parametrize(
    ("entry", "hierarchy", "limit_file", "used"),
    [("0:", "", "memory.max", "anon"), ("7:memory,cpu", "memory", "memory.limit_in_bytes", "total_rss")],
)
def test_the_limit_of_any_group_around_the_process_counts(tmp_path, limited, entry, hierarchy, limit_file, used):
    (tmp_path / "membership").write_text(f"9:pids:/elsewhere\n{entry}:/outer/own\n")
    for group in ("", "outer", "outer/own", "elsewhere"):
        (folder := tmp_path / hierarchy / group).mkdir(exist_ok=True)
        (folder / limit_file).write_text({limited: "5000", "elsewhere": "1"}.get(group, "9000"))
        (folder / "memory.stat").write_text(f"{used} 1000\n")
    assert free_host_bytes(tmp_path, tmp_path / "membership") == 4000


@pytest.mark.parametrize("limited", ["", "outer", "outer/own"])
def test_the_pool_fits_the_limit_of_a_group_around_the_process(tmp_path, monkeypatch, limited):
    (tmp_path / "membership").write_text("0::/outer/own\n")
    (tmp_path / "outer/own").mkdir(parents=True)
    (tmp_path / limited / "memory.max").write_text(f"{64 << 20}\n")
    in_group = partial(free_host_bytes, tmp_path, tmp_path / "membership")
    monkeypatch.setattr("hf_paged.runner.sizing.free_host_bytes", in_group)
    engine = model_pair()[1].engine
    assert 16 << 20 < engine.stats().blocks_total * engine.cache.layout.block_bytes <= 64 << 20


def test_a_step_that_runs_out_of_memory_is_made_smaller():
    def refuse_wide_steps(module, inputs):
        if inputs[0].shape[1] > 10:
            raise torch.OutOfMemoryError

    stock, paged = model_pair()
    paged.model.layers[1].register_forward_pre_hook(refuse_wide_steps)
    assert_matches_stock(stock, paged, random_prompts(*range(5, 20)), max_new_tokens=6)


def test_a_pool_that_cannot_grow_preempts_and_fails_only_what_cannot_fit(monkeypatch):
    def at_most_six(self, shape, dtype, device):
        if shape[0] > 6:
            raise torch.OutOfMemoryError
        return torch.empty(shape, dtype=dtype, device=device)

    monkeypatch.setattr(ReferenceOps, "empty_blocks", at_most_six)
    stock, paged = model_pair(backend="reference")
    prompts = random_prompts(14, 15, 100, 16, 30)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        paged.engine.generate([Request(prompt) for prompt in prompts])
    results = raised.value.results
    assert results.pop(2) is None
    assert token_ids(results) == [stock_rows(stock, prompt)[0] for prompt in prompts if len(prompt) < 100]


def test_memory_that_never_suffices_ends_in_an_error():
    def refuse(module, inputs):
        raise torch.OutOfMemoryError

    _, paged = model_pair()
    paged.model.layers[0].register_forward_pre_hook(refuse)
    with pytest.raises(torch.OutOfMemoryError):
        paged.generate(**left_padded(SHARING))
    assert paged.engine.stats().blocks_used == 0
