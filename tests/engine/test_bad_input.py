import pytest
import torch

from hf_paged import PagedConfig, Request
from hf_paged.ops import selection
from tests.recorder import Recorder
from tests.tiny import assert_matches_stock, left_padded, model_pair, random_prompts, served, stock_rows, token_ids

PROMPTS = random_prompts(40, 9, 22)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([5, 97], {}, "97 is outside the vocabulary of 97"),
        ([-1, 5], {}, "-1 is outside"),
        (
            [5] * 250,
            {"max_new_tokens": 8, "min_new_tokens": 8},
            "250 prompt tokens and 8 new ones go past the model's 256",
        ),
        ([5] * 65, {"max_new_tokens": 1}, "need 5 blocks .* has 4"),
        ([5] * 40, {"max_new_tokens": 100, "min_new_tokens": 100}, "need 9 blocks .* has 4"),
        ([5] * 20, {"max_new_tokens": 5, "num_beams": 4, "eos_token_id": None}, "need 5 blocks .* has 4"),
    ],
)
def test_refused_at_once_with_the_numbers(prompt, settings, message):
    stock, paged = model_pair("opt", num_blocks=4)
    with pytest.raises(ValueError, match=message):
        paged.generate(torch.tensor([prompt], dtype=torch.long), **settings)
    with pytest.raises(ValueError, match=f"request 1: .*{message}"):
        paged.engine.generate([Request([5]), Request(prompt, **settings)])
    with pytest.raises(ValueError, match=message):
        paged.engine.stream(Request(prompt, **settings))
    assert paged.engine.stats().steps == 0
    assert_matches_stock(stock, paged, PROMPTS, max_new_tokens=4)


@pytest.mark.parametrize(
    "request_",
    [
        Request("text"),
        Request([[5]]),
        Request([5.0]),
        Request([2**70]),
        Request([5], seed=1.5),
        Request([5], max_new_tokens=2.5),
        Request([5], num_beams=0),
        Request([5], num_beams=2, length_penalty="long"),
        Request([5], num_beams=10**9),
        Request([5], do_sample=True, num_return_sequences=10**9, max_new_tokens=1),
        Request([5], max_new_tokens=10**15, eos_token_id=None),
        Request([5], do_sample=True, temperature=float("nan")),
        Request([5], eos_token_id="end"),
        Request([5], logits_processor=3),
        Request([5], tokenizer="name"),
        Request([5], forced_eos_token_id=1000),
        Request([5], max_time="1"),
        Request([5], watermarking_config=3),
        Request([5], exponential_decay_length_penalty=(1,)),
        Request([5], output_scores=True),
        Request([5], guidance_scale=2.0),
        Request([5], penalty_alpha=0.5, top_k=4),
        [5],
    ],
    ids=repr,
)
def test_a_malformed_request_is_named(request_):
    _, paged = model_pair()
    with pytest.raises(ValueError, match="request 1: "):
        paged.engine.generate([Request([5]), request_])
    assert paged.engine.stats().steps == 0


@pytest.mark.parametrize(
    "settings",
    [{"block_size": 3}, {"num_blocks": 0}, {"cache_memory": "lots"}, {"cache_memory": 2}, {"backend": "tpu"},
     {"cache_memory": "1GiB", "num_blocks": 4}, {"preemption": "never"}],
)  # fmt: skip
def test_a_bad_config_names_its_field(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        PagedConfig(**settings)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("frozen_weights", [False, True])
def test_a_step_cut_short_leaves_no_block_and_no_false_cache_entry(error, frozen_weights):
    def fail(module, inputs):
        if armed:
            for layer in paged.engine.cache.layers:
                layer.fill_(torch.nan)
            raise error

    stock, paged = model_pair(frozen_weights=frozen_weights)
    armed = True
    paged.model.layers[1].register_forward_pre_hook(fail)
    with pytest.raises(error):
        paged.generate(**left_padded(PROMPTS))
    assert paged.engine.stats().blocks_used == 0
    armed = False
    assert_matches_stock(stock, paged, PROMPTS, max_new_tokens=5)
    assert paged.engine.stats().prefix_hit_tokens == 0


def test_a_failing_callback_fails_its_request_alone():
    stock, paged = model_pair()
    requests = [Request(PROMPTS[0], logits_processor=lambda ids, scores: 1 / 0), Request(PROMPTS[1])]
    with pytest.raises(ZeroDivisionError) as raised:
        paged.engine.generate(requests)
    assert raised.value.results[0] is None
    assert token_ids(raised.value.results[1:]) == stock_rows(stock, PROMPTS[1])


@pytest.mark.parametrize("settings", [{"do_sample": True}, {"do_sample": True, "top_k": 0}])
def test_scores_of_nan_fail_their_request_alone(settings):
    stock, paged = model_pair()
    bad = Request(PROMPTS[0], logits_processor=lambda ids, scores: scores * torch.nan, **settings)
    with pytest.raises(RuntimeError, match="nan") as raised:
        paged.engine.generate([bad, Request(PROMPTS[1])])
    assert token_ids(raised.value.results[1:]) == stock_rows(stock, PROMPTS[1])


def test_without_the_native_module_the_reference_serves_with_one_warning(monkeypatch):
    def missing(device_type):
        raise ImportError("no native module")

    monkeypatch.setattr(selection, "native_ops", missing)
    stock, paged = model_pair()
    with pytest.warns(UserWarning, match="no native module") as caught:
        for _ in range(2):
            assert_matches_stock(stock, paged, PROMPTS, max_new_tokens=3)
    assert len(caught) == 1
    assert paged.engine.stats().backend == "reference"
    with pytest.raises(ValueError, match="no native module"):
        model_pair(backend="cpu")[1].generate(**left_padded(PROMPTS))


@pytest.mark.parametrize("shape", ["llama-gqa", "opt"])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2, "early_stopping": True}, {"prompt_lookup_num_tokens": 2}])
def test_any_number_of_tokens_may_be_allowed(shape, settings):
    stock, paged = model_pair(shape, num_blocks=40)
    settings = settings | {"max_new_tokens": 10**9, "eos_token_id": list(range(3, 40))}
    expected = stock_rows(stock, PROMPTS[1], **settings | {"max_new_tokens": 200})
    assert token_ids(paged.engine.generate([Request(PROMPTS[1], **settings)])) == expected
    assert served(paged, **left_padded(PROMPTS[1:2]), **settings)[:, 9:].tolist() == expected


def test_a_streamer_may_allow_any_number_of_tokens():
    stock, paged = model_pair()
    inputs = left_padded(PROMPTS) | {"max_new_tokens": 10**9, "eos_token_id": list(range(3, 40))}
    assert torch.equal(served(paged, **inputs, streamer=Recorder()), stock.generate(**inputs))


@pytest.mark.parametrize(
    ("shape", "num_blocks", "message"),
    [("llama-gqa", 4, "outgrown the cache's 4"), ("opt", 40, "model's 256 positions")],
)
@pytest.mark.parametrize("lookup", [None, 4])
def test_a_text_that_never_ends_fails_alone(shape, num_blocks, message, lookup):
    stock, paged = model_pair(shape, num_blocks=num_blocks)
    endless = Request(PROMPTS[0], max_new_tokens=10**9, suppress_tokens=[2], prompt_lookup_num_tokens=lookup)
    with pytest.raises(ValueError, match=message) as raised:
        paged.engine.generate([endless, Request(PROMPTS[1], max_new_tokens=30)])
    assert token_ids(raised.value.results[1:]) == stock_rows(stock, PROMPTS[1], max_new_tokens=30)
    assert paged.engine.stats().blocks_used == 0
