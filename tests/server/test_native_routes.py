"""TGI's own routes, on the wire and through `huggingface_hub`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.server.byte_model import CONTEXT, TOKENIZER, events_of, saying, stock_ids, stock_text

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def hub(server):
    return InferenceClient(server.url, token="a token that the server did not ask for")


def test_concurrent_greedy_answers_equal_stocks(hub, stock):
    prompts = [f"{'Hello world, ' * number}the end {number}" for number in range(12)]

    def ask(number):
        settings = {"max_new_tokens": 10 + number, "details": True}
        if number % 2:
            *_, last = events = list(hub.text_generation(prompts[number], stream=True, **settings))
            return [event.token.id for event in events], last.generated_text
        reply = hub.text_generation(prompts[number], **settings)
        return [token.id for token in reply.details.tokens], reply.generated_text

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(ask, range(12)))
    for number, (prompt, (token_ids, text)) in enumerate(zip(prompts, answers, strict=True)):
        assert token_ids == stock_ids(stock, prompt, max_new_tokens=10 + number)
        assert text == prompt + TOKENIZER.decode(token_ids, skip_special_tokens=True)


def test_hub_chat(hub, stock):
    prompt = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = stock_text(stock, prompt, max_new_tokens=9)
    settings = {"max_tokens": 9, "temperature": 0}
    assert hub.chat_completion(MESSAGES, **settings).choices[0].message.content == expected
    chunks = hub.chat_completion(MESSAGES, stream=True, **settings)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_hub_raises_its_own_validation_error(hub, stream):
    with pytest.raises(ValidationError, match=f"must be <= {CONTEXT}"):
        list(hub.text_generation("Hello", max_new_tokens=CONTEXT, stream=stream))


def test_hub_reads_a_line_separator(hub):
    assert "".join(hub.text_generation("Hello", grammar=saying("a\u2028b"), stream=True)) == "a\u2028b</s>"


def test_shapes_and_full_text_by_route(server):
    body = {"inputs": "Hello", "parameters": {"grammar": saying(" world")}}
    assert server.ok("/", **body) == server.ok("/invocations", **body) == [{"generated_text": "Hello world"}]
    assert server.ok("/generate", **body) == {"generated_text": " world"}
    assert events_of(server.post("/", json=body | {"stream": True}))[-1]["generated_text"] == "Hello world"
    assert server.generate(grammar=saying(" world"), return_full_text=True) == {"generated_text": "Hello world"}
    body["parameters"]["return_full_text"] = False
    assert server.ok("/", **body) == [{"generated_text": " world"}]


def test_invocations_takes_the_openai_bodies(server):
    assert server.ok("/invocations", messages=MESSAGES, max_tokens=1)["object"] == "chat.completion"
    assert server.ok("/invocations", prompt="Hello", max_tokens=1)["object"] == "text_completion"


def test_stream_events(server):
    world = TOKENIZER.convert_tokens_to_ids("Ġworld")
    assert server.generate_stream(grammar=saying(" world"), details=True) == [
        {
            "index": 1,
            "token": {"id": world, "text": " world", "logprob": pytest.approx(0, abs=1e-6), "special": False},
            "generated_text": None,
            "details": None,
        },
        {
            "index": 2,
            "token": {"id": 2, "text": "</s>", "logprob": pytest.approx(0, abs=1e-6), "special": True},
            "generated_text": " world",
            "details": {"finish_reason": "eos_token", "generated_tokens": 2, "seed": None, "input_length": 2},
        },
    ]


def test_headers(server):
    body = {"inputs": "Hello wörld", "parameters": {"max_new_tokens": 3}}
    headers = server.post("/generate", json=body).headers
    assert headers["x-compute-characters"] == "11"
    assert int(headers["x-prompt-tokens"]) == len(TOKENIZER(body["inputs"]).input_ids)
    assert headers["x-generated-tokens"] == "3"
    parts = [int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference")]
    assert 0 <= int(headers["x-total-time"]) - sum(parts) <= 3  # Each is rounded down.
    assert float(headers["x-compute-time"]) > 0
    assert int(headers["x-time-per-token"]) <= parts[2]
    streamed = server.post("/generate_stream", json=body).headers
    assert (streamed["x-accel-buffering"], streamed["cache-control"]) == ("no", "no-cache")
    assert streamed["x-compute-type"] == headers["x-compute-type"] == "cpu+optimized"


def test_tokenize_counts_bytes(server):
    tokens = server.ok("/tokenize", inputs="é world")
    assert [token["id"] for token in tokens] == TOKENIZER("é world").input_ids
    spans = [(token["text"], token["start"], token["stop"]) for token in tokens]
    assert spans == [("", 0, 0), ("é", 0, 2), ("é", 0, 2), (" world", 2, 8)]
    assert len(server.ok("/tokenize", inputs="x" * 2 * CONTEXT)) == 2 * CONTEXT + 1


def test_chat_tokenize(server):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    reply = server.ok("/chat_tokenize", messages=[{"role": "user", "content": parts}])
    assert reply["templated_text"] == "<s>[user]Hello</s>[assistant]"
    assert [token["id"] for token in reply["tokenize_response"]].count(1) == 1
    continued = server.ok("/chat_tokenize", messages=[*MESSAGES, {"role": "assistant", "content": "Well"}])
    assert continued["templated_text"] == "<s>[user]Hello</s>[assistant]Well"


def test_status_routes(server, hub):
    for path in ("/", "/health", "/ping"):
        assert (server.get(path).status_code, server.get(path).text) == (200, "")
    info = server.get("/info").json()
    assert (info["model_id"], info["max_total_tokens"], info["max_input_tokens"]) == ("tiny", CONTEXT, CONTEXT - 1)
    assert (info["max_best_of"], info["max_concurrent_requests"]) == (4, 128)
    assert server.get("/v1/models").json()["data"] == [
        {"id": "tiny", "object": "model", "created": 0, "owned_by": "tiny"}
    ]
    assert "/api-doc/openapi.json" in server.get("/docs").text
    schema = server.get("/api-doc/openapi.json").json()
    assert "best_of" in schema["components"]["schemas"]["Parameters"]["properties"]
    assert set(re.findall(r"#/components/schemas/(\w+)", str(schema))) <= schema["components"]["schemas"].keys()
    assert server.get("/nowhere").json().keys() == server.get("/generate").json().keys() == {"error", "error_type"}


def test_metrics_have_tgis_names(server):
    prompt = "The metrics test says this, and says it twice."
    before = server.metrics()
    for _ in range(2):
        server.generate(prompt, max_new_tokens=3)
    server.post("/generate", json={"inputs": ""})
    after = server.metrics()
    expected = {
        "tgi_request_count": 3,
        "tgi_request_success": 2,
        'tgi_request_failure{err="validation"}': 1,
        "tgi_request_duration_count": 2,
        "tgi_request_mean_time_per_token_duration_count": 2,
        "tgi_request_generated_tokens_sum": 6,
        "tgi_request_max_new_tokens_sum": 6,
        "tgi_request_input_length_sum": 2 * len(TOKENIZER(prompt).input_ids),
        'tgi_batch_inference_count{method="decode"}': 6,
        'tgi_batch_inference_count{method="prefill"}': 2,
        'tgi_batch_inference_duration_count{method="prefill"}': 2,
        'tgi_batch_forward_duration_count{method="decode"}': 4,
        "tgi_batch_next_size_sum": 2,
        "tgi_request_skipped_tokens_count": 2,
        "hf_paged_prefix_hit_tokens_total": 32,
        "hf_paged_preemptions_total": 0,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["tgi_batch_max_total_tokens"] == 16 * after["hf_paged_cache_blocks"] > 0
    assert "# TYPE tgi_request_count counter" in server.get("/metrics").text


def test_cors(server):
    asking = {"origin": "http://a.test", "access-control-request-method": "POST"}
    assert server.options("/generate", headers=asking).headers["access-control-allow-origin"] == "*"
