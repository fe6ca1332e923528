import json
from pathlib import Path

import pytest
import torch
import transformers

import hf_paged

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prompts():
    tokenizer = hf_paged.AutoTokenizer.from_pretrained(NAME)
    rows = map(json.loads, (Path(__file__).parents[2] / "examples/prompts.jsonl").read_text("utf-8").splitlines())
    chats = [row.get("messages") or [{"role": "user", "content": row["prompt"]}] for row in rows]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}])
def test_float32_answers_are_stocks(prompts, settings):
    stock = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    paged = hf_paged.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    results = paged.engine.generate([hf_paged.Request(prompt, max_new_tokens=24, **settings) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=24, num_beams=settings.get("num_beams", 1))
        assert prompt + result.outputs[0].token_ids == expected[0].tolist()
