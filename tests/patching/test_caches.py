"""The cache and the hidden states that `generate()` returns, and a caller's own cache."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.tiny import left_padded, model_pair, random_prompts, served

PROMPTS = random_prompts(5, 13, 9)
RETURNING = {"return_dict_in_generate": True, "max_new_tokens": 7}
DIRECT = ["llama-gqa", "opt", "mistral-window", "gemma2", "gemma4_text"]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def next_logits(model, outputs, mask):
    mask = torch.nn.functional.pad(mask, (0, outputs.sequences.shape[1] - mask.shape[1]), value=1)
    name = next(name for name in outputs if "cache" in name or name == "past_key_values")
    arguments = {"attention_mask": mask, "position_ids": mask.sum(1, keepdim=True) - 1, name: outputs[name]}
    return model(outputs.sequences[:, -1:], **arguments).logits


@pytest.mark.parametrize("kind", [*DIRECT, "deepseek_v3", "qwen3_5_text", "lfm2"])
def test_a_forward_goes_on_from_the_returned_cache_though_rows_end_apart(kind):
    stock, paged = model_pair(kind, block_size=4, num_blocks=9, max_batch_tokens=8)
    inputs = left_padded(PROMPTS) | RETURNING
    inputs["eos_token_id"] = int(stock.generate(**inputs).sequences[0, 15])
    ours, theirs = served(paged, **inputs), stock.generate(**inputs)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert type(ours.past_key_values) is DynamicCache
    close(next_logits(paged, ours, inputs["attention_mask"]), next_logits(stock, theirs, inputs["attention_mask"]))


@pytest.mark.parametrize(
    "settings", [{}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}, {"max_new_tokens": 1}]
)
def test_the_returned_cache_is_stocks_own(settings):
    stock, paged = model_pair()
    inputs = left_padded([PROMPTS[0] * 2]) | RETURNING | settings
    ours, theirs = served(paged, **inputs).past_key_values, stock.generate(**inputs).past_key_values
    assert type(ours) is type(theirs)
    close([(x.keys, x.values) for x in ours.layers], [(x.keys, x.values) for x in theirs.layers])


@pytest.mark.parametrize("kind", ["llama-gqa", "lfm2"])
@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_beams_and_samples_have_a_row_each(kind, settings):
    stock, paged = model_pair(kind)
    inputs = left_padded(PROMPTS) | RETURNING | settings | {"min_new_tokens": 7}
    ours = served(paged, **inputs)
    assert ours.past_key_values.layers[1].keys.shape == stock.generate(**inputs).past_key_values.layers[1].keys.shape
    if "do_sample" in settings:
        close(next_logits(paged, ours, inputs["attention_mask"].repeat_interleave(3, 0))[3:6, 0],
              stock(ours.sequences[3:6]).logits[:, -1])  # fmt: skip


def test_the_cache_of_embeddings():
    stock, paged = model_pair()
    inputs = {"inputs_embeds": torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))} | RETURNING
    close(
        served(paged, **inputs).past_key_values.layers[1].values,
        stock.generate(**inputs).past_key_values.layers[1].values,
    )


@pytest.mark.parametrize("kind", DIRECT)
@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS])
def test_a_chat_that_passes_its_cache_on_computes_only_new_tokens(kind, prompts):
    stock, paged = model_pair(kind, block_size=4, speculation="off")
    inputs, caches = left_padded(prompts), [DynamicCache(config=stock.config) for _ in range(2)]
    settings = {"max_new_tokens": 4, "min_new_tokens": 4}
    for turn in range(3):
        before = paged.engine.stats().computed_tokens
        text = served(paged, **inputs, **settings, past_key_values=caches[0])
        assert torch.equal(text, stock.generate(**inputs, **settings, past_key_values=caches[1]))
        assert caches[0].get_seq_length() == caches[1].get_seq_length()
        if turn:
            assert paged.engine.stats().computed_tokens - before == len(prompts) * (1 + 3 + 3)
        inputs["input_ids"] = torch.cat((text, torch.tensor(random_prompts(*[3] * len(prompts), seed=turn))), dim=1)
        inputs["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1)


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_an_edited_cache_counts_and_survives_preemption(preemption):
    stock, paged = model_pair(block_size=2, num_blocks=20, preemption=preemption, frozen_weights=True)
    inputs, cache = left_padded([PROMPTS[1]] * 2), DynamicCache()
    stock(inputs["input_ids"][:, :9], past_key_values=cache)
    cache.layers[0].values = cache.layers[0].values.detach() * torch.tensor([-1.0, 2.0])[:, None, None, None]
    cache.batch_repeat_interleave(2)
    twin = DynamicCache([(layer.keys.detach(), layer.values.detach()) for layer in cache.layers])
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "num_beams": 2}
    served(paged, **inputs, **settings)
    assert torch.equal(served(paged, **inputs, **settings, past_key_values=cache),
                       stock.generate(**inputs, **settings, past_key_values=twin))  # fmt: skip
    assert paged.engine.stats().preemptions > 0


@pytest.mark.parametrize("kind", ["llama-gqa", "lfm2"])
def test_a_cache_that_the_engine_cannot_read_falls_back(kind):
    stock, paged = model_pair(kind)
    inputs = left_padded(PROMPTS[1:2]) | {"max_new_tokens": 3}
    cache = DynamicCache(config=stock.config) if kind == "lfm2" else StaticCache(stock.config, 32)
    with torch.no_grad():
        stock(inputs["input_ids"][:, :5], past_key_values=cache)
    expected = stock.generate(**inputs, past_key_values=copy.deepcopy(cache))
    with pytest.warns(UserWarning, match="own cache"):
        assert torch.equal(paged.generate(**inputs, past_key_values=cache), expected)


@pytest.mark.parametrize("kind", ["llama-gqa", "opt-350m", "gemma2", "olmo2", "qwen3_5_text"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_hidden_states_in_chunks_and_under_preemption(kind, num_beams):
    stock, paged = model_pair(kind, block_size=2, num_blocks=16, max_batch_tokens=6)
    inputs = left_padded([*PROMPTS, PROMPTS[1]]) | RETURNING | {"min_new_tokens": 7, "output_hidden_states": True}
    ours = served(paged, **inputs, num_beams=num_beams).hidden_states
    theirs = stock.generate(**inputs, num_beams=num_beams).hidden_states
    is_token = inputs["attention_mask"].bool().repeat_interleave(num_beams, 0)
    close([layer[is_token] for layer in ours[0]], [layer[is_token] for layer in theirs[0]])
    close(ours[1:], theirs[1:])
    assert paged.engine.stats().preemptions > 0


def test_hidden_states_start_after_a_callers_cache():
    stock, paged = model_pair()
    inputs, states = left_padded(PROMPTS[1:2]) | RETURNING | {"output_hidden_states": True}, []
    for model in (stock, paged):
        cache = stock(inputs["input_ids"][:, :5]).past_key_values
        states.append(model.generate(**inputs, past_key_values=cache).hidden_states)
    close(*states)
    assert paged.engine.stats().computed_tokens == 8 + 6


@pytest.mark.parametrize("kind", ["llama-gqa", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("num_beams", [2, 5])
def test_the_rows_of_a_beam_searchs_cache_are_in_stocks_order(kind, num_beams):
    stock, paged = model_pair(kind)
    inputs = left_padded(random_prompts(6, 6, 6)) | RETURNING | {"min_new_tokens": 7, "num_beams": num_beams}
    ours, theirs = served(paged, **inputs).past_key_values, stock.generate(**inputs).past_key_values
    close([(x.keys, x.values) for x in ours.layers], [(x.keys, x.values) for x in theirs.layers])


def test_without_a_cache_each_step_has_the_hidden_states_of_the_whole_text():
    stock, paged = model_pair()
    inputs = left_padded(random_prompts(6, 6)) | RETURNING | {"min_new_tokens": 7}
    inputs |= {"output_hidden_states": True, "use_cache": False}
    close(served(paged, **inputs).hidden_states, stock.generate(**inputs).hidden_states)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama-gqa", {"use_cache": False, "num_beams": 2}),
        ("llama-dynamic-rope", {"use_cache": False}),
        ("phi3-longrope", {}),
    ],
)
def test_a_call_falls_back_where_it_shows_that_stock_computes_earlier_tokens_again(kind, settings):
    stock, paged = model_pair(kind)
    inputs = left_padded(PROMPTS[1:2]) | RETURNING | {"min_new_tokens": 7, "output_hidden_states": True} | settings
    with pytest.warns(UserWarning, match="falls back"):
        close(paged.generate(**inputs).hidden_states, stock.generate(**inputs).hidden_states)


@pytest.mark.parametrize(("change", "num_fallbacks"), [(1e-6, 0), (0.1, 1)])
def test_beams_share_a_callers_cache_whose_rows_differ_by_rounding_alone(change, num_fallbacks):
    stock, paged = model_pair()
    inputs = left_padded(PROMPTS[1:2]) | {"num_beams": 3, "max_new_tokens": 5}
    with torch.no_grad():
        cache = stock(inputs["input_ids"][:, :8].expand(3, -1)).past_key_values
        cache.layers[0].values[1] += change
    expected = stock.generate(**inputs, past_key_values=copy.deepcopy(cache))
    assert torch.equal(paged.generate(**inputs, past_key_values=cache), expected)
    assert paged.engine.stats().fallbacks == num_fallbacks
