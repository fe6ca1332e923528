import pytest
import torch

from hf_paged import Request
from tests.tiny import (
    EOS,
    PAD,
    SHAPES,
    assert_matches_stock,
    left_padded,
    model_pair,
    random_prompts,
    served,
    stock_rows,
    token_ids,
)  # fmt: skip

PROMPTS = random_prompts(5, 33, 17, 1, 20, 40)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_equals_stock_under_preemption(shape, backend):
    stock, paged = model_pair(shape, backend=backend, block_size=4, num_blocks=20, max_batch_tokens=24)
    assert_matches_stock(stock, paged, PROMPTS, max_new_tokens=16, min_new_tokens=16)
    stats = paged.engine.stats()
    assert stats.preemptions > 0
    assert stats.backend.startswith(backend)


@pytest.mark.parametrize("shape", ["llama-biases", "opt", "opt-350m", "qwen2"])
@pytest.mark.parametrize("hooked", ["", "layers.1", "self_attn", "q_proj", "lm_head"])
def test_a_hook_that_changes_activations_is_honoured(shape, hooked):
    def halve(module, inputs, output):
        if isinstance(output, torch.Tensor):
            return output.roll(1, -1) / 2
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else calls.append(module)

    calls = []
    stock, paged = model_pair(shape)
    for model in (stock, paged):
        next(m for name, m in model.named_modules() if name.endswith(hooked)).register_forward_hook(halve)
    assert_matches_stock(stock, paged, PROMPTS[:3], max_new_tokens=8)
    assert (paged in calls) == (hooked == "")


@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 50},
        {"max_length": 52.5},
        {"max_new_tokens": 30, "eos_token_id": list(range(10, 22))},
        {"max_new_tokens": 30, "eos_token_id": list(range(10, 22)), "min_new_tokens": 7, "pad_token_id": 1},
        {"max_length": 60, "min_length": 48, "eos_token_id": list(range(10, 40))},
        {"max_new_tokens": 6, "eos_token_id": None},
        {"max_new_tokens": 1},
        {"use_cache": False},
    ],
)
def test_the_returned_tensor_is_stocks(settings):
    stock, paged = model_pair()
    inputs = left_padded(PROMPTS)
    assert torch.equal(served(paged, **inputs, **settings), stock.generate(**inputs, **settings))


def test_holes_in_the_mask_and_an_inferred_mask():
    stock, paged = model_pair("opt")
    ids = torch.tensor([[PAD, 5, PAD, 6, 7], [8, 9, 10, 11, 12]])
    assert (
        served(paged, inputs=ids, max_new_tokens=5)[0, 5:].tolist() == stock_rows(stock, [5, 6, 7], max_new_tokens=5)[0]
    )


def test_requests_come_back_in_order_with_their_reasons():
    stock, paged = model_pair()
    stop = stock_rows(stock, PROMPTS[0], max_new_tokens=4)[0][-1]
    settings = [{"max_new_tokens": 9, "eos_token_id": stop}, {"max_new_tokens": 3, "eos_token_id": EOS}, {}]
    results = paged.engine.generate([Request(p, **own) for p, own in zip(PROMPTS, settings, strict=False)])
    assert token_ids(results) == [stock_rows(stock, p, **own)[0] for p, own in zip(PROMPTS, settings, strict=False)]
    assert [result.outputs[0].finish_reason for result in results[:2]] == ["eos_token", "length"]
    assert paged.engine.generate([]) == []


def test_no_padding_and_no_finished_row_is_computed():
    _, paged = model_pair(speculation="off")
    lengths = [2, 30, 7]
    paged.engine.generate(
        [Request(p, max_new_tokens=n, min_new_tokens=n) for p, n in zip(PROMPTS, lengths, strict=False)]
    )
    stats = paged.engine.stats()
    assert stats.computed_tokens == 5 + 33 + 17 + sum(lengths) - 3
    assert stats.steps == 30


def test_llama_runs_past_its_positions_and_opt_up_to_them():
    (prompt,) = random_prompts(250)
    assert_matches_stock(*model_pair(max_batch_tokens=64), [prompt], max_new_tokens=12)
    assert_matches_stock(*model_pair("opt"), [prompt], max_new_tokens=7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", ["llama-gqa", "opt"])
def test_half_precision_logits_are_as_close_to_float32_as_stocks(shape, dtype):
    stock, paged = model_pair(shape)
    settings = left_padded(random_prompts(*[20] * 32)) | {
        "max_new_tokens": 1,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    exact = stock.to(dtype).float().generate(**settings).logits[0]
    stock_error = (stock.to(dtype).generate(**settings).logits[0] - exact).abs().mean()
    assert (served(paged.to(dtype), **settings).logits[0] - exact).abs().mean() < 1.1 * stock_error


def test_prompt_lookup_changes_no_token_and_saves_steps():
    stock, paged = model_pair(block_size=2, num_blocks=100)
    prompts = [p + stock_rows(stock, p, max_new_tokens=40, min_new_tokens=40)[0] for p in random_prompts(3, 4, 5)]
    settings = {"max_new_tokens": 60, "min_new_tokens": 60, "sequence_bias": [[[t], 4.0] for t in (5, 6, 7)]}
    expected = [stock_rows(stock, prompt, **settings)[0] for prompt in prompts]
    output = served(paged, **left_padded(prompts[:1]), **settings, prompt_lookup_num_tokens=4)
    assert output[0, len(prompts[0]) :].tolist() == expected[0]
    assert paged.engine.stats().steps < 55
    requests = [Request(prompt, **settings, prompt_lookup_num_tokens=4) for prompt in prompts]
    assert token_ids(paged.engine.generate(requests)) == expected
    assert paged.engine.stats().preemptions > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", ["llama-gqa", "opt-350m"])
def test_logits_are_bit_identical_whatever_shares_the_batch(shape, dtype):
    _, paged = model_pair(shape, max_batch_tokens=24, block_size=4, num_blocks=24)
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    together, alone = (served(paged.to(dtype), **left_padded(some), **settings) for some in (PROMPTS, PROMPTS[-1:]))
    assert torch.equal(torch.stack(together.logits)[:, -1], torch.stack(alone.logits)[:, 0])
