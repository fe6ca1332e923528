"""Tool calls in a template's own way, through OpenAI's client."""

import json
from contextlib import contextmanager
from pathlib import Path

import openai
import pydantic
import pytest

from tests.chat.templates import TOOLS, tool_tokenizer
from tests.chat.test_chat import CALLS, CLOCK, QUESTION, SCRIPTS, STRICT
from tests.server.byte_model import byte_model
from tests.server.live import serving
from tests.server.scripts import play


@contextmanager
def client_for(family):
    tokenizer = tool_tokenizer(family)
    with (
        serving(byte_model(vocab_size=len(tokenizer), max_position_embeddings=2048), tokenizer) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        client.tokenizer = tokenizer
        yield client


@pytest.fixture(scope="module")
def client():
    with client_for("mistral") as client:  # Its marker is a special token, and it takes only short ids.
        yield client


def accumulated(client, **settings):
    with client.chat.completions.stream(model="any", **settings) as stream:
        return stream.get_final_completion()


def streamed_message(client, **settings):
    """The client's accumulator alone, which unlike `stream` takes tools that are not strict."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="any", stream=True, **settings):
        state.handle_chunk(chunk)
    return state.get_final_completion().choices


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


@pytest.mark.parametrize(
    ("is_stream", "settings"),
    [(False, {}), (True, {}), (True, {"tools": STRICT}), (False, {"tool_choice": "required"})],
)
def test_a_round_trip(client, monkeypatch, is_stream, settings):
    def ask(messages, **settings):
        settings = {"messages": messages, "tools": TOOLS, "temperature": 0} | settings
        if is_stream:
            return streamed_message(client, **settings)[0]
        return client.chat.completions.create(model="any", **settings).choices[0]

    play(monkeypatch, client.tokenizer, f"{SCRIPTS['mistral']}</s>", "Sunny</s>")
    first = ask(QUESTION, **settings)
    assert (calls_in(first.message), first.finish_reason) == (CALLS, "tool_calls")
    assert (first.message.role, first.message.content) == ("assistant", None)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in first.message.tool_calls]
    last = ask([*QUESTION, first.message, *results])
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("Sunny", None, "stop")


class Files(pydantic.BaseModel):
    tags: set[int]
    place: Path


def test_pydantic_classes_as_tools_and_as_the_format(client, monkeypatch):
    text, expected = '{"tags": [1, 1], "place": "/a"}', Files(tags={1}, place="/a")
    settings = {"messages": QUESTION, "tools": [openai.pydantic_function_tool(Files)], "response_format": Files}
    play(monkeypatch, client.tokenizer, f'[TOOL_CALLS][{{"name": "Files", "arguments": {text}}}]</s>', f"{text}</s>")
    for choice in accumulated(client, n=2, **settings).choices:
        assert [call.function.parsed_arguments for call in choice.message.tool_calls] == [expected]
    assert client.chat.completions.parse(model="any", **settings).choices[0].message.parsed == expected


def test_the_older_functions(client, monkeypatch):
    play(monkeypatch, client.tokenizer, f"[TOOL_CALLS][{CLOCK}]</s>")
    functions = [tool["function"] for tool in TOOLS]
    (choice,) = streamed_message(client, messages=QUESTION, functions=functions, function_call={"name": "clock"})
    assert (choice.message.function_call.name, choice.message.function_call.arguments) == ("clock", "{}")
    assert choice.finish_reason == "function_call"


def test_a_template_without_tools_declines_and_then_keeps_the_format(monkeypatch):
    with client_for(None) as client:
        play(monkeypatch, client.tokenizer, '{"name": "no_tool"}</s>', "Not JSON{}</s>")
        settings = {"tools": TOOLS, "response_format": {"type": "regex", "value": "[0-9]{3}"}, "logprobs": True}
        (choice,) = streamed_message(client, messages=QUESTION, **settings)
    assert choice.message.content.isdecimal()
    assert "".join(entry.token for entry in choice.logprobs.content) == f"{choice.message.content}</s>"
