"""The whole engine on `cuda:0`, graphs included: on the stand-in, and on a card. The CPU gives the right answers."""

import copy

import pytest
import torch

import hf_paged
from hf_paged import PagedConfig, Request
from tests.models import test_lora as lora
from tests.server.byte_model import TOKENIZER, byte_model, stock_text
from tests.server.live import serving
from tests.tiny import VOCAB, assert_matches_stock, random_prompts, stock_model, stock_rows, token_ids

pytestmark = [pytest.mark.usefixtures("any_card"), pytest.mark.filterwarnings("error:(?i)hf_paged")]

PROMPTS = random_prompts(9, 7, 10, 6, 8)
LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}
KINDS = [
    {},
    {"num_beams": 2},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"do_sample": True, "top_k": 0, "top_p": 0.8, "seed": 1, "num_return_sequences": 2},
    {"do_sample": True, "top_k": 5, "temperature": 0.7, "seed": 2},
]
CROWDED = {"block_size": 4, "num_blocks": 12, "max_batch_tokens": 24, "preemption": "swap"}


@pytest.fixture(
    params=[pytest.param("stand-in", marks=pytest.mark.cuda_emulated), pytest.param("real", marks=pytest.mark.gpu)]
)
def any_card(request):
    if request.param == "stand-in":
        request.getfixturevalue("card")


def on_card(model, **config):
    return hf_paged.patch(copy.deepcopy(model).cuda(), PagedConfig(**{"backend": "cuda", "block_size": 4} | config))


def has_graphs(model):
    graphs = model.engine.snapshot().runner.graphs
    return bool(graphs and graphs.replays)


@pytest.mark.parametrize("kv_cache_dtype", [None, "int8"])
def test_every_kind_of_request_under_swaps_and_with_prefixes(kv_cache_dtype):
    stock, config = stock_model(), CROWDED | {"kv_cache_dtype": kv_cache_dtype}
    prompts = [PROMPTS[0][:4] + prompt[4:] for prompt in PROMPTS]
    requests = [Request(prompt, **kind, **LENGTH) for prompt, kind in zip(prompts, KINDS, strict=True)]
    paged = on_card(stock, **config)
    results = token_ids(paged.engine.generate(requests))
    assert results[0] == stock_rows(stock, prompts[0], **LENGTH)[0] or kv_cache_dtype
    plain = hf_paged.patch(stock, PagedConfig(backend="reference", kv_cache_dtype=kv_cache_dtype))
    assert results == token_ids(plain.engine.generate(requests))
    stats = paged.engine.stats()
    assert (stats.backend, stats.blocks_used) == ("cuda", 0)
    assert stats.swapped_blocks > 0
    assert stats.prefix_hit_tokens > 0
    assert paged.engine.cache.layers[0].dtype == (torch.int8 if kv_cache_dtype else torch.float32)
    assert has_graphs(paged)


def test_a_model_on_tensor_cores():
    stock = stock_model(num_attention_heads=1, num_key_value_heads=1, head_dim=64, num_hidden_layers=1).half()
    paged = on_card(stock)
    [result] = paged.engine.generate([Request(PROMPTS[0], logprobs=True, **LENGTH)])
    output = result.outputs[0]
    logprobs = stock.float()(torch.tensor([PROMPTS[0] + output.token_ids])).logits[0, -7:-1].log_softmax(-1)
    # A few roundings of float16, in logits of about 4.
    torch.testing.assert_close(torch.tensor(output.logprobs), logprobs[range(6), output.token_ids], atol=0.03, rtol=0)
    assert has_graphs(paged)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_quantized_model(scheme):
    """The long prompt takes the expanded weights, and the other steps the kernel for few rows."""
    quantized = hf_paged.quantize(stock_model(intermediate_size=64), scheme)
    paged = on_card(quantized)
    assert_matches_stock(quantized, paged, random_prompts(33, 3), max_new_tokens=3, min_new_tokens=3)
    assert has_graphs(paged)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters():
    stock = lora.adapted()
    paged = on_card(stock)
    lora.assert_rows_match(stock, paged, max_new_tokens=2)
    assert_matches_stock(stock, paged, PROMPTS[:1], max_new_tokens=3, min_new_tokens=3)
    assert has_graphs(paged)


def test_an_eos_outside_the_vocabulary_is_never_an_index():
    """On a card that would be a device-side assert, which ends the process."""
    stock = stock_model()
    paged, settings = on_card(stock), {"max_new_tokens": 3, "min_new_tokens": 2, "eos_token_id": [VOCAB + 5, 2]}
    assert_matches_stock(stock, paged, PROMPTS[:2], num_beams=2, **settings)
    assert_matches_stock(stock, paged, PROMPTS[:1], **settings)


def test_graphs_can_be_turned_off():
    stock = stock_model()
    paged = on_card(stock, cuda_graphs=False)
    assert_matches_stock(stock, paged, PROMPTS[:1], **LENGTH)
    assert not has_graphs(paged)


def test_the_server():
    stock = byte_model()
    with serving(on_card(stock, max_batch_tokens=16, max_sequences=2)) as client:
        graphs = client.model.engine.snapshot().runner.graphs
        captured = dict(graphs.replays)
        assert [shape[:2] for shape in captured] == [(16, 15), (2, 2), (1, 1)]
        expected = stock_text(stock, "Hello", max_new_tokens=4)
        assert client.generate(max_new_tokens=4, details=True, top_n_tokens=2)["generated_text"] == expected
        assert client.generate_stream(max_new_tokens=4)[-1]["generated_text"] == expected
        assert all(captured[shape] is replay for shape, replay in graphs.replays.items())


def test_the_server_samples_by_top_p_from_a_bfloat16_model_on_tensor_cores():
    """Rounding decides near ties, so stock judges the tokens that were drawn."""
    stock = byte_model(num_attention_heads=2, num_key_value_heads=1, head_dim=64, num_hidden_layers=1).bfloat16()
    with serving(on_card(stock, max_batch_tokens=16, max_sequences=1, block_size=16)) as client:
        tokens = client.generate(do_sample=True, top_p=0.5, seed=3, max_new_tokens=8, details=True)["details"]["tokens"]
        assert has_graphs(client.model)
    prompt, drawn = TOKENIZER("Hello").input_ids, [token["id"] for token in tokens]
    chances = stock.float()(torch.tensor([prompt + drawn])).logits[0, len(prompt) - 1 : -1].softmax(-1)
    own = chances[range(len(drawn)), drawn]
    # A few roundings of bfloat16 move a chance by up to a fifth.
    assert (chances * (chances > 1.2 * own[:, None])).sum(-1).max() < 0.5
    assert (own < chances.amax(-1)).any()
