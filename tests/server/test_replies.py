"""The fields of the OpenAI routes' replies, as OpenAI's client and lm-eval read them."""

import openai
import pytest
import torch

from tests.server.byte_model import TOKENIZER, byte_model, byte_tokenizer, events_of
from tests.server.live import serving
from tests.server.scripts import play

MESSAGES = [{"role": "user", "content": "Hello"}]


def test_a_stream_adds_up_in_openais_accumulator(server, monkeypatch):
    play(monkeypatch, TOKENIZER, "o很k</s>")
    settings = {"model": "any", "messages": MESSAGES, "n": 2, "seed": 0, "logprobs": True, "top_logprobs": 2}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        whole = client.chat.completions.create(**settings)
        with client.chat.completions.stream(stream_options={"include_usage": True}, **settings) as stream:
            joined = stream.get_final_completion()
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert joined.usage == whole.usage
    for choice in (*whole.choices, *joined.choices):
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "o很k", "stop")
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "o很k"
        assert [entry.top_logprobs[0].bytes for entry in entries] == [entry.bytes for entry in entries]
    assert [choice.index for choice in joined.choices] == [0, 1]


@pytest.mark.parametrize("prompt", ["很a", TOKENIZER.encode("很a", add_special_tokens=False)], ids=["text", "ids"])
@pytest.mark.parametrize("stream", [False, True])
def test_offsets_follow_the_text(server, monkeypatch, prompt, stream):
    play(monkeypatch, TOKENIZER, "oék</s>")
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "stop": "oh", "stream": stream, "add_special_tokens": False}
    response = server.post("/v1/completions", json=body)
    choices = [each["choices"][0] for each in (events_of(response)[:-1] if stream else [response.json()])]
    tokens, offsets = ([x for each in choices for x in each["logprobs"][key]] for key in ("tokens", "text_offset"))
    assert "".join(choice["text"] for choice in choices) == "很aoék"
    assert tokens[2:6] == ["bytes:\\x88", "a", "o", "bytes:\\xc3"]
    assert offsets == [0, 0, 0, 1, 2, 3, 3, 4, 5]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_stock(server, stock, max_tokens):
    token_ids = TOKENIZER.encode("abc" * 12)
    token_ids += stock.generate(torch.tensor([token_ids]), max_new_tokens=2)[0, -2:].tolist()
    with torch.no_grad():
        rows = stock(torch.tensor([token_ids[:-1]])).logits[0].log_softmax(-1)
    reply = server.ok("/v1/completions", prompt=token_ids, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    (choice,) = reply["choices"]
    logprobs, tops = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
    assert (logprobs[0], tops[0], len(tops)) == (None, None, len(token_ids) + max_tokens)
    logprobs, best = logprobs[1 : len(token_ids)], [max(top.values()) for top in tops[1 : len(token_ids)]]
    assert logprobs == pytest.approx(rows[range(len(rows)), token_ids[1:]].tolist(), abs=1e-4)
    assert best == pytest.approx(rows.amax(-1).tolist(), abs=1e-4)
    is_greedy = [own == top for own, top in zip(logprobs, best, strict=True)]  # lm-eval's test is this exact.
    assert is_greedy == (rows.argmax(-1) == torch.tensor(token_ids[1:])).tolist()
    assert is_greedy[-1]
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", max_tokens)


def test_no_tokens_at_all(server):
    *chunks, _ = events_of(
        server.post("/v1/completions", json={"prompt": "a", "max_tokens": 0, "n": 2, "stream": True})
    )
    assert [(each["choices"][0]["text"], each["choices"][0]["finish_reason"]) for each in chunks] == [
        ("", "length")
    ] * 2
    (choice,) = server.ok("/v1/chat/completions", messages=MESSAGES, max_completion_tokens=0, max_tokens=5)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")


def test_an_end_that_is_not_special_leaves_no_text(monkeypatch):
    tokenizer, model = byte_tokenizer(), byte_model()
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("END.")
    play(monkeypatch, tokenizer, "{}END.")
    with serving(model, tokenizer) as server:
        for form in ({"type": "text"}, {"type": "json_object"}):
            (choice,) = server.ok("/v1/chat/completions", messages=MESSAGES, response_format=form)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == ("{}", "stop")
        *_, last = server.generate_stream()
    assert (last["generated_text"], last["token"]["text"], last["token"]["special"]) == ("{}", "END.", True)


def test_truncation_keeps_bos_as_the_tokenizer_does(server):
    tokenizer = byte_tokenizer()
    tokenizer.truncation_side = "left"
    for text, count in (("abcdefgh", 4), ("abcdefgh", 9), ("Hello world é" * 4000, 30)):
        prefill = server.generate(text, truncate=count, max_new_tokens=1, decoder_input_details=True)["details"][
            "prefill"
        ]
        assert [token["id"] for token in prefill] == tokenizer.encode(text, truncation=True, max_length=count)
