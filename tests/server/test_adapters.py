"""LoRA adapters that each request chooses."""

from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest

from hf_paged.cli.parsing import UserError
from hf_paged.server import create_app
from tests.server.byte_model import TOKENIZER, byte_model, stock_text
from tests.server.live import Gate, serving
from tests.server.lora import save_adapters, with_adapters
from tests.server.test_bad_input import MESSAGES, assert_refused
from tests.server.test_load import step_until

NAMES = ("org/sql-v1.5", "chat")
PROMPT = "Hello, this prompt fills more than two blocks of the cache"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_adapters(tmp_path_factory.mktemp("adapters"), *NAMES)


@pytest.fixture(scope="module")
def server(saved):
    model = byte_model()
    with serving(model, model_id="tiny", **with_adapters(model, saved[0])) as server:
        yield server


def test_a_mix_shares_a_batch_and_no_prefix(server, saved, stock):
    stocks, engine = {None: stock, **saved[1]}, server.model.engine
    expected = {name: stock_text(model, PROMPT, max_new_tokens=12) for name, model in stocks.items()}
    assert len(set(expected.values())) == 3
    with ThreadPoolExecutor(3) as pool, Gate(server.model) as gate:
        replies = {name: pool.submit(server.generate, PROMPT, adapter_id=name, max_new_tokens=12) for name in stocks}
        step_until(server, gate, 3, 0)
    assert {name: reply.result()["generated_text"] for name, reply in replies.items()} == expected
    assert (engine.stats().prefix_hit_tokens, engine.stats().fallbacks) == (0, 0)
    for model, name in ((NAMES[0], NAMES[0]), ("tiny", None), ("tgi", None), ("dummy", None), (None, None)):
        reply = server.ok("/v1/completions", model=model, prompt=PROMPT, max_tokens=12, temperature=0)
        assert (reply["choices"][0]["text"], reply["model"]) == (expected[name], name or "tiny")
    assert engine.stats().prefix_hit_tokens > 0


def test_openais_client_lists_and_chooses_them(server, saved):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        assert [model.id for model in client.models.list()] == ["tiny", *NAMES]
        assert [client.models.retrieve(name).id for name in ("tiny", *NAMES)] == ["tiny", *NAMES]
        reply = client.chat.completions.create(model="chat", messages=MESSAGES, max_tokens=8, temperature=0)
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("other")
    prompt = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert reply.choices[0].message.content == stock_text(saved[1]["chat"], prompt, max_new_tokens=8)


def test_an_unknown_one_is_refused(server):
    assert_refused(server.post("/generate", json={"inputs": "a", "parameters": {"adapter_id": "x"}}), NAMES[0])
    for body in ({"prompt": "a"}, {"messages": MESSAGES, "stream": True}):
        assert_refused(server.post("/invocations", json=body | {"model": "x"}), NAMES[0], 404, "model_not_found")


def test_a_model_that_is_held_keeps_its_active_adapter(saved):
    folder = saved[0].rpartition("=")[2]
    with serving(peft.PeftModel.from_pretrained(byte_model(), folder, adapter_name="chat")) as server:
        replies = [server.generate(adapter_id=name, max_new_tokens=8)["generated_text"] for name in (None, "chat")]
    assert replies == [stock_text(saved[1]["chat"], "Hello", max_new_tokens=8)] * 2


def test_adapters_that_cannot_be_served(tmp_path):
    with pytest.raises(UserError, match="cannot load the adapter"):
        with_adapters(byte_model(), f"a={tmp_path}")
    with pytest.raises(UserError, match="not a plain LoRA for this model"):
        with_adapters(byte_model(), save_adapters(tmp_path, "deeper", num_hidden_layers=5)[0])
    with pytest.raises(UserError, match=r"not a plain LoRA for this model: see .*layers\.1\."):
        with_adapters(byte_model(), save_adapters(tmp_path, "shallower", num_hidden_layers=1)[0])
    model = byte_model()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]), "whole_norm")
    with pytest.raises(ValueError, match="side by side"):
        create_app(model, TOKENIZER, lora_adapters={"a": "whole_norm"})
