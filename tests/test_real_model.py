"""A real checkpoint against stock. It is downloaded, so it runs under `make test-real-model`, which CI calls."""

import json
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers

import hf_paged

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tokenizer():
    return hf_paged.AutoTokenizer.from_pretrained(NAME, padding_side="left")


@pytest.fixture(scope="module")
def prompts(tokenizer):
    rows = map(json.loads, (Path(__file__).parents[1] / "examples/prompts.jsonl").read_text("utf-8").splitlines())
    chats = [row.get("messages") or [{"role": "user", "content": row["prompt"]}] for row in rows]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def paged():
    return hf_paged.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def stock_answers(prompts):
    stock = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    def answer(prompt, num_beams):
        return stock.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, num_beams=num_beams)[0, len(prompt) :]

    return cache(lambda num_beams: [answer(prompt, num_beams).tolist() for prompt in prompts])


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}])
def test_float32_answers_are_stocks(paged, prompts, stock_answers, settings):
    results = paged.engine.generate([hf_paged.Request(ids, max_new_tokens=NEW_TOKENS, **settings) for ids in prompts])
    assert [result.outputs[0].token_ids for result in results] == stock_answers(settings.get("num_beams", 1))


def test_each_request_gets_its_own_adapter(prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"), "a")
    model.add_adapter("b", peft.LoraConfig(task_type="CAUSAL_LM", r=16))
    for name, parameter in model.eval().named_parameters():
        if "lora_B" in name:
            parameter.detach().normal_(0, 0.05)
    rows = list(zip(prompts, ["a", "b", "__base__"], strict=False))
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, adapter_names=[name])[0, len(ids) :].tolist()
        for ids, name in rows
    ]
    assert hf_paged.explain(hf_paged.patch(model)).path == "fused"
    results = model.engine.generate([hf_paged.Request(x, max_new_tokens=NEW_TOKENS, adapter=name) for x, name in rows])
    assert [result.outputs[0].token_ids for result in results] == expected


def test_a_padded_batch_runs_on_the_native_kernels(paged, tokenizer, prompts, stock_answers):
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    rows = paged.generate(**batch, max_new_tokens=NEW_TOKENS)[:, batch.input_ids.shape[1] :].tolist()
    assert [row[: len(answer)] for row, answer in zip(rows, stock_answers(1), strict=True)] == stock_answers(1)
    assert paged.engine.stats().fallbacks == 0
    assert paged.engine.stats().backend.startswith("cpu-")
