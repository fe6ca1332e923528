"""What programs written for stock `generate()` rely on."""

import time
from contextvars import ContextVar

import pytest
import torch
import transformers

from hf_paged import Request
from tests.recorder import Recorder
from tests.tiny import left_padded, model_pair, random_prompts, served, stock_rows
from tests.word_tokenizer import word_tokenizer

PROMPTS = random_prompts(4, 19, 9)
INPUTS = left_padded(PROMPTS) | {"max_new_tokens": 12, "eos_token_id": list(range(10, 20))}


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("kind", ["logits_processor", "stopping_criteria"])
def test_a_callers_code_sees_what_it_sees_in_stock(kind, beams):
    stock, paged = model_pair(max_sequences=1, max_batch_tokens=8)
    ours, stocks = Recorder(), Recorder()
    method = "process" if kind == "logits_processor" else "stop"
    got = served(paged, **INPUTS, num_beams=beams, **{kind: [getattr(ours, method)]})
    assert torch.equal(got, stock.generate(**INPUTS, num_beams=beams, **{kind: [getattr(stocks, method)]}))
    assert ours.seen == stocks.seen


def test_a_streamer_gets_what_it_gets_in_stock():
    stock, paged = model_pair()
    ours, stocks = Recorder(), Recorder()
    served(paged, **INPUTS, streamer=ours)
    stock.generate(**INPUTS, streamer=stocks)
    assert ours.seen == stocks.seen


def test_without_an_eos_stopped_rows_run_on_until_all_stop():
    stock, paged = model_pair()
    criteria = [lambda ids, scores: ids.shape[1] >= torch.tensor([21, 25, 22])]
    inputs = INPUTS | {"eos_token_id": None, "stopping_criteria": criteria}
    assert torch.equal(served(paged, **inputs), stock.generate(**inputs))


def test_scores_and_logits_of_live_rows_are_stocks():
    stock, paged = model_pair()
    config = transformers.GenerationConfig(
        return_dict_in_generate=True, output_scores=True, output_logits=True, min_new_tokens=2, max_new_tokens=12,
        eos_token_id=INPUTS["eos_token_id"], suppress_tokens=[30],
    )  # fmt: skip
    inputs = left_padded(PROMPTS) | {"generation_config": config}
    got, want = served(paged, **inputs), stock.generate(**inputs)
    assert type(got) is type(want)
    assert got.past_key_values.get_seq_length() == got.sequences.shape[1] - 1
    assert torch.equal(got.sequences, want.sequences)
    is_live = want.sequences[:, 19:].T != 0
    assert not is_live.all()
    for name in ("scores", "logits"):
        ours, stocks = torch.stack(got[name]), torch.stack(want[name])
        torch.testing.assert_close(ours[is_live], stocks[is_live], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", ["llama-gqa", "opt-350m"])
@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("beams", [1, 2])
def test_inputs_embeds_survive_chunks_and_preemption(shape, with_ids, beams):
    stock, paged = model_pair(shape, block_size=2, num_blocks=24, max_batch_tokens=6)
    inputs = INPUTS | {"num_beams": beams, "min_new_tokens": 12}
    inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs["input_ids"]).detach().flip(-1)
    if not with_ids:
        del inputs["input_ids"]
    assert torch.equal(served(paged, **inputs), stock.generate(**inputs))
    assert paged.engine.stats().preemptions > 0


@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 2}, {"forced_eos_token_id": 11}, {"min_length": 24, "suppress_tokens": [5]}]
)
def test_prefix_allowed_tokens_fn_knows_its_row(settings):
    stock, paged = model_pair()
    inputs = (
        INPUTS
        | settings
        | {"prefix_allowed_tokens_fn": lambda row, ids: [11, *range(20 * row + len(ids), 20 * row + 40)]}
    )
    assert torch.equal(served(paged, **inputs), stock.generate(**inputs))


def test_stop_strings_end_each_row_where_stock_does():
    stock, paged = model_pair()
    tokenizer, words = word_tokenizer(), {"suppress_tokens": list(range(30))}
    stop = tokenizer.decode(stock_rows(stock, PROMPTS[1], **words)[0][2:4])
    inputs = left_padded(PROMPTS) | words | {"stop_strings": [stop], "tokenizer": tokenizer}
    assert torch.equal(served(paged, **inputs), stock.generate(**inputs))
    (result,) = paged.engine.generate([Request(PROMPTS[1], tokenizer=tokenizer, stop_strings=stop, **words)])
    assert result.outputs[0].finish_reason == "stop_sequence"
    assert result.outputs[0].text.endswith(stop)


def test_max_time_ends_a_call(monkeypatch):
    _, paged = model_pair()
    monkeypatch.setattr(time, "time", lambda: paged._paged_client.counters.steps)
    assert served(paged, **left_padded(PROMPTS), max_time=2.5, min_new_tokens=9).shape[1] == 19 + 3


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.0},
        {"do_sample": True, "top_k": 0.01},
        {"do_sample": True, "top_p": -1.0},
        {"repetition_penalty": -1.0},
        {"num_return_sequences": 2},
        {"num_beams": 2, "num_return_sequences": 3},
        {"max_new_tokens": 0},
        {"max_length": 3},
        {"bad_words_ids": [[500]]},
        {"stop_strings": ["a"]},
        {"misspelt": 1},
    ],
)
def test_bad_settings_raise_as_in_stock_before_any_work(settings):
    stock, paged = model_pair()
    for model in (stock, paged):
        with pytest.raises(ValueError):
            model.generate(**left_padded(PROMPTS[:1]), **settings)
    with pytest.raises(ValueError, match="request 1"):
        paged.engine.generate([Request(PROMPTS[0]), Request(PROMPTS[0], **settings)])
    assert paged.engine.stats().steps == 0


def test_a_processors_context_variable_outlasts_its_step():
    num_calls = ContextVar("num_calls", default=0)

    def count(input_ids, scores):
        num_calls.set(num_calls.get() + 1)
        return scores

    served(model_pair()[1], **left_padded(PROMPTS), max_new_tokens=3, min_new_tokens=3, logits_processor=[count])
    assert num_calls.get() == 3


def test_a_streamer_may_use_the_model():
    stock, paged = model_pair()
    streamer = Recorder()
    streamer.put = lambda tokens: streamer.seen.append(paged.generate(**INPUTS))
    expected = stock.generate(**INPUTS)
    assert torch.equal(served(paged, **INPUTS, streamer=streamer), expected)
    assert all(torch.equal(inner, expected) for inner in streamer.seen[:-1])


def test_with_prompt_lookup_a_streamer_gets_rows_of_tokens():
    stock, paged = model_pair()
    inputs, seen = left_padded([[5, 6, 7] * 4]) | {"max_new_tokens": 30, "prompt_lookup_num_tokens": 3}, []
    inputs["sequence_bias"] = [[[5, 6], 9.0], [[6, 7], 9.0], [[7, 5], 9.0]]

    class Streamer:
        put = seen.append

        def end(self):
            pass

    text = served(paged, **inputs, streamer=Streamer())
    assert torch.equal(torch.cat(seen, dim=1), text)
    assert torch.equal(text, stock.generate(**inputs))
    assert max(part.shape[1] for part in seen[1:]) == 4
