"""OpenAI's batch files. Its own library reads the answers."""

import json
from pathlib import Path

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.chat.templates import tool_tokenizer
from tests.server.byte_model import TOKENIZER, byte_model, stock_ids, stock_text

CHAT = [{"role": "user", "content": "Hello"}]
PROMPT = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "lamp", "description": "Switch it", "parameters": PARAMETERS}}]


def request(url="/v1/chat/completions", **body):
    start = {"model": "any"} | ({} if "prompt" in body else {"messages": CHAT})
    return {"custom_id": "mine", "method": "POST", "url": url, "body": start | body}


@pytest.fixture
def ask(generate, byte_checkpoint):
    def run(*rows, flags=(), model=byte_checkpoint):
        answers, _ = generate(*flags, rows=rows, model=model)
        assert [list(answer) for answer in answers] == [["id", "custom_id", "response", "error"]] * len(rows)
        assert {(each["custom_id"], each["response"]["status_code"], each["error"]) for each in answers} == {
            ("mine", 200, None)
        }
        bodies = [answer["response"]["body"] for answer in answers]
        return [
            (Completion if "text" in body["choices"][0] else ChatCompletion).model_validate(body) for body in bodies
        ]

    return run


def test_chats_and_completions_get_stocks_text(ask):
    stock = byte_model()
    whole = stock_text(stock, "Hello", max_new_tokens=8)
    stop = next(character for character in whole[1:] if character.isascii() and character != whole[0])
    chat, text, stopped = ask(
        request(max_tokens=2, max_completion_tokens=5, temperature=0, n=2),
        request("/v1/completions", prompt=TOKENIZER("Hello").input_ids),
        request("/v1/completions", prompt="Hello", stop=stop),
    )
    expected = stock_text(stock, PROMPT, max_new_tokens=5)
    assert [(each.index, each.message.content, each.finish_reason) for each in chat.choices] == [
        (index, expected, "length") for index in (0, 1)
    ]
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (len(PROMPT), 10)
    assert text.choices[0].text == whole
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (whole.partition(stop)[0], "stop")


def test_samples_biases_penalties_and_logprobs(ask):
    bias = {TOKENIZER.convert_tokens_to_ids("x"): 100, TOKENIZER.convert_tokens_to_ids("y"): 95}

    def adjust(input_ids, scores):
        counts = input_ids[0, len(PROMPT) :].bincount(minlength=scores.shape[1])
        scores[0, list(bias)] += torch.tensor(list(bias.values()))
        return scores - 2 * counts - (counts > 0) * 0.5

    sampled, biased, penalized, scored = ask(
        request(n=3, seed=1),
        request(logit_bias=bias),
        request(logit_bias=bias, frequency_penalty=2, presence_penalty=0.5),
        request(logprobs=True, top_logprobs=2, max_tokens=2),
    )
    assert len({choice.message.content for choice in sampled.choices}) == 3
    assert set(biased.choices[0].message.content) <= set("xy")
    stock = byte_model()
    expected = stock_text(stock, PROMPT, max_new_tokens=8, logits_processor=[adjust])
    assert penalized.choices[0].message.content == expected != biased.choices[0].message.content
    first, _ = scored.choices[0].logprobs.content
    best = stock(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).topk(2).values.tolist()
    assert [first.logprob, *(each.logprob for each in first.top_logprobs)] == pytest.approx([best[0], *best], abs=1e-4)
    assert first.token == TOKENIZER.decode(stock_ids(stock, PROMPT, max_new_tokens=1))


def test_tools_and_formats_have_their_effect(ask, tmp_path):
    tokenizer = tool_tokenizer("hermes")
    byte_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    schema = PARAMETERS | {"additionalProperties": False}
    offered, called, filled = ask(
        request(tools=TOOLS),
        request(tools=TOOLS, tool_choice=TOOLS[0], max_tokens=99, stop='"'),
        request(response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}, max_tokens=20),
        model=str(tmp_path / "model"),
    )
    shown = tokenizer.apply_chat_template(CHAT, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert offered.usage.prompt_tokens == len(shown) > filled.usage.prompt_tokens
    (call,) = called.choices[0].message.tool_calls
    assert (call.function.name, called.choices[0].finish_reason) == ("lamp", "tool_calls")
    for text in (call.function.arguments, filled.choices[0].message.content):
        assert json.loads(text) in ({"on": True}, {"on": False})


def test_a_model_that_declines_the_tools_answers_in_text(ask):
    """Its template shows no tools, so it chooses between a call and `no_tool`, and the bias decides that."""
    bias = {"logit_bias": {str(TOKENIZER.convert_tokens_to_ids("l")): -100}, "max_tokens": 30}
    declined, plain = ask(request(tools=TOOLS, **bias), request(**bias))
    assert (declined.choices, declined.usage) == (plain.choices, plain.usage)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (request("/v1/embeddings"), '"url" must be'),
        (request() | {"custom_id": None}, 'needs a "custom_id"'),
        (request() | {"body": "Hello"}, '"body" must be'),
        (request(messages="Hello"), '"messages" must be a list'),
        (request(max_tokens=0), '"max_tokens" must be an integer of at least 1'),
        (request(presence_penalty=3), "from -2 to 2"),
        (request(logit_bias={"99999": 1}), "names token 99999"),
        (request(tools=TOOLS, tool_choice="other"), "not among the `tools`"),
        (request("/v1/completions", prompt=["a", "b"]), "its own row"),
        (request("/v1/completions", prompt=[1, 99999]), "99999"),
    ],
)
def test_a_bad_request_is_named_before_any_is_answered(refusal, byte_checkpoint, row, reason):
    err = refusal(rows=[request("/v1/completions", prompt=[1, 5]), row], model=byte_checkpoint)
    assert "line 2: " in err
    assert reason in err


def test_a_field_with_no_effect_is_pointed_out(generate):
    _, err = generate(rows=[request(stream=False, user="me", modalities=["audio"])])
    assert err.count("warning") == 1
    assert '"modalities" has no effect' in err
    assert '"top_logprobs" has no effect' in generate(rows=[request(top_logprobs=2)])[1]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_resuming_knows_a_request_by_its_body(generate, refusal, name):
    rows = [request(max_tokens=1), request(max_tokens=2)]
    generate("--output", name, rows=rows[:1])
    before = Path(name).read_bytes()
    assert "is not the answer to in.jsonl, line 1" in refusal("--output", name, "--resume", rows=rows[::-1])
    assert Path(name).read_bytes() == before
    assert "1 prompt," in generate("--output", name, "--resume", rows=rows)[1]
