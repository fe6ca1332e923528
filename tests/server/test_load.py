"""Clients that leave, dawdle or crowd, and an engine that stalls or fails."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import OverloadedError
from starlette.middleware.base import BaseHTTPMiddleware

import hf_paged
from hf_paged.server import channel
from hf_paged.server.vocabulary import Vocabulary
from tests.server.byte_model import byte_model, events_of, saying, stock_text
from tests.server.live import PATIENCE, Gate, read_until, serving, wait_until

LONG = {"inputs": "Hello", "parameters": {"max_new_tokens": 400}}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
DROPPED = 'tgi_request_failure{err="dropped"}'


class PassThrough(BaseHTTPMiddleware):
    async def dispatch(self, request, call_next):
        return await call_next(request)


@pytest.fixture(scope="module", params=[None, PassThrough], ids=["bare", "middleware"])
def narrow(request):
    """Runs two sequences at a time, and lets two more wait."""
    model = hf_paged.patch(byte_model(), hf_paged.PagedConfig(max_sequences=2, frozen_weights=True))
    with serving(model, middleware=request.param, max_concurrent_requests=4) as server:
        yield server


def hang_up(server, *connections):
    expected = server.metrics().get(DROPPED, 0) + len(connections)
    for connection in connections:
        connection.close()
    wait_until(lambda: server.metrics().get(DROPPED) == expected)


def step_until(server, gate, running, waiting):
    """Returns with the engine held at the start of a step."""
    client = server.model._paged_client
    wait_until(lambda: gate.is_waiting and len(client._unfinished()) == running + waiting)
    for _ in range(3):
        wait_until(lambda: gate.is_waiting)
        metrics = server.metrics()
        if (metrics["tgi_batch_current_size"], metrics["tgi_queue_size"]) == (running, waiting):
            return metrics
        gate.step()
    raise AssertionError(f"never {running} running and {waiting} waiting")


@pytest.mark.parametrize(
    ("path", "body", "running"),
    [
        ("/generate", LONG, 1),
        ("/generate_stream", LONG, 1),
        ("/v1/chat/completions", CHAT, 1),
        ("/v1/completions", {"prompt": ["Hello", "Hello"], "temperature": 0, "stream": True}, 2),
    ],
)
def test_a_disconnect_frees_its_blocks_within_a_step(narrow, path, body, running):
    engine = narrow.model.engine
    with Gate(narrow.model) as gate:
        connection = narrow.open_request(path, body)
        assert step_until(narrow, gate, running, 0)["hf_paged_cache_blocks_used"] > 0
        hang_up(narrow, connection)
        steps = engine.stats().steps
        gate.step()  # The one that was under way. The gate would hold any other.
        wait_until(lambda: engine.stats().blocks_used == 0)
        assert engine.stats().steps == steps + 1


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_queued_request_leaves_and_a_full_server_says_so(narrow, path):
    with Gate(narrow.model) as gate:
        running = [narrow.open_request(path, LONG) for _ in range(2)]
        step_until(narrow, gate, 2, 0)
        queued = [narrow.open_request(path, LONG) for _ in range(2)]
        step_until(narrow, gate, 2, 2)

        refused = narrow.post(path, json=LONG)
        assert (refused.status_code, refused.json()["error_type"]) == (429, "overloaded")
        with pytest.raises(OverloadedError):
            InferenceClient(narrow.url, token="unused").text_generation("Hello", stream=path.endswith("stream"))
        assert narrow.get("/health").status_code == 200

        hang_up(narrow, *queued)
        assert narrow.post("/v1/chat/completions", json=CHAT | {"n": 3}).status_code == 429  # Each takes a slot.
        gate.step()
        wait_until(lambda: gate.is_waiting)
        assert narrow.metrics()["tgi_queue_size"] == 0
        hang_up(narrow, *running)
    assert len(narrow.ok("/v1/chat/completions", **CHAT, n=4, max_tokens=2)["choices"]) == 4
    assert narrow.post("/v1/chat/completions", json=CHAT | {"n": 5}).status_code == 422  # Waiting would not help.


def test_a_silent_stream_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(channel, "KEEP_ALIVE_SECONDS", 0.01)
    with Gate(server.model), server.open_request("/generate_stream", LONG) as connection:
        assert b"data" not in read_until(connection, b"\n:\n\n")


def test_a_slow_reader_stalls_nobody_and_loses_nothing(server):
    body = {"prompt": "Hello", "stream": True, "n": 8, "max_tokens": 100, "logit_bias": {"2": -100}, "logprobs": 5}
    wait_until(lambda: server.model.engine.stats().blocks_used == 0)
    steps = server.model.engine.stats().steps
    with server.open_request("/v1/completions", body) as slow:
        wait_until(lambda: server.model.engine.stats().steps == steps + 100)
        assert server.generate(grammar=saying("meanwhile"))["generated_text"] == "meanwhile"

        def held_back():
            return [each for each in list(server.server.server_state.connections) if each.flow.write_paused]

        # Not for a number of bytes: the kernel may still take some of them once the server has paused.
        (connection,) = wait_until(held_back)
        assert server.get("/health").status_code == 200
        assert connection.transport.get_write_buffer_size() < 70_000
        stream = read_until(slow, b"[DONE]")
    assert len(stream) > 250_000
    assert stream.count(b"data: {") == 8 * 100


def test_the_event_loop_does_not_wait_for_the_tokenizer(server, monkeypatch):
    entered, release, encode = threading.Event(), threading.Event(), Vocabulary.encode

    def slow_encode(self, text, add_special_tokens):
        if text == "long":
            entered.set()
            assert release.wait(PATIENCE)
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Vocabulary, "encode", slow_encode)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.generate, "long", max_new_tokens=1)
        assert entered.wait(PATIENCE)
        assert server.get("/health").status_code == 200
        assert server.generate(max_new_tokens=1)
        release.set()
        assert held.result()


def test_neighbours_change_nothing(server, stock):
    neighbours = [
        {"top_k": 0.01},
        {"frequency_penalty": 2, "repetition_penalty": 9, "watermark": True},
        {"grammar": {"type": "regex", "value": "[a-f]{20}"}, "temperature": 9000},
        {"num_beams": 3, "stop": ["never"]},
    ]
    with ThreadPoolExecutor(5) as pool, Gate(server.model) as gate:
        plain = pool.submit(server.generate, max_new_tokens=120)
        step_until(server, gate, 1, 0)
        bodies = [{"inputs": "the end", "parameters": each | {"max_new_tokens": 40}} for each in neighbours]
        others = [pool.submit(server.post, "/generate", json=body) for body in bodies]
        step_until(server, gate, 4, 0)
        gate.open()
        assert [other.result().status_code for other in others] == [422, 200, 200, 200]
        assert plain.result()["generated_text"] == stock_text(stock, "Hello", max_new_tokens=120)


@pytest.mark.parametrize("path", ["/generate_stream", "/v1/chat/completions"])
def test_a_failure_in_a_stream_is_an_event(server, path):
    with ThreadPoolExecutor(1) as pool, Gate(server.model) as gate:
        pending = pool.submit(server.post, path, json=LONG | CHAT | {"stream": True})
        gate.step()
        wait_until(lambda: gate.is_waiting)
        gate.error = RuntimeError("planted")
        gate.open()
        events = events_of(pending.result())
    assert sum(count for name, count in server.metrics().items() if name.startswith("tgi_batch_inference_fail")) > 0
    message = "Request failed during generation: RuntimeError: planted"
    if path == "/generate_stream":
        assert events[-1] == {"error": message, "error_type": "generation"}
    else:
        assert events[-2:] == [
            {"error": {"message": message, "http_status_code": 424}, "error_type": "generation"},
            "[DONE]",
        ]
    assert server.generate(max_new_tokens=1)


def test_a_dead_engine_is_unhealthy(server, monkeypatch):
    monkeypatch.setattr(server.model._paged_client, "fatal_error", RuntimeError("rank 1 has exited"))
    response = server.get("/health")
    assert (response.status_code, response.json()) == (503, {"error": "unhealthy", "error_type": "healthcheck"})
    assert server.post("/generate", json=LONG).status_code == 424
