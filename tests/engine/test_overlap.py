"""A step that is launched before the last one's tokens are known changes no answer."""

import copy
import random
import threading

import pytest
import torch

import hf_paged
from hf_paged import PagedConfig, Request
from hf_paged.decoding.penalties import CountPenalty
from hf_paged.engine.core import EngineCore
from hf_paged.runner.runner import Runner
from tests.engine.host_picks import pick_on_host
from tests.engine.test_interrupts import run_interrupted
from tests.server.byte_model import byte_model, stock_text
from tests.server.live import serving
from tests.tiny import (
    VOCAB,
    assert_matches_stock,
    left_padded,
    model_pair,
    random_prompts,
    served,
    stock_model,
    stock_rows,
    token_ids,
)

PROMPTS = random_prompts(9, 14, 6)
LONG = {"max_new_tokens": 12, "min_new_tokens": 12}
ENDS_SOON = {"max_new_tokens": 12, "eos_token_id": list(range(3, 20))}


def note_steps(monkeypatch):
    """A list that says for each step whether it was launched ahead."""
    steps, launch = [], EngineCore._launch

    def noted(core, step, *arguments):
        steps.append(any(chunk.end > len(chunk.sequence.tokens) for chunk in step.output.chunks))
        launch(core, step, *arguments)

    monkeypatch.setattr(EngineCore, "_launch", noted)
    return steps


@pytest.fixture
def ahead(monkeypatch):
    pick_on_host(monkeypatch)
    return note_steps(monkeypatch)


def random_request(rng, stem):
    fields = {"max_new_tokens": rng.randint(1, 14), "eos_token_id": rng.sample(range(VOCAB), rng.choice([1, 12]))}
    fields["min_new_tokens"] = rng.choice([0, rng.randint(0, fields["max_new_tokens"])])
    fields["repetition_penalty"] = rng.choice([1.0, 3.0])
    if (kind := rng.random()) < 0.5:
        fields |= {"do_sample": True, "top_k": rng.choice([0, 4]), "num_return_sequences": rng.choice([1, 1, 3])}
    elif kind < 0.6:
        fields |= rng.choice([{"num_beams": 2}, {"no_repeat_ngram_size": 2}, {"prompt_lookup_num_tokens": 2}])
    prompt = stem[: rng.randint(0, len(stem))] + rng.choices(range(VOCAB), k=rng.randint(1, 9))
    return Request(prompt, seed=rng.randrange(99), logprobs=True, **fields)


@pytest.mark.parametrize("seed", range(8))
def test_random_work_gives_what_it_gives_a_step_at_a_time(ahead, seed):
    rng = random.Random(seed)
    stock = stock_model(["llama-gqa", "mistral-window", "lfm2", "phi3-longrope"][seed % 4])
    config = PagedConfig(
        block_size=rng.choice([1, 2, 4]), num_blocks=rng.choice([64, 999]), max_batch_tokens=rng.choice([6, 64]),
        max_sequences=rng.choice([3, 16]), preemption=rng.choice(["swap", "recompute"]), frozen_weights=True,
    )  # fmt: skip
    plain, engine = (hf_paged.patch(copy.deepcopy(stock), config).engine for _ in range(2))
    plain.client.overlaps_steps, engine.client.max_chunk = False, rng.choice([0, 2])
    stem = rng.choices(range(VOCAB), k=8)
    requests = [random_request(rng, stem) for _ in range(12)]
    for _ in range(2):
        expected = [output for result in plain.generate(requests) for output in result.outputs]
        assert not any(ahead)
        dropped = engine.stream(Request(stem, **LONG))
        next(dropped)
        running = engine.as_completed(requests)
        results = dict([next(running)])
        dropped.close()
        results |= running
        outputs = [output for index in range(len(requests)) for output in results[index].outputs]
        assert [(x.token_ids, x.finish_reason) for x in outputs] == [(x.token_ids, x.finish_reason) for x in expected]
        for output, same in zip(outputs, expected, strict=True):
            assert output.logprobs == pytest.approx(same.logprobs, abs=1e-4)
        assert any(ahead)
        assert engine.stats().blocks_used == 0
        ahead.clear()
        # The second round reads the blocks that the first has filled.
        requests = [
            Request(request.prompt + results[index].outputs[0].token_ids, logprobs=True, max_new_tokens=3)
            for index, request in enumerate(requests)
        ]


def test_openais_penalties_count_the_token_in_flight(ahead):
    def penalize(input_ids, scores):
        counts = input_ids[0, 9:].bincount(minlength=VOCAB)
        return scores - 0.7 * counts + 3 * counts.sign()

    stock, paged = model_pair(speculation="off")
    settings = LONG | {"repetition_penalty": 1.1}
    request = Request(PROMPTS[0], logits_processor=CountPenalty(0.7, -3), **settings)
    expected = stock_rows(stock, PROMPTS[0], logits_processor=[penalize], **settings)
    assert token_ids(paged.engine.generate([request])) == expected != stock_rows(stock, PROMPTS[0], **settings)
    assert all(ahead[1:])


def test_no_step_follows_the_last_token_and_every_full_block_is_found_again(ahead):
    stock, paged = model_pair(block_size=2, frozen_weights=True, speculation="off")
    [answer] = token_ids(paged.engine.generate([Request(PROMPTS[0], **LONG)]))
    assert [answer] == stock_rows(stock, PROMPTS[0], **LONG)
    assert (ahead, paged.engine.stats().computed_tokens) == ([False] + [True] * 11, 9 + 11)
    paged.engine.generate([Request(PROMPTS[0] + answer, max_new_tokens=1)])
    assert paged.engine.stats().prefix_hit_tokens == 20


def test_rows_in_lockstep_end_one_by_one(ahead):
    class Streamer(list):
        put, end = list.append, list

    stock, paged = model_pair(block_size=4)
    assert_matches_stock(stock, paged, PROMPTS, **ENDS_SOON, repetition_penalty=2.0)
    expected = [stock_rows(stock, prompt, **ENDS_SOON)[0] for prompt in PROMPTS]
    assert len(set(map(len, expected))) == 3
    ahead.clear()
    served(paged, **left_padded(PROMPTS), **ENDS_SOON, streamer=(streamed := Streamer()))
    rows = torch.stack(streamed[1:], dim=1).tolist()
    assert [row[: len(tokens)] for row, tokens in zip(rows, expected, strict=True)] == expected
    assert all(ahead[1:])


@pytest.mark.parametrize("shape", ["llama-gqa", "mistral-window"])
def test_a_returned_cache_holds_no_token_too_many(ahead, shape):
    stock, paged = model_pair(shape, block_size=1)
    arguments = left_padded(PROMPTS[:1]) | ENDS_SOON | {"return_dict_in_generate": True}
    ours, theirs = served(paged, **arguments), stock.generate(**arguments)
    assert ours.sequences.shape[1] < 9 + 12
    torch.testing.assert_close(ours.past_key_values.layers[1].keys, theirs.past_key_values.layers[1].keys)
    assert any(ahead) == (shape == "llama-gqa")


def test_no_step_goes_past_the_models_positions(ahead):
    paged = hf_paged.patch(stock_model("gpt2", max_position_embeddings=12), PagedConfig(speculation="off"))
    with pytest.raises(ValueError, match="12 positions without an end"):
        paged.engine.generate([Request(PROMPTS[0], max_new_tokens=9)])
    assert ahead == [False, True, True, True]


def test_a_step_in_flight_is_dropped_when_the_weights_change(ahead):
    stock, paged = model_pair()
    stream = paged.engine.stream(Request(PROMPTS[0], **LONG))
    first = [next(stream).token_id for _ in range(3)]
    assert len(ahead) == 4
    for model in stock, paged:
        model.lm_head.weight.data.neg_()
    rest = {"max_new_tokens": 9, "min_new_tokens": 9}
    assert [[token.token_id for token in stream]] == stock_rows(stock, PROMPTS[0] + first, **rest)


def test_the_callers_code_never_sees_a_step_too_many(ahead):
    stock, paged = model_pair()
    assert_matches_stock(stock, paged, PROMPTS[:1], **ENDS_SOON, stopping_criteria=[lambda *_: False])
    paged.model.norm.register_forward_hook(lambda *_: None)
    assert_matches_stock(stock, paged, PROMPTS[:1], **ENDS_SOON)
    assert not any(ahead)


def test_good_guesses_are_worth_a_wait(ahead):
    stock, paged = model_pair()
    settings = {"max_new_tokens": 60, "min_new_tokens": 60}
    for model in stock, paged:  # It then repeats a few tokens.
        model.lm_head.weight.data[5:] = 0
    assert_matches_stock(stock, paged, PROMPTS[:1], **settings)
    assert any(ahead)
    assert len(ahead) < 50


@pytest.mark.parametrize("failing_step", [2, 3, 6])
def test_memory_runs_out_in_a_step_ahead(ahead, monkeypatch, failing_step):
    stock, paged = model_pair(speculation="off")
    execute = Runner.execute

    def short_of_memory(*arguments):
        if len(ahead) == failing_step:
            raise torch.OutOfMemoryError
        return execute(*arguments)

    monkeypatch.setattr(Runner, "execute", short_of_memory)
    assert_matches_stock(stock, paged, PROMPTS, **LONG, repetition_penalty=2.0)
    assert ahead[failing_step - 1]


def test_another_callers_stream_survives_ctrl_c(ahead):
    stock, paged = model_pair(block_size=2, frozen_weights=True, speculation="off")
    [expected] = stock_rows(stock, PROMPTS[0], **LONG)

    def interrupted_beside_a_stream(line):
        stream = paged.engine.stream(Request(PROMPTS[0], **LONG))
        tokens = [next(stream).token_id]
        num_lines = run_interrupted(lambda: paged.engine.generate([Request(PROMPTS[1], max_new_tokens=6)]), line)
        try:
            tokens.extend(token.token_id for token in stream)
        except RuntimeError as error:
            tokens += expected[len(tokens) :] if "recording this request's token" in str(error) else []
        assert (tokens, paged.engine.stats().blocks_used) == (expected, 0), line
        return num_lines

    interrupted_beside_a_stream(None)
    for line in random.Random(0).sample(range(1, interrupted_beside_a_stream(None)), 25):
        interrupted_beside_a_stream(line)


def test_the_servers_requests_run_ahead(ahead):
    stock = byte_model()
    expected = stock_text(stock, "Hello", max_new_tokens=6)
    with serving(hf_paged.patch(stock, PagedConfig(speculation="off"))) as client:
        ahead.clear()
        assert client.generate_stream(max_new_tokens=6, stop=["never"])[-1]["generated_text"] == expected
        assert ahead == [False] + [True] * 5
        ahead.clear()
        fields = {"max_tokens": 4, "min_tokens": 4, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
        assert client.post("/v1/completions", json={"model": "tgi", "prompt": "Hello", **fields}).status_code == 200
        assert ahead == [False] + [True] * 3


def test_threads_take_over_each_others_steps(ahead):
    stock, paged = model_pair(block_size=2)
    answers = {}

    def read(index):
        answers[index] = [[token.token_id for token in paged.engine.stream(Request(PROMPTS[index], **LONG))]]

    threads = [threading.Thread(target=read, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == {index: stock_rows(stock, prompt, **LONG) for index, prompt in enumerate(PROMPTS)}
    assert any(ahead)
