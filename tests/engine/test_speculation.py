"""Guessing ahead changes nothing but the number of steps."""

import copy

import pytest
import torch
from transformers import DynamicCache, WatermarkingConfig

import hf_paged
from hf_paged import PagedConfig, Request
from tests.models.test_lora import adapted
from tests.recorder import Recorder
from tests.tiny import (
    FUSED_KINDS,
    GENERAL_KINDS,
    left_padded,
    model_pair,
    random_prompts,
    served,
    stock_rows,
    token_ids,
)
from tests.word_tokenizer import word_tokenizer

CYCLE = [25, 26, 27, 28, 29]
PROMPTS = [prompt + CYCLE * 2 for prompt in random_prompts(2, 9, 5)]
# The bias mostly keeps a random model in the cycle, for three rounds at a time. Many guesses are right, but not all.
BIAS = [[[token_id, CYCLE[(place + 1) % 5]], 4.5] for place, token_id in enumerate(CYCLE)] + [[CYCLE[:1], 2.5]]
BIAS.append([CYCLE * 3 + [40], 30.0])
LONG = {"max_new_tokens": 60, "min_new_tokens": 60, "sequence_bias": BIAS}
SAMPLED = {"do_sample": True, "temperature": 0.6}


def guessing_and_plain(shape="llama-gqa", **config):
    return model_pair(shape, **config)[1], model_pair(shape, **config, speculation="off")[1]


def assert_guessed(guessing, plain):
    """Some guesses were kept, since steps were saved, and some were not, since tokens were wasted."""
    ours, theirs = guessing.engine.stats(), plain.engine.stats()
    assert ours.steps < theirs.steps
    assert ours.computed_tokens > theirs.computed_tokens
    assert (ours.fallbacks, ours.blocks_used) == (0, 0)


def assert_not_guessed(guessing, plain):
    ours, theirs = guessing.engine.stats(), plain.engine.stats()
    assert (ours.steps, ours.computed_tokens, ours.fallbacks) == (theirs.steps, theirs.computed_tokens, 0)


@pytest.mark.parametrize("kind", ["llama-gqa", "opt", *FUSED_KINDS, *GENERAL_KINDS])
def test_the_tokens_are_stocks(kind):
    stock, paged = model_pair(kind, block_size=4)
    settings = LONG | {"sequence_bias": [[tokens, 1.5 * bias] for tokens, bias in BIAS]}
    text = served(paged, **left_padded(PROMPTS[:1]), **settings)
    assert text[:, len(PROMPTS[0]) :].tolist() == stock_rows(stock, PROMPTS[0], **settings)
    assert paged.engine.stats().steps < 60


@pytest.mark.parametrize(
    "settings",
    [
        {},
        SAMPLED,
        SAMPLED | {"top_k": 0, "top_p": 0.9, "min_p": 0.01},
        SAMPLED | {"typical_p": 0.95, "repetition_penalty": 1.05},
        {"no_repeat_ngram_size": 12, "bad_words_ids": [[26, 31]], "forced_eos_token_id": 2},
        {"watermarking_config": WatermarkingConfig(bias=0.5)},
    ],
)
@pytest.mark.parametrize("num_prompts", [1, 2])
def test_tokens_and_logprobs_are_the_same(settings, num_prompts):
    guessing, plain = guessing_and_plain(block_size=2)
    requests = [Request(prompt, seed=3, logprobs=True, **LONG | settings) for prompt in PROMPTS[:num_prompts]]
    assert guessing.engine.generate(requests) == plain.engine.generate(requests)
    assert_guessed(guessing, plain)


def test_the_batched_penalty_counts_kept_guesses_only():
    guessing, plain = guessing_and_plain()
    request = Request(PROMPTS[0], logprobs=True, max_new_tokens=240, min_new_tokens=240, repetition_penalty=1.02)
    assert guessing.engine.generate([request]) == plain.engine.generate([request])
    assert_guessed(guessing, plain)


@pytest.mark.parametrize("end", [{"stop_strings": "w27 w28"}, {"eos_token_id": 28}, {"max_new_tokens": 4}])
def test_a_request_ends_in_the_middle_of_a_draft(end):
    guessing, plain = guessing_and_plain()
    settings = {"max_new_tokens": 30, "sequence_bias": [[tokens, 20.0] for tokens, _ in BIAS[:5]]} | end
    request = Request(CYCLE * 6, tokenizer=word_tokenizer(), **settings)
    (result,) = guessing.engine.generate([request])
    assert [result] == plain.engine.generate([request])
    assert (result.outputs[0].token_ids, guessing.engine.stats().steps) == (CYCLE[:4], 2)


@pytest.mark.parametrize("kind", ["llama-gqa", "mistral-window", "llama-dynamic-rope", "gemma2"])
def test_scores_logits_and_caches_are_the_same(kind):
    def outputs(model):
        details = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        cache = DynamicCache(config=model.config)
        first = served(model, **left_padded(PROMPTS[:1]), **LONG, **details, past_key_values=cache)
        second = served(model, **left_padded([first.sequences[0].tolist()]), **LONG, **details, past_key_values=cache)
        return second.sequences, first.scores, second.logits, [(layer.keys, layer.values) for layer in cache.layers]

    guessing, plain = guessing_and_plain(kind, block_size=4)
    torch.testing.assert_close(outputs(guessing), outputs(plain), atol=0, rtol=0)
    assert_guessed(guessing, plain)


def test_hidden_states_are_right_beside_a_request_that_is_guessed():
    def hidden_states(model):
        other = model.engine.stream(Request(PROMPTS[0], **LONG))
        next(other)
        details = {"return_dict_in_generate": True, "output_hidden_states": True}
        states = model.generate(**left_padded(PROMPTS[1:2]), **LONG, **details).hidden_states
        return states, [token.token_id for token in other]

    guessing, plain = guessing_and_plain(frozen_weights=True)
    torch.testing.assert_close(hidden_states(guessing), hidden_states(plain))
    assert guessing.engine.stats().computed_tokens > plain.engine.stats().computed_tokens


@pytest.mark.parametrize("block_size", [1, 4])
def test_the_prefix_cache_gets_kept_guesses_and_no_others(block_size):
    guessing, plain = guessing_and_plain(block_size=block_size, frozen_weights=True)
    first = [Request(PROMPTS[0], seed=3, **LONG, **SAMPLED)]
    (answer,) = token_ids(guessing.engine.generate(first))
    plain.engine.generate(first)
    assert_guessed(guessing, plain)
    # These go on from every place in the answer, as the answer did and as a guess would have.
    texts = [PROMPTS[0] + answer[:end] for end in range(1, 61)]
    texts += [text + CYCLE[CYCLE.index(text[-1]) + 1 :] + CYCLE for text in texts if text[-1] in CYCLE]
    later = [Request(text, max_new_tokens=1, logprobs=True) for text in texts]
    assert guessing.engine.generate(later) == plain.engine.generate(later)
    assert guessing.engine.stats().prefix_hit_tokens == plain.engine.stats().prefix_hit_tokens > 0


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_a_small_pool_and_small_steps(preemption):
    guessing, plain = guessing_and_plain(block_size=2, num_blocks=39, max_batch_tokens=4, preemption=preemption)
    requests = [Request(prompt, seed=3, logprobs=True, **LONG, **SAMPLED) for prompt in PROMPTS]
    assert guessing.engine.generate(requests) == plain.engine.generate(requests)
    assert 0 < guessing.engine.stats().steps < plain.engine.stats().steps
    assert guessing.engine.stats().preemptions > 0


def test_a_full_step_gets_no_guesses():
    guessing, plain = guessing_and_plain()
    for model in (guessing, plain):
        model.engine.generate([Request(PROMPTS[0], **LONG)] * 8)
    assert_not_guessed(guessing, plain)


def test_guessing_stops_where_it_fails():
    _, paged = model_pair()
    noise = {"do_sample": True, "temperature": 100.0, "top_k": 0, "suppress_tokens": list(range(57))}
    paged.engine.generate([Request([60], seed=0, max_new_tokens=400, **noise)])
    assert paged.engine.stats().computed_tokens < 1.25 * 400  # Nearly every step has a match to guess from.


def test_one_sample_drafts_from_another():
    guessing, plain = guessing_and_plain(max_sequences=1)
    # No pair of tokens comes twice in an answer, so only the first answer can predict the second.
    request = Request(PROMPTS[0], max_new_tokens=60, min_new_tokens=60, no_repeat_ngram_size=2)
    assert guessing.engine.generate([request] * 2) == plain.engine.generate([request] * 2)
    assert guessing.engine.stats().steps < 60 + 30


def test_the_last_of_a_requests_samples_is_guessed():
    guessing, plain = guessing_and_plain(block_size=4)
    settings = SAMPLED | {"max_new_tokens": 150, "sequence_bias": [*BIAS, [[2], 1.5]], "num_return_sequences": 3}
    requests = [[Request(PROMPTS[0], seed=seed, logprobs=True, **settings)] for seed in range(6)]
    assert list(map(guessing.engine.generate, requests)) == list(map(plain.engine.generate, requests))
    assert_guessed(guessing, plain)


def never(input_ids, scores, **kwargs):
    return False


@pytest.mark.parametrize(
    "settings",
    [
        {"streamer": Recorder()},
        {"logits_processor": [lambda _, scores: scores]},
        {"stopping_criteria": [never]},
        {"prefix_allowed_tokens_fn": lambda *_: CYCLE},
        {"num_beams": 2},
    ],
)
def test_a_call_that_could_tell_is_not_guessed(settings):
    guessing, plain = guessing_and_plain()
    assert torch.equal(*(served(model, **left_padded(PROMPTS[:1]), **LONG, **settings) for model in (guessing, plain)))
    assert_not_guessed(guessing, plain)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_sees_one_token_a_step_unless_the_call_asks(is_global):
    _, paged = model_pair()
    norm, lengths = paged.model.layers[0].input_layernorm, []
    served(paged, **left_padded(PROMPTS[:1]), max_new_tokens=1)

    def hook(module, inputs, output):
        if module is norm:
            lengths.append(output.shape[1])

    with (torch.nn.modules.module.register_module_forward_hook if is_global else norm.register_forward_hook)(hook):
        served(paged, **left_padded(PROMPTS[:1]), **LONG)
        assert lengths[-60:] == [len(PROMPTS[0])] + [1] * 59
        served(paged, **left_padded(PROMPTS[:1]), **LONG, prompt_lookup_num_tokens=3)
        assert 4 in lengths


@pytest.mark.parametrize("frozen_weights", [False, True])
def test_a_stream_is_guessed_only_if_its_reader_cannot_change_the_weights(frozen_weights):
    guessing, plain = guessing_and_plain(frozen_weights=frozen_weights)
    request = Request(PROMPTS[0], logprobs=True, **LONG)
    assert list(guessing.engine.stream(request)) == list(plain.engine.stream(request))
    (assert_guessed if frozen_weights else assert_not_guessed)(guessing, plain)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text"])
def test_a_hybrid_is_not_guessed(kind):
    guessing, plain = guessing_and_plain(kind)
    assert torch.equal(*(served(model, **left_padded(PROMPTS[:1]), **LONG) for model in (guessing, plain)))
    assert_not_guessed(guessing, plain)


def test_the_setting():
    _, paged = model_pair(speculation="off")
    assert copy.deepcopy(paged).engine.config.speculation == "off"
    served(paged, **left_padded(PROMPTS[:1]), **LONG, prompt_lookup_num_tokens=3)
    assert paged.engine.stats().steps < 60
    with pytest.raises(ValueError, match="speculation must be one of"):
        hf_paged.patch(paged, PagedConfig(speculation=True))


def test_a_guess_is_checked_with_its_own_rows_adapter():
    models = [hf_paged.patch(adapted(), PagedConfig(speculation=mode)) for mode in ("auto", "off")]
    requests = [Request(PROMPTS[0], adapter=name, logprobs=True, **LONG) for name in ("b", "__base__")]
    guessed, plain = (model.engine.generate(requests) for model in models)
    assert guessed == plain
    assert plain[0] != plain[1]
    assert_guessed(*models)
