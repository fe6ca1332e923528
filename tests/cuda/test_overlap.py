"""Steps that are launched ahead of their tokens: on the stand-in, and on a card."""

import pytest
import torch

import hf_paged
from hf_paged import PagedConfig, Request
from hf_paged.decoding.penalties import CountPenalty
from tests.cuda.test_engine import any_card, on_card  # noqa: F401
from tests.engine.test_overlap import ENDS_SOON, LONG, PROMPTS, note_steps
from tests.tiny import assert_matches_stock, stock_model, stock_rows, token_ids

pytestmark = [pytest.mark.usefixtures("any_card"), pytest.mark.filterwarnings("error:(?i)hf_paged")]


def test_requests_join_and_leave_steps_that_run_ahead(monkeypatch):
    stock, ahead = stock_model(), note_steps(monkeypatch)
    kinds = [
        {"repetition_penalty": 1.2, "min_new_tokens": 8, "logits_processor": CountPenalty(1.0, -2.0)},
        {"do_sample": True, "top_k": 0, "top_p": 0.9, "seed": 1},
        {"do_sample": True, "seed": 2, "num_return_sequences": 2},
    ]
    requests = [Request(prompt, **ENDS_SOON, **kind) for prompt, kind in zip(PROMPTS, kinds, strict=True)]
    requests.insert(2, Request(PROMPTS[0], max_new_tokens=3))
    expected = token_ids(hf_paged.patch(stock_model(), PagedConfig(backend="reference")).engine.generate(requests))
    assert not any(ahead)
    engine = on_card(stock, max_sequences=3, max_batch_tokens=12).engine
    assert token_ids(engine.generate(requests)) == expected
    assert any(ahead)
    assert engine.stats().blocks_used == 0


def test_generate_runs_ahead(monkeypatch):
    stock, ahead = stock_model(), note_steps(monkeypatch)
    assert_matches_stock(stock, on_card(stock, speculation="off"), PROMPTS[:2], max_new_tokens=5, min_new_tokens=5)
    assert ahead == [False, True, True, True, True]


def test_a_stream_runs_ahead_on_any_cuda_stream_and_notices_new_values(monkeypatch):
    stock, ahead = stock_model(), note_steps(monkeypatch)
    paged = on_card(stock)
    stream, first = paged.engine.stream(Request(PROMPTS[0], **LONG)), []
    for cuda_stream in [torch.cuda.current_stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(cuda_stream):
            first.append(next(stream).token_id)
    assert first == stock_rows(stock, PROMPTS[0], **LONG)[0][:6]
    assert ahead == [False] + [True] * 6
    torch.cuda.synchronize()
    for model in stock, paged:
        model.lm_head.weight.data.neg_()
    rest = {"max_new_tokens": 6, "min_new_tokens": 6}
    assert [[token.token_id for token in stream]] == stock_rows(stock, PROMPTS[0] + first, **rest)
