"""One model of each kind of architecture gives stock's answers, by the path that it should take."""

import copy

import pytest
import torch
from transformers.models.bamba import modeling_bamba

import hf_paged
from hf_paged import Request
from tests.tiny import (
    FUSED_KINDS,
    HYBRID_KINDS,
    KINDS,
    assert_matches_stock,
    left_padded,
    model_pair,
    random_prompts,
    served,
    stock_model,
    stock_rows,
    token_ids,
)

PROMPTS = random_prompts(3, 21, 12)
PROMPTS.append(PROMPTS[1][:17] + PROMPTS[0])
LONG = {"max_new_tokens": 9, "min_new_tokens": 9}
TIGHT = {"block_size": 4, "num_blocks": 12, "max_batch_tokens": 8}


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_and_beams_in_chunks_and_under_preemption(kind):
    stock, paged = model_pair(kind, **TIGHT)
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    assert_matches_stock(stock, paged, PROMPTS, **LONG, num_beams=2)
    assert paged.engine.stats().preemptions > 0 or kind == "mamba"  # It has no keys to make room for.
    assert paged.engine.stats().backend != "reference"
    assert len(paged.engine.snapshot().model.fused) == (2 if kind in FUSED_KINDS else 0)


@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_the_reference_backend(kind):
    assert_matches_stock(*model_pair(kind, backend="reference", **TIGHT), PROMPTS[:2], **LONG)


@pytest.mark.parametrize("kind", ["olmo2", "mistral-window", *HYBRID_KINDS])
def test_a_seeded_stream_of_samples_is_the_same_in_a_crowd(kind):
    _, paged = model_pair(kind, block_size=4, num_blocks=16, preemption="swap")
    request = Request(PROMPTS[2], do_sample=True, seed=1, num_return_sequences=3, **LONG)
    alone = token_ids(paged.engine.generate([request]))
    others = [paged.engine.stream(Request(prompt, **LONG)) for prompt in PROMPTS[1::2]]
    assert all(next(other) for other in others)
    tokens = list(paged.engine.stream(request))
    assert [[token.token_id for token in tokens if token.index == row] for row in range(3)] == alone


def test_the_general_path_shares_prefixes():
    stock, paged = model_pair("olmo2", block_size=4)
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    assert paged.engine.stats().prefix_hit_tokens == 16


@pytest.mark.parametrize("kind", ["lfm2", "llama-dynamic-rope", "phi3-longrope", "mistral-window"])
def test_prompt_lookup_changes_no_token(kind):
    stock, paged = model_pair(kind, block_size=2)
    prompt = PROMPTS[0] * 4
    (result,) = paged.engine.generate(
        [Request(prompt, prompt_lookup_num_tokens=3, max_new_tokens=20, min_new_tokens=20)]
    )
    assert token_ids([result]) == stock_rows(stock, prompt, max_new_tokens=20, min_new_tokens=20)


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "qwen3_moe", "olmo2", "gpt_oss", "qwen3_5_text"])
def test_bfloat16_is_admitted_and_near_float32(kind):
    stock = stock_model(kind).bfloat16()
    paged = hf_paged.patch(copy.deepcopy(stock))
    inputs = left_padded(PROMPTS[1:2]) | {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    logits, rounded = served(paged, **inputs).logits[0], stock.generate(**inputs).logits[0]
    exact = stock.float().generate(**inputs).logits[0]
    assert bool(paged.engine.snapshot().model.fused) == (kind in FUSED_KINDS)
    assert (logits - exact).norm() < 3 * (rounded - exact).norm()


def test_a_hook_in_one_layer_slows_that_layer_only():
    stock = stock_model("qwen3", num_hidden_layers=5)
    paged = hf_paged.patch(copy.deepcopy(stock))
    for model in (stock, paged):
        model.model.layers[2].mlp.register_forward_hook(lambda _, __, output: -output)
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    assert [layer.number for layer in paged.engine.snapshot().model.fused] == [0, 1, 3, 4]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
def test_a_hook_on_a_mixer_applies(kind):
    stock, paged = model_pair(kind, **TIGHT)
    for model in (stock, paged):
        layer = model.model.layers[0]
        getattr(layer, "conv" if kind == "lfm2" else "linear_attn").register_forward_hook(lambda _, __, output: -output)
    assert_matches_stock(stock, paged, PROMPTS, **LONG)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_short_chunk_of_a_prompt_is_not_padded_to_mamba_2s_whole_chunk(hooked, monkeypatch):
    stock = stock_model("bamba", mamba_chunk_size=64)
    paged = hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(max_batch_tokens=20))
    mixer, seen, sizes = paged.model.layers[0].mamba, set(), set()
    if hooked:
        mixer.register_forward_hook(lambda module, *_: seen.add(module))
    segment_sum = modeling_bamba.segment_sum
    monkeypatch.setattr(modeling_bamba, "segment_sum", lambda x: sizes.add(x.shape[-1]) or segment_sum(x))
    assert_matches_stock(stock, paged, PROMPTS, **LONG)

    sizes.clear()
    served(paged, **left_padded(PROMPTS[1:2]), **LONG)
    assert max(sizes) == (64 if hooked else 32)
    assert seen == ({mixer} if hooked else set())
    assert mixer.chunk_size == 64


def test_a_window_frees_the_blocks_behind_it():
    def peak(num_new):
        paged = hf_paged.patch(stock_model("mistral", sliding_window=128, num_hidden_layers=1))
        served(paged, **left_padded(PROMPTS[:1]), max_new_tokens=num_new, min_new_tokens=num_new)
        return paged.engine.stats().peak_blocks_used

    assert peak(1000) == peak(200) == 9


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_window_serves_texts_far_longer_than_the_pool(num_beams):
    stock, paged = model_pair("mistral-window", block_size=4, num_blocks=7)
    assert_matches_stock(
        stock, paged, random_prompts(9, 70, 5), max_new_tokens=40, min_new_tokens=40, num_beams=num_beams
    )
    assert paged.engine.stats().preemptions > 0


def test_a_hybrids_states_bound_its_batch_and_are_given_back():
    stock, paged = model_pair("qwen3_5_text", cache_memory="26KB", block_size=2)
    assert paged.engine.snapshot().limits.max_sequences == 3
    assert_matches_stock(stock, paged, random_prompts(*[4] * 7), max_new_tokens=3)
    assert paged.engine.cache.nbytes == 0


@pytest.mark.parametrize("implementation", ["static", "hybrid", "sliding_window"])
def test_a_cache_that_only_asks_for_speed(implementation):
    stock, paged = model_pair("gemma2")
    inputs = left_padded(PROMPTS[1:2]) | LONG
    assert torch.equal(served(paged, **inputs, cache_implementation=implementation), stock.generate(**inputs))
