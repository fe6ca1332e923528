"""The OpenAI routes, through OpenAI's client."""

import json

import openai
import pytest
import torch

from tests.server.byte_model import (
    CONTEXT,
    TOKENIZER,
    byte_model,
    byte_tokenizer,
    events_of,
    saying,
    stock_ids,
    stock_text,
)
from tests.server.live import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Their word for /v1/completions.

MESSAGES = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
CHAT_PROMPT = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
UNITS = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": UNITS}},
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(client, **settings):
    """The whole reply, having checked that a stream adds up to the same."""
    settings = {"model": "any", "messages": MESSAGES, "max_tokens": 60, "seed": 0} | settings
    reply = client.chat.completions.create(**settings)
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **settings)
    assert (last.choices, last.usage) == ([], reply.usage)
    for choice in reply.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == (choice.message.content or "")
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        parts = [call.function for each in own for call in each.delta.tool_calls or ()]
        joined = "".join(part.name or "" for part in parts), "".join(part.arguments for part in parts)
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        assert calls == ([joined] if parts else [])
        if choice.logprobs:
            streamed = [entry.token for each in own for entry in each.logprobs.content]
            assert streamed == [entry.token for entry in choice.logprobs.content]
    return reply


def complete(client, **settings):
    settings = {"model": "any", "prompt": "Hello", "max_tokens": 8, "seed": 0} | settings
    reply = client.completions.create(**settings)
    chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **settings)]
    assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
    for choice in reply.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason
    return reply


def bias(value, *tokens):
    return {str(TOKENIZER.convert_tokens_to_ids(token)): value for token in tokens}


@pytest.mark.parametrize("settings", [{"temperature": 0, "top_p": 0.9}, {"temperature": 0, "top_p": 1}, {"top_p": 0}])
def test_greedy_chat_equals_stock(client, stock, settings):
    reply = chat(client, max_completion_tokens=11, **settings)
    assert reply.choices[0].message.content == stock_text(stock, CHAT_PROMPT, max_new_tokens=11)
    assert (reply.choices[0].finish_reason, reply.model, reply.object) == ("length", "any", "chat.completion")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(CHAT_PROMPT), 11)


def test_several_prompts_as_text_or_ids(client, stock):
    prompts = ["Hello", "the end", "é"]
    expected = [stock_text(stock, prompt, max_new_tokens=8) for prompt in prompts for _ in range(2)]
    ids = [TOKENIZER(prompt).input_ids for prompt in prompts]
    for given in (prompts, ids):
        reply = complete(client, prompt=given, temperature=0, n=2)
        assert [choice.text for choice in reply.choices] == expected
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 48)
    assert complete(client, prompt=ids[0], temperature=0).choices[0].text == expected[0]


def test_n_samples_differ_and_stop_by_themselves(client):
    stop = ["a", "e"]
    reply = chat(client, n=4, seed=-5, stop=stop, logit_bias=bias(100, *"abcdefgh"))
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(map(len, texts))) > 1
    assert not set("".join(texts)) - set("bcdfgh")
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    assert reply.usage.completion_tokens == sum(len(text) + 1 for text in texts)


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "reason"),
    [
        ("o wo", 9, "Hell", "stop"),
        (["world then", " end"], 9, "Hello world the", "stop"),  # A false start is given back.
        ("world then", 3, "Hello world the", "length"),
        ("end of it", 9, "Hello world the end", "stop"),
    ],
)
def test_stop_strings_are_left_out(client, stop, max_tokens, text, reason):
    (choice,) = chat(client, stop=stop, max_tokens=max_tokens, response_format=saying("Hello world the end")).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_a_special_token_can_be_a_stop_string(client):
    assert complete(client, logit_bias=bias(100, "<s>")).usage.completion_tokens == 8
    assert complete(client, logit_bias=bias(100, "<s>"), stop="<s>").usage.completion_tokens == 1


def test_penalties_count_new_tokens(client, stock):
    def penalize(input_ids, scores):
        new = input_ids[0, len(CHAT_PROMPT) :].tolist()
        for token_id in set(new):
            scores[0, token_id] -= 0.3 * new.count(token_id) - 2
        return scores

    expected = stock_text(stock, CHAT_PROMPT, max_new_tokens=30, logits_processor=[penalize])
    assert expected != stock_text(stock, CHAT_PROMPT, max_new_tokens=30)
    reply = chat(client, temperature=0, max_tokens=30, frequency_penalty=0.3, presence_penalty=-2)
    assert reply.choices[0].message.content == expected


def test_logprobs_and_echo(client, stock):
    token_ids = CHAT_PROMPT + stock_ids(stock, CHAT_PROMPT, max_new_tokens=3)
    with torch.no_grad():
        rows = stock(torch.tensor([token_ids[:-1]])).logits[0].log_softmax(-1)
    expected = rows[range(len(rows)), token_ids[1:]].tolist()
    entries = chat(client, temperature=0, max_tokens=3, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected[-3:], abs=1e-4)
    assert [top.logprob for top in entries[-1].top_logprobs] == pytest.approx(rows[-1].topk(2)[0].tolist(), abs=1e-4)
    assert chat(client, max_tokens=1, logprobs=False, top_logprobs=2).choices[0].logprobs is None
    (choice,) = complete(client, prompt=CHAT_PROMPT, temperature=0, max_tokens=3, logprobs=1, echo=True).choices
    assert choice.text.startswith("<s>[system]Be brief</s>")
    assert choice.logprobs.token_logprobs == [None, *(pytest.approx(value, abs=1e-4) for value in expected)]


def test_best_of_keeps_the_likeliest(client):
    settings = {"model": "any", "prompt": "Hello", "max_tokens": 4, "seed": 3, "logprobs": 0}
    samples = client.completions.create(n=4, **settings).choices
    ranked = sorted(samples, key=lambda choice: -sum(choice.logprobs.token_logprobs) / len(choice.logprobs.tokens))
    assert ranked[:2] != samples[:2]
    best = client.completions.create(n=2, best_of=4, **settings).choices
    assert [choice.text for choice in best] == [choice.text for choice in ranked[:2]]


def test_streams_end_with_done(server):
    for path, body in (("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", {"messages": MESSAGES})):
        *chunks, last = events_of(server.post(path, json=body | {"stream": True, "max_tokens": 2, "model": "tgi"}))
        assert last == "[DONE]"
        assert {chunk["model"] for chunk in chunks} == {"tiny"}


CLOSED = UNITS | {"additionalProperties": False}


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "units", "schema": CLOSED, "strict": True}},
        {"type": "json_schema", "value": {"schema": CLOSED}},
        {"type": "json_object", "value": CLOSED},
        {"type": "json", "value": json.dumps(CLOSED)},
    ],
)
def test_response_formats(client, response_format):
    for choice in chat(client, response_format=response_format, n=3).choices:
        assert json.loads(choice.message.content) in ({"unit": "C"}, {"unit": "F"})


def test_json_object_needs_no_schema(client):
    reply = chat(client, response_format={"type": "json_object"}, logit_bias=bias(100, "}"))
    assert reply.choices[0].message.content == "{}"


@pytest.mark.parametrize("choice", ["weather", {"type": "function", "function": {"name": "weather"}}])
def test_a_named_tool(client, choice):
    (answer,) = chat(client, tools=TOOLS, tool_choice=choice, logprobs=True).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments) in ({"unit": "C"}, {"unit": "F"})


@pytest.mark.parametrize(
    ("choice", "expected"), [("required", {"weather", "clock"}), ("auto", {"weather", "clock", None}), ("none", {None})]
)
def test_the_model_chooses_a_tool_or_text(client, choice, expected):
    answers = chat(client, tools=TOOLS, tool_choice=choice, n=8, temperature=100, seed=2).choices
    calls = [answer.message.tool_calls and answer.message.tool_calls[0].function for answer in answers]
    assert {call and call.name for call in calls} == expected
    for answer, call in zip(answers, calls, strict=True):
        if call:
            assert set(json.loads(call.arguments)) == ({"unit"} if call.name == "weather" else set())
        else:
            assert answer.message.content
            assert "no_tool" not in answer.message.content


def test_a_call_that_is_cut_short_says_so(client):
    (choice,) = chat(client, tools=TOOLS, tool_choice="weather", max_tokens=38).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"uni')


def test_tools_and_past_calls_reach_the_prompt(server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"unit": "C"}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "7"},
    ]
    text = server.ok("/chat_tokenize", messages=messages, tools=TOOLS)["templated_text"]
    assert '[assistant]{"name": "weather", "arguments": {"unit": "C"}}</s>[tool]7\n\nFunctions: ' in text
    assert "Tells it" in text

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{{ tools[0].function.name }}:{{ messages[0].tool_calls[0].function.arguments.unit }}:{{ messages[1].content }}"
    )
    with serving(byte_model(), tokenizer) as own:
        text = own.ok("/chat_tokenize", messages=messages, tools=TOOLS, tool_prompt="Go")["templated_text"]
    assert text == "weather:C:7\n\nGo"


@pytest.mark.parametrize("stream", [False, True])
def test_errors_keep_their_status(client, stream):
    with pytest.raises(openai.UnprocessableEntityError) as raised:
        client.chat.completions.create(model="any", messages=MESSAGES, max_tokens=2000, stream=stream)
    assert f"`max_tokens` must be <= {CONTEXT}" in raised.value.body
