"""No field of OpenAI's or of vLLM's is ignored in silence."""

import json

import pytest
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params

from hf_paged.server.routes.chat_bodies import ChatBody
from hf_paged.server.routes.openai_bodies import CompletionBody
from hf_paged.server.routes.refused_fields import _REFUSED
from tests.server.byte_model import TOKENIZER, saying, stock_ids, stock_text
from tests.server.scripts import play
from tests.server.test_bad_input import MESSAGES, assert_refused
from tests.tiny import stock_rows

WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}


def texts(server, **body):
    reply = server.ok("/v1/completions", **{"prompt": "Hello", "max_tokens": 8} | body)
    return [choice["text"] for choice in reply["choices"]]


def test_each_of_openais_fields_has_a_fate():
    for params, body in ((chat_params, ChatBody), (completion_params, CompletionBody)):
        left = params.CompletionCreateParamsBase.__annotations__.keys() - body.model_fields.keys() - _REFUSED.keys()
        assert {name for name in left if not name.startswith("prompt_cache_")} <= WITHOUT_EFFECT


@pytest.mark.parametrize("field", [{"top_k": 1}, {"min_p": 1}])
def test_filters_that_leave_one_token(server, stock, field):
    greedy = [stock_text(stock, "Hello", max_new_tokens=8)]
    assert texts(server, temperature=5, seed=0, **field) == greedy != texts(server, temperature=5, seed=0)


def test_beams(server, stock):
    settings = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5, "max_new_tokens": 8}
    expected = TOKENIZER.batch_decode(
        stock_rows(stock, TOKENIZER.encode("Hello"), **settings), skip_special_tokens=True
    )
    assert texts(server, use_beam_search=True, n=2, best_of=3, length_penalty=0.5) == expected
    assert texts(server, use_beam_search=True, n=3, guided_choice=["a", "b"])[0] in "ab"
    assert server.generate(num_beams=2, grammar=saying("a b"))["generated_text"] == "a b"


def test_where_an_answer_ends(server, monkeypatch):
    play(monkeypatch, TOKENIZER, "ab</s>cd")
    b = TOKENIZER.convert_tokens_to_ids("b")
    assert texts(server) == ["ab"]
    assert texts(server, ignore_eos=True, max_tokens=5) == ["abcd"]
    assert texts(server, min_tokens=5, max_tokens=5)[0].endswith("cd")
    assert texts(server, min_tokens=2) == ["ab"]
    assert texts(server, stop_token_ids=[b]) == ["a"]
    assert texts(server, stop_token_ids=[b], guided_regex="abc") == ["a"]
    assert texts(server, stop="a", include_stop_str_in_output=True) == ["a"]
    assert texts(server, max_completion_tokens=1) == ["a"]


def test_what_a_prompt_becomes(server, stock):
    expected = "<s>gh" + TOKENIZER.decode(stock_ids(stock, "gh", max_new_tokens=8), skip_special_tokens=True)
    assert texts(server, prompt="abcdefgh", truncate_prompt_tokens=3, temperature=0, echo=True) == [expected]
    assert texts(server, prompt="x" * 2000, truncate_prompt_tokens=-1)
    assert server.ok("/chat_tokenize", messages=MESSAGES, add_generation_prompt=False)["templated_text"].endswith(
        "</s>"
    )


@pytest.mark.parametrize(
    "field",
    [
        {"guided_json": json.dumps({"const": 7})},
        {"guided_regex": "7"},
        {"guided_choice": ["7"]},
        {"structured_outputs": {"json": {"const": 7}}},
        {"response_format": saying("7")},
        {"response_format": {"type": "json_object", "schema": {"const": 7}}},
        {"response_format": {"type": "json_schema", "schema": {"const": 7}}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_constraints(server, field):
    assert texts(server, **field) == ["7"]
    assert server.ok("/v1/chat/completions", messages=MESSAGES, **field)["choices"][0]["message"]["content"] == "7"


def test_the_rest_is_refused_by_name(server):
    others = {
        "echo": True,
        "best_of": 2,
        "reasoning_effort": "high",
        "documents": [{"text": "a"}],
        "min_tokens": 9,
        "stop_token_ids": [9999],
        "structured_outputs": {"grammar": "a"},
        "stream_options": {"continuous_usage_stats": True},
    }
    for name, value in (dict.fromkeys(_REFUSED, "something") | others).items():
        body = {"messages": MESSAGES, "max_tokens": 2, "stream": True, name: value}
        assert_refused(server.post("/v1/chat/completions", json=body), f"`{name}")
    for pair in ({"guided_choice": ["a"]}, {"ignore_eos": True}):
        body = {"prompt": "a", "guided_regex": "a"} | pair
        assert_refused(server.post("/v1/completions", json=body), f"`{next(iter(pair))}`")


def test_what_asks_for_nothing_is_accepted(server):
    defaults = {name: harmless[0] if harmless else None for name, (harmless, _) in _REFUSED.items()}
    defaults |= dict.fromkeys(WITHOUT_EFFECT, "x") | {"top_k": -1, "reasoning_effort": "medium", "functions": []}
    body = {"messages": MESSAGES, "max_tokens": 4, "seed": 0}
    replies = [server.ok("/v1/chat/completions", **body | extra)["choices"] for extra in (defaults, {})]
    assert replies[0] == replies[1]
