import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_paged
from hf_paged import Request
from tests.tiny import left_padded, model_pair, random_prompts, stock_rows, token_ids, until_eos
from tests.word_tokenizer import word_tokenizer

PROMPTS = random_prompts(8, 21, 13, 5)
LONG = {"max_new_tokens": 20, "min_new_tokens": 20}


def forcing(prompt, script):
    def process(input_ids, scores):
        return scores.index_fill(1, torch.tensor(script[input_ids.shape[1] - len(prompt)]), 1e4)

    return process


@pytest.mark.parametrize(
    ("script", "pieces"),
    [
        (["▁world"], [" world"]),
        (["▁say", "▁'", "maybe"], [" say", " '", "maybe"]),
        (["<0xF0>", "<0x9F>", "<0x99>", "<0x82>", "<0xC3>", "<0xA9>", "</s>"], ["", "", "", "🙂", "", "é", ""]),
        (["▁world", "<0xF0>"], [" world", "\ufffd"]),
    ],
)
def test_text_comes_in_whole_characters_and_joins_to_the_result(script, pieces):
    _, paged = model_pair()
    tokenizer = word_tokenizer(clean_up_tokenization_spaces=True)
    prompt, script = tokenizer("Hello").input_ids, tokenizer.convert_tokens_to_ids(script)
    request = Request(prompt, tokenizer=tokenizer, logits_processor=forcing(prompt, script), max_new_tokens=len(script))
    assert [token.text for token in paged.engine.stream(request)] == pieces
    assert paged.engine.generate([request])[0].outputs[0].text == "".join(pieces)


@pytest.mark.parametrize("settings", [{"do_sample": True, "seed": 3}, {"num_beams": 3}])
def test_each_output_of_a_stream_ends_once(settings):
    _, paged = model_pair()
    request = Request(PROMPTS[0], num_return_sequences=3, eos_token_id=list(range(10, 25)), logprobs=True, **settings)
    tokens, (result,) = list(paged.engine.stream(request)), paged.engine.generate([request])
    for index, output in enumerate(result.outputs):
        own = [token for token in tokens if token.index == index]
        assert [(token.token_id, token.logprob) for token in own] == list(
            zip(output.token_ids, output.logprobs, strict=True)
        )
        assert [token.finish_reason for token in own] == [None] * (len(own) - 1) + [output.finish_reason]


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_a_preempted_stream_goes_on_where_it_was(preemption):
    _, paged = model_pair(block_size=2, num_blocks=22, preemption=preemption)
    request = Request(PROMPTS[0], seed=1, do_sample=True, logprobs=True, **LONG)
    (undisturbed,) = paged.engine.generate([request])[0].outputs
    earlier = paged.engine.stream(Request(PROMPTS[1], **LONG))
    next(earlier)
    tokens = list(paged.engine.stream(request))
    assert paged.engine.stats().preemptions > 0
    assert [token.token_id for token in tokens] == undisturbed.token_ids
    assert [token.logprob for token in tokens] == pytest.approx(undisturbed.logprobs, abs=1e-4)


def test_closing_or_dropping_a_stream_frees_its_blocks():
    _, paged = model_pair()
    closed, dropped = (paged.engine.stream(Request(prompt, **LONG)) for prompt in PROMPTS[:2])
    next(closed), next(dropped)
    assert paged.engine.stats().blocks_used == 3
    closed.close()
    assert paged.engine.stats().blocks_used == 2
    del dropped
    assert paged.engine.stats().blocks_used == 0


def test_threads_share_one_batch():
    stock, paged = model_pair()
    submitted, submit = threading.Barrier(len(PROMPTS)), paged._paged_client.submit
    paged._paged_client.submit = lambda *arguments: (submit(*arguments), submitted.wait())
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        rows = pool.map(lambda p: paged.generate(**left_padded([p]), **LONG)[0, len(p) :].tolist(), PROMPTS)
        assert list(map(until_eos, rows)) == [stock_rows(stock, prompt, **LONG)[0] for prompt in PROMPTS]
    assert paged.engine.stats().steps == 20


def test_many_threads_with_aborts_all_get_stocks_answers():
    stock, paged = model_pair(block_size=4, num_blocks=16, preemption="swap")
    expected = [stock_rows(stock, prompt, **LONG)[0] for prompt in PROMPTS]

    def work(number):
        stream = paged.engine.stream(Request(PROMPTS[number % 4], **LONG))
        return [token.token_id for _, token in zip(range(number), stream, strict=False)] == expected[number % 4][
            :number
        ]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(40)))
    assert paged.engine.stats().blocks_used == 0


def test_another_autocast_waits_its_turn():
    stock, paged = model_pair()
    stream = paged.engine.stream(Request(PROMPTS[0], **LONG))
    first = next(stream)
    with torch.autocast("cpu", torch.bfloat16):
        paged.engine.generate([Request(PROMPTS[1])])
    assert [token.token_id for token in (first, *stream)] == stock_rows(stock, PROMPTS[0], **LONG)[0]


def test_async_streams_finish_fail_and_are_cancelled_independently():
    stock, paged = model_pair()

    async def collect(request):
        return [token.token_id async for token in paged.engine.astream(request)]

    async def main():
        endless = paged.engine.astream(Request(PROMPTS[0], max_new_tokens=10_000, min_new_tokens=10_000))
        await anext(endless)
        failing = Request(PROMPTS[0], logits_processor=lambda ids, scores: 1 / 0)
        outcomes = await asyncio.gather(*map(collect, [failing, *map(Request, PROMPTS)]), return_exceptions=True)
        await endless.aclose()
        return outcomes

    failure, *rows = asyncio.run(main())
    assert isinstance(failure, ZeroDivisionError)
    assert rows == [stock_rows(stock, prompt)[0] for prompt in PROMPTS]
    assert token_ids(paged.engine.generate([Request(PROMPTS[0])])) == rows[:1]
    assert paged.engine.stats().blocks_used == 0
    hf_paged.unpatch(paged)
    assert "hf-paged-engine" not in [thread.name for thread in threading.enumerate()]


def test_unpatching_ends_a_stream_with_an_error():
    _, paged = model_pair()
    stream = paged.engine.stream(Request(PROMPTS[0], **LONG))
    next(stream)
    hf_paged.unpatch(paged)
    with pytest.raises(RuntimeError, match="closed"):
        next(stream)


def test_a_long_run_of_bad_bytes_does_not_silence_a_stream():
    _, paged = model_pair()
    tokenizer = word_tokenizer()
    script = tokenizer.convert_tokens_to_ids(["<0x9F>"] * 70 + ["▁world"])
    request = Request([4], tokenizer=tokenizer, logits_processor=forcing([4], script), max_new_tokens=len(script))
    pieces = [token.text for token in paged.engine.stream(request)]
    assert any(pieces[:40])
    assert "".join(pieces) == paged.engine.generate([request])[0].outputs[0].text == "\ufffd" * 70 + " world"


def test_a_device_that_stays_broken_marks_the_engine_dead():
    def fail(*_):
        raise RuntimeError("device lost")

    _, paged = model_pair()
    paged.model.layers[0].register_forward_pre_hook(fail)
    for is_lasting in (False, True):
        with pytest.raises(RuntimeError, match="device lost"):
            paged.engine.generate([Request([5])])
        assert paged.engine.is_healthy != is_lasting
        paged._paged_client.snapshots.runner.wait_for_devices = fail


def test_results_come_as_they_complete_or_in_order():
    stock, paged = model_pair(max_sequences=3)
    lengths = [9, 2, 5, 1]
    requests = [Request(prompt, max_new_tokens=n, min_new_tokens=n) for prompt, n in zip(PROMPTS, lengths, strict=True)]
    outcomes = paged.engine.as_completed(requests)
    index, result = next(outcomes)
    assert (index, token_ids([result])) == (1, stock_rows(stock, PROMPTS[1], max_new_tokens=2, min_new_tokens=2))
    stats = paged.engine.stats()
    assert (stats.steps, stats.running, stats.waiting) == (2, 2, 1)
    assert [index for index, _ in outcomes] == [3, 2, 0]
    assert [index for index, _ in paged.engine.as_completed(requests, in_order=True)] == [0, 1, 2, 3]


def test_an_engine_keeps_its_model_alive():
    engine = model_pair()[1].engine
    assert len(token_ids(engine.generate([Request(PROMPTS[0], **LONG)]))[0]) == 20


def test_a_front_end_sees_each_step_before_and_after():
    _, paged = model_pair(speculation="off")
    client, sizes, reports = paged.engine.client, [], []
    client.watcher, client.on_step = lambda _, output: sizes.append(output.num_tokens), reports.append
    paged.engine.generate([hf_paged.Request(x, max_new_tokens=2, min_new_tokens=2) for x in random_prompts(5, 7)])
    assert sizes == [12, 2]
    assert [report[:4] for report in reports] == [(True, True, 2, 2), (True, False, 0, 2)]
    assert all(seconds > 0 for report in reports for seconds in report[4:])


def test_a_pinned_snapshot_is_never_taken_or_checked_again(monkeypatch):
    stock, paged = model_pair(frozen_weights=True)
    paged.engine.client.pinned = snapshot = paged.engine.snapshot()
    monkeypatch.setattr(snapshot.model, "fingerprint", lambda: pytest.fail("it looked at the model"))
    tokens = [token.token_id for token in paged.engine.stream(Request(PROMPTS[0], **LONG))]
    assert [tokens] == stock_rows(stock, PROMPTS[0], **LONG)
