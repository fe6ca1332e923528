"""What is refused, and how."""

import json
import logging

import pytest

from hf_paged.decoding.grammar import matching
from hf_paged.server.routes.posts import POSTS
from tests.server.byte_model import CONTEXT, byte_model, byte_tokenizer, saying
from tests.server.live import read_until, serving

MESSAGES = [{"role": "user", "content": "Hello"}]
JSON = {"content-type": "application/json"}
TOOL = {"type": "function", "function": {"name": "clock"}}


def assert_refused(response, mention, status=422, error_type="validation"):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error", "error_type"}
    assert response.json()["error_type"] == error_type
    assert mention in response.json()["error"]


def send(server, path, body):
    return server.post(path, content=body if isinstance(body, str | bytes) else json.dumps(body), headers=JSON)


_BAD_VALUES = {
    "max_new_tokens": [0, -1, 1.5, "3", True, 10**30, CONTEXT],
    "temperature": [0, -1, float("nan"), float("inf"), 1e39, "hot", 10**400],
    "top_k": [0, 0.01, 2**31],
    "top_p": [0, 1.0],
    "typical_p": [1.5],
    "repetition_penalty": [0, 1e-300],
    "frequency_penalty": [2.5],
    "seed": [-1, 2**64],
    "stop": ["bare", [""], [3], list("abcde")],
    "truncate": [0, CONTEXT],
    "best_of": [0, 2, 5],
    "num_beams": [0, 9],
    "top_n_tokens": [-1, 6],
    "details": [1, "true"],
    "adapter_id": ["some/adapter"],
    "grammar": [
        "a+",
        {"type": "ebnf", "value": "a"},
        {"type": "regex"},
        {"type": "regex", "value": 3},
        {"type": "regex", "value": "("},
        {"type": "json", "value": "{"},
        {"type": "json", "value": [1]},
        {"type": "json", "value": {"const": float("nan")}},
        {"type": "json", "value": {"enum": []}},
        {"type": "json", "value": {"$ref": "#"}},
        {"type": "json", "value": {"$ref": "#/nowhere"}},
        {"type": "json", "value": {"type": "array", "uniqueItems": True, "minItems": 2}},
        {"type": "json_schema", "value": {"name": "no schema"}},
    ],
}


@pytest.mark.parametrize("name", _BAD_VALUES)
def test_a_bad_parameter_is_named(server, name):
    for value in _BAD_VALUES[name]:
        for path in ("/generate", "/generate_stream"):
            assert_refused(send(server, path, {"inputs": "Hello", "parameters": {name: value}}), name)


@pytest.mark.parametrize(
    ("path", "parameters", "mention"),
    [
        ("/generate", {"best_of": 2, "do_sample": True, "seed": 1}, "`seed`"),
        ("/generate_stream", {"best_of": 2, "do_sample": True}, "when streaming"),
        ("/generate_stream", {"decoder_input_details": True}, "when streaming"),
        ("/generate", {"num_beams": 2, "best_of": 2, "do_sample": True}, "`best_of`"),
        ("/generate", {"num_beams": 2, "top_n_tokens": 1}, "`top_n_tokens`"),
    ],
)
def test_combinations(server, path, parameters, mention):
    assert_refused(send(server, path, {"inputs": "Hello", "parameters": parameters}), mention)


@pytest.mark.parametrize("path", POSTS)
def test_bodies_that_no_route_takes(server, path):
    for body in ("", "{", "[" * 100_000, '{"inputs": "\\ud800"}', b'{"inputs": "\xff"}', "9" * 5000):
        assert_refused(send(server, path, body), "not valid JSON")
    for body in ("[]", "null", "{}", '{"inputs": 1, "messages": 1, "prompt": 1}'):
        assert_refused(send(server, path, body), "Input validation error: ")
    assert_refused(server.post(path, data={"inputs": "a"}), "application/json", 415)


def test_prompt_lengths(server):
    assert_refused(send(server, "/generate", {"inputs": ""}), "`inputs`")
    assert_refused(send(server, "/generate", {"inputs": "x" * (CONTEXT - 1)}), f"Given: {CONTEXT}")
    assert_refused(send(server, "/v1/chat/completions", {"messages": MESSAGES * 3000}), "Given: more than")
    assert server.generate("x" * 20 * CONTEXT, truncate=5, max_new_tokens=1)
    assert server.generate("x" * (CONTEXT - 2), details=True)["details"]["generated_tokens"] == 1


def test_nulls_and_unknown_keys_are_ignored(server):
    nulls = dict.fromkeys(_BAD_VALUES) | {"max_new_tokens": 3, "watermark": False, "unheard_of": 1}
    assert server.generate(**nulls) == server.generate(max_new_tokens=3)


@pytest.mark.parametrize(
    ("body", "mention", "error_type"),
    [
        ({"messages": []}, "`messages`", "validation"),
        ({"messages": [{"content": "a"}]}, "`messages.0.role`", "validation"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "`messages.0.content.0", "validation"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role", "template_error"),
        ({"messages": MESSAGES, "n": 9}, "--max-n", "validation"),
        ({"messages": MESSAGES, "logit_bias": {"9999": 1}}, "token 9999", "validation"),
        ({"messages": MESSAGES, "logit_bias": dict.fromkeys(range(2000), "x")}, "at most 1024", "validation"),
        ({"messages": MESSAGES, "logit_bias": [0.5]}, "logit_bias", "validation"),
        ({"messages": MESSAGES, "response_format": {"type": "json_schema"}}, "response_format", "validation"),
        ({"messages": MESSAGES, "tool_choice": "required"}, "`tool_choice`", "tool_error"),
        ({"messages": MESSAGES, "tools": [TOOL], "tool_choice": "other"}, "`tool_choice`", "tool_error"),
        ({"messages": MESSAGES, "tools": [TOOL, TOOL]}, "same name", "tool_error"),
        ({"messages": MESSAGES, "tools": [TOOL], "functions": [TOOL["function"]]}, "combined", "tool_error"),
        ({"prompt": []}, "`prompt`", "validation"),
        ({"prompt": ["a", ""]}, "`prompt`", "validation"),
        ({"prompt": [5, 9999]}, "9999", "validation"),
        ({"prompt": "a", "n": 3, "best_of": 2}, "`best_of`", "validation"),
        ({"prompt": list("abcde")}, "Given: 5", "batch size exceeded"),
        ({"prompt": "a", "suffix": "b"}, "`suffix`", "suffix not supported"),
    ],
)
def test_openai_bodies(server, body, mention, error_type):
    assert_refused(send(server, "/invocations", body), mention, error_type=error_type)


def test_a_costly_grammar_is_refused_and_the_next_one_works(server):
    costly = {"type": "regex", "value": "a?" * 100_000}
    assert_refused(send(server, "/generate", {"inputs": "a", "parameters": {"grammar": costly}}), "too costly")
    assert server.generate(grammar=saying("still there"))["generated_text"] == "still there"


def test_a_grammar_that_turns_costly_fails_alone(server, monkeypatch):
    readings = iter([0.0] * 5 + [5.0])
    monkeypatch.setattr(matching, "thread_time", lambda: next(readings))
    *tokens, last = server.generate_stream(grammar=saying("abcdef"))
    assert [event["token"]["text"] for event in tokens] == ["a", "b"]
    assert (last["error_type"], "too costly" in last["error"]) == ("validation", True)
    assert server.generate(max_new_tokens=2)


def test_features_that_are_off():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    with serving(byte_model("opt"), tokenizer, disable_grammar_support=True) as server:
        body = {"inputs": "a", "parameters": {"grammar": saying("a")}}
        assert_refused(send(server, "/generate", body), "--disable-grammar-support")
        response = send(server, "/v1/chat/completions", {"messages": MESSAGES})
        assert_refused(response, "no chat template", error_type="template_error")


@pytest.fixture(scope="module")
def guarded():
    with serving(byte_model(), api_key="Sésame", payload_limit=1000, cors_allow_origin=["http://a.test"]) as server:
        yield server


KEY = "Bearer Sésame"
EVERY_BODY = {
    "inputs": "Hello",
    "parameters": {"max_new_tokens": 1},
    "prompt": "a",
    "messages": MESSAGES,
    "max_tokens": 1,
}


@pytest.mark.parametrize("path", POSTS)
def test_every_post_needs_the_key(guarded, path):
    for wrong in (None, "Bearer", "Bearer sésame", "Bearer Sésame2", "Basic Sésame", "Sésame"):
        response = guarded.post(path, json=EVERY_BODY, headers={"authorization": wrong.encode()} if wrong else {})
        assert_refused(response, "Bearer", 401, "unauthorized")
    assert guarded.post(path, json=EVERY_BODY, headers={"authorization": KEY.encode()}).status_code == 200


def test_status_routes_need_none(guarded):
    assert {guarded.get(path).status_code for path in ("/health", "/info", "/metrics", "/v1/models")} == {200}
    for origin, allowed in (("http://a.test", "http://a.test"), ("http://b.test", None)):
        assert guarded.get("/info", headers={"origin": origin}).headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(
    ("framing", "start"),
    [({"Content-Length": 1001}, b""), ({"Transfer-Encoding": "chunked"}, (b"1f5\r\n" + b" " * 501 + b"\r\n") * 2)],
    ids=["declared", "chunked"],
)
def test_a_large_body_is_refused_before_it_ends(guarded, framing, start):
    with guarded.open_request("/generate", start, framing | {"Authorization": KEY}) as connection:
        reply = read_until(connection, b'"error_type":"validation"}')
        assert reply.startswith(b"HTTP/1.1 413 ")
        assert connection.recv(1) == b""


def test_a_body_at_the_limit_passes(guarded):
    body = json.dumps({"inputs": "a"}).ljust(1000)
    assert guarded.post("/tokenize", content=body, headers=JSON | {"authorization": KEY.encode()}).status_code == 200


def test_prompts_and_keys_stay_out_of_the_log(guarded, caplog):
    caplog.set_level(logging.DEBUG, "hf_paged.server")

    def leak(*_):
        raise RuntimeError(body["inputs"])

    body = {"inputs": "my secret", "parameters": {"max_new_tokens": 1}}
    headers = {"authorization": KEY.encode()}
    guarded.post("/generate", json=body, headers=headers)
    guarded.post("/generate", json={"inputs": ["my secret"]}, headers=headers)
    with guarded.model.get_input_embeddings().register_forward_pre_hook(leak):
        assert_refused(guarded.post("/generate", json=body, headers=headers), "RuntimeError", 424, "generation")
    assert all(line in caplog.text for line in ("Finished", "Failed with 422", "failed with RuntimeError"))
    assert "secret" not in caplog.text
    assert "Sésame" not in caplog.text
