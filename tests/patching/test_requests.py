"""A call's requests share their preparation where they differ only in their lengths."""

import pytest

from hf_paged import Request
from tests.tiny import model_pair, random_prompts, stock_rows, token_ids


@pytest.mark.parametrize(
    "common",
    [{}, {"num_beams": 2}, {"min_length": 12}, {"forced_eos_token_id": 5}, {"encoder_repetition_penalty": 9.0}],
    ids=str,
)
def test_each_keeps_its_own_prompt_and_lengths(common):
    stock, paged = model_pair()
    lengths = [{"max_new_tokens": most} for most in (3, 9, 6)]
    lengths += [{"max_new_tokens": 8, "min_new_tokens": least} for least in (0, 7, 2)]
    prompts = random_prompts(11, 4, 8, 5, 9, 3)
    settings = [own | common | {"eos_token_id": list(range(3, 40))} for own in lengths]
    results = paged.engine.generate([Request(x, **own) for x, own in zip(prompts, settings, strict=True)])
    assert token_ids(results) == [stock_rows(stock, x, **own)[0] for x, own in zip(prompts, settings, strict=True)]
