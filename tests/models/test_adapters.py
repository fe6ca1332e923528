"""Models that compute attention themselves."""

import copy

import pytest
import torch
import transformers

import hf_paged
from hf_paged.models.inspection import names_in
from tests.tiny import EOS, PAD, VOCAB, assert_matches_stock, left_padded, random_prompts, served

PROMPTS = random_prompts(3, 29, 14)
FALCON = {"multi_query": False, "parallel_attn": False, "bias": True}
KINDS = {
    "bloom": ("bloom", {}),
    "mpt": ("mpt", {"attn_config": {"clip_qkv": 0.8, "softmax_scale": 0.5}}),
    "falcon-multi-query": ("falcon", {}),
    "falcon-grouped": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-separate": ("falcon", FALCON),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "codegen": ("codegen", {"rotary_dim": 4, "num_attention_heads": 4, "hidden_size": 32}),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 7}),
    "gpt-neox-japanese": ("gpt_neox_japanese", {}),
    "gpt": ("openai-gpt", {}),
    "xglm": ("xglm", {"ffn_dim": 40}),
}


def pair(model_type, fields, **more):
    """Six heads are not a power of two, which gives ALiBi its second series of slopes."""
    shape = {"vocab_size": VOCAB, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
    tokens = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(model_type, **shape | tokens | fields | more)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        stock = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, parameter in stock.named_parameters():
            parameter.normal_(float(parameter.dim() == 1 and name.endswith("weight")), 0.25)
    return stock, hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(block_size=4, max_batch_tokens=16))


def assert_falls_back(stock, model, cause):
    inputs = left_padded(PROMPTS[:1]) | {"max_new_tokens": 3}
    before = model.engine.stats().fallbacks
    with pytest.warns(UserWarning, match=cause):
        assert torch.equal(model.generate(**inputs), stock.generate(**inputs))
    assert model.engine.stats().fallbacks == before + 1


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_and_beams_match_stock(kind):
    stock, model = pair(*KINDS[kind])
    for num_beams in (1, 2):
        assert_matches_stock(stock, model, PROMPTS, max_new_tokens=8, num_beams=num_beams)


@pytest.mark.parametrize("layout", [FALCON, {}], ids=["separate", "multi-query"])
def test_falcons_alibi_is_rounded_as_stock_rounds_it(layout):
    stock, model = pair("falcon", layout, alibi=True, hidden_size=96, num_attention_heads=12)
    if "ALL_ATTENTION_FUNCTIONS" not in names_in(type(stock.transformer.h[0].self_attention).forward):
        return assert_falls_back(stock, model, "attention interface")  # Its eager and SDPA forwards disagree.
    inputs = left_padded(random_prompts(300)) | {"max_new_tokens": 3, "min_new_tokens": 3}
    inputs |= {"return_dict_in_generate": True, "output_logits": True}
    torch.testing.assert_close(served(model, **inputs).logits, stock.generate(**inputs).logits, atol=1e-4, rtol=0)
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=8, num_beams=2)


@pytest.mark.parametrize("kind", ["bloom", "mpt", "falcon-multi-query", "gpt-neo", "xglm"])
def test_the_returned_cache_is_stocks(kind):
    stock, model = pair(*KINDS[kind])
    inputs = left_padded(PROMPTS[2:]) | {"max_new_tokens": 4, "return_dict_in_generate": True, "use_cache": True}
    own, expected = served(model, **inputs).past_key_values, stock.generate(**inputs).past_key_values
    for ours, stocks in zip(own.layers, expected.layers, strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (stocks.keys, stocks.values), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("mpt", "max_seq_len"), ("gptj", "n_positions"), ("gpt-neo", "max_position_embeddings"), ("gpt", "n_positions")],
)
def test_a_sequence_may_fill_the_positions_and_no_more(kind, limit):
    stock, model = pair(*KINDS[kind], **{limit: 32})
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=4, min_new_tokens=4)
    with pytest.raises(ValueError, match="32 positions"):
        model.generate(**left_padded(PROMPTS), max_new_tokens=5, min_new_tokens=5)


def test_xglms_positions_go_past_its_config_as_in_stock():
    stock, model = pair(*KINDS["xglm"], max_position_embeddings=16)
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=8, min_new_tokens=8)


@pytest.mark.parametrize(("kind", "path"), [("bloom", "self_attention.dense"), ("gpt-neo", "attn.attention.v_proj")])
def test_a_hook_on_a_projection_acts_on_the_engine_and_sees_no_probe(kind, path):
    stock, model = pair(*KINDS[kind])
    seen = []
    for each in (stock, model):
        each.transformer.h[0].get_submodule(path).register_forward_hook(lambda module, inputs, output: -output)
    model.transformer.h[0].get_submodule(path).register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1]))
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=4)
    assert sum(seen) == model.engine.stats().computed_tokens


@pytest.mark.parametrize("path", ["self_attention", "self_attention.attention_dropout"])
def test_a_hook_that_would_see_attention_weights_falls_back_until_it_is_removed(path):
    stock, model = pair(*KINDS["bloom"])
    seen = []
    with model.transformer.h[0].get_submodule(path).register_forward_hook(lambda *_: seen.append(1)):
        assert_falls_back(stock, model, "a hook watches BloomAttention")
    assert seen
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=4)


def test_code_that_is_not_transformers_own_is_not_adapted():
    stock, model = pair(*KINDS["gpt-neo"])
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=2)
    attention = model.transformer.h[0].attn.attention
    own_attn, own_forward = attention._attn, attention.forward
    attention._attn = lambda *args: own_attn(*args)
    assert_falls_back(stock, model, "_attn has been replaced")
    del attention._attn
    attention.forward = lambda *args, **kwargs: own_forward(*args, **kwargs)
    assert_falls_back(stock, model, "stock generate")
