"""What one request may ask is bounded, and waits where it delays nobody. The work is counted, not timed."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_paged.server.served_model import ServedModel
from hf_paged.server.vocabulary import Vocabulary
from tests.server.byte_model import byte_model, events_of
from tests.server.live import PATIENCE, Gate, read_until, serving, wait_until
from tests.server.test_bad_input import assert_refused
from tests.server.test_load import CHAT, LONG, step_until

HUGE = "abc " * 475_000


@pytest.mark.parametrize(
    ("path", "body", "status", "most"),
    [
        ("/tokenize", {"inputs": HUGE}, 422, 90_000),
        ("/chat_tokenize", {"messages": [{"role": "user", "content": HUGE}]}, 422, 90_000),
        ("/generate", {"inputs": HUGE}, 422, 20_000),
        ("/generate", {"inputs": HUGE, "parameters": {"truncate": 9, "max_new_tokens": 1}}, 200, 60_000),
        ("/v1/chat/completions", {"messages": [{"role": "user"}] * 90_000}, 422, 0),
    ],
    ids=range(5),
)
def test_little_of_a_huge_text_is_tokenized(server, monkeypatch, path, body, status, most):
    sizes, encode = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda *a, **k: sizes.append(len(a[1])) or encode(*a, **k))
    response = server.post(path, json=body)
    assert response.status_code == status
    assert sum(sizes) <= most
    if status == 422:
        assert_refused(response, "--max-input-tokens")


def test_a_long_context_does_not_lift_the_limit_on_tokenizing(server, monkeypatch):
    monkeypatch.setattr(ServedModel, "max_input_tokens", property(lambda _: 1_000_000), raising=False)
    assert_refused(server.post("/tokenize", json={"inputs": HUGE}), "at most 262144 tokens")


def test_large_bodies_hold_up_no_small_request(server, monkeypatch):
    entered, release, spans = threading.Semaphore(0), threading.Event(), Vocabulary.spans

    def held_spans(self, text, add_special_tokens):
        if len(text) > 1:
            entered.release()
            assert release.wait(PATIENCE)
        return spans(self, text, add_special_tokens)

    monkeypatch.setattr(Vocabulary, "spans", held_spans)
    usual_turn = sys.getswitchinterval()
    with ThreadPoolExecutor(3) as pool:
        held = [pool.submit(server.ok, "/tokenize", inputs="a" * 17_000) for _ in range(3)]
        assert all(entered.acquire(timeout=PATIENCE) for _ in range(2))
        assert server.ok("/tokenize", inputs="a")
        assert server.generate(max_new_tokens=1)
        assert sys.getswitchinterval() < usual_turn / 10
        release.set()
        assert [len(each.result()) for each in held] == [17_001] * 3
    assert sys.getswitchinterval() == pytest.approx(usual_turn, abs=2e-6)


def test_a_long_prompt_goes_in_small_chunks_beside_a_stream(server):
    engine, joins = server.model.engine, server.metrics()['tgi_batch_concat{reason="chunking"}']
    with ThreadPoolExecutor(1) as pool, Gate(server.model) as gate, server.open_request("/generate_stream", LONG):
        step_until(server, gate, 1, 0)
        long = pool.submit(server.generate, "y" * 500, max_new_tokens=1)
        step_until(server, gate, 2, 0)
        before = engine.stats().computed_tokens
        gate.step()
        wait_until(lambda: gate.is_waiting)
        assert 64 <= engine.stats().computed_tokens - before < 100
        gate.open()
        assert long.result()
    assert server.metrics()['tgi_batch_concat{reason="chunking"}'] == joins + 1


def test_the_end_of_the_grace_period_gives_the_usual_error(caplog):
    with ThreadPoolExecutor(2) as pool, serving(byte_model()) as server, Gate(server.model) as gate:
        server.server.grace_seconds = 0
        whole = pool.submit(server.post, "/generate", json=LONG)
        stream = pool.submit(server.post, "/v1/chat/completions", json=CHAT | {"stream": True})
        with server.open_request("/generate", b"", {"Content-Length": 9, "Expect": "100-continue"}) as unsent:
            read_until(unsent, b"100 Continue")
            step_until(server, gate, 2, 0)
            server.server.should_exit = True
            assert read_until(unsent, b'"incomplete_generation"}').startswith(b"HTTP/1.1 503")
        assert_refused(whole.result(), "shut down", 503, "incomplete_generation")
        *_, error, done = events_of(stream.result())
        assert (error["error"]["http_status_code"], done) == (503, "[DONE]")
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
