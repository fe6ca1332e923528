"""`kv_cache_dtype="int8"` through the engine."""

import copy

import pytest
import torch

import hf_paged
from hf_paged import PagedConfig, Request
from tests.quantization.models import PAIRS, engine_logprobs, stock_logprobs, wide_model
from tests.tiny import left_padded, random_prompts, served, token_ids

PROMPTS = random_prompts(5, 19, 12, 9)


@pytest.fixture(scope="module")
def stock():
    return wide_model("llama-head-dim", head_dim=64)


def paged(stock, **settings):
    return hf_paged.patch(copy.deepcopy(stock), PagedConfig(**{"kv_cache_dtype": "int8", "block_size": 4} | settings))


def test_the_same_memory_holds_more_blocks(stock):
    models = [paged(stock, cache_memory="1MiB", kv_cache_dtype=x).bfloat16() for x in ("int8", None)]
    for model in models:
        model.engine.score(PAIRS)
    narrow, wide = (model.engine.stats().blocks_total for model in models)
    assert narrow >= 1.8 * wide


@pytest.mark.parametrize("shape", ["llama-gqa", "olmo2", "gpt_oss"])
def test_it_costs_little_on_both_paths(shape):
    stock = wide_model(shape)
    errors = (engine_logprobs(paged(stock)) - stock_logprobs(stock)).abs()
    assert 1e-4 < errors.mean() < 0.02


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_preempted_beams_and_samples_are_those_of_a_roomy_pool(stock, preemption):
    kinds = {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2, "seed": 1}
    requests = [Request(x, max_new_tokens=10, min_new_tokens=10, **kind) for x in PROMPTS for kind in kinds]
    tight = paged(stock, num_blocks=17, preemption=preemption)
    assert token_ids(tight.engine.generate(requests)) == token_ids(paged(stock).engine.generate(requests))
    stats = tight.engine.stats()
    assert stats.preemptions
    assert bool(stats.swapped_blocks) == (preemption == "swap")
    assert stats.blocks_used == 0


def test_a_cached_prefix_gives_the_same_answer(stock):
    model, requests = paged(stock, frozen_weights=True), [Request(PROMPTS[1], max_new_tokens=8)]
    assert token_ids(model.engine.generate(requests)) == token_ids(model.engine.generate(requests))
    assert model.engine.stats().prefix_hit_tokens == 16


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_callers_cache_goes_in_and_comes_back_in_the_models_dtype(stock):
    model, settings = paged(stock), {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True}
    first = served(model, **left_padded(PROMPTS[:1]), **settings)
    inputs = left_padded(first.sequences.tolist())
    second = served(model, **inputs, past_key_values=first.past_key_values, **settings)
    with torch.no_grad():
        expected = stock(second.sequences[:, :-1]).past_key_values
    for ours, theirs in zip(second.past_key_values.layers, expected.layers, strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), atol=0.05, rtol=0)
