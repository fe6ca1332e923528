import copy

import pytest

import hf_paged
from tests.cli.tiny_checkpoint import tiny_tokenizer
from tests.tiny import stock_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", ["llama-gqa", "opt"])
def test_generate_until_returns_stocks_strings(shape):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    prompts = ["Q: two and two?\nA:", "Name a colour.", "Once upon a time there was", "x", "The capital of Peru is"]
    settings = {"until": ["e", "T"], "max_gen_toks": 24, "do_sample": False}
    instances = [Instance("generate_until", {}, (prompt, settings), index) for index, prompt in enumerate(prompts)]
    stock = stock_model(shape)
    paged = hf_paged.patch(copy.deepcopy(stock))
    ours, stocks = (HFLM(x, tokenizer=tiny_tokenizer(), batch_size=3).generate_until(instances) for x in (paged, stock))
    assert ours == stocks
    assert any(ours)
    stats = paged.engine.stats()
    assert stats.steps > 0
    assert stats.fallbacks == 0
