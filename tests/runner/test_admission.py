"""A path serves a model only if it computes what the model's own forward does."""

import copy
import warnings

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import hf_paged
from hf_paged.models.fused import describe
from hf_paged.runner import admission
from tests.tiny import KINDS, assert_matches_stock, left_padded, model_pair, random_prompts, served, stock_model

PROMPTS = random_prompts(4, 11)
SHORT = {"max_new_tokens": 4}


def tiny(model_type, dtype, **fields):
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 8}
    config = transformers.AutoConfig.for_model(model_type, **sizes, num_key_value_heads=4, pad_token_id=0, **fields)
    return hf_paged.patch(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_description_costs_speed_and_one_warning(monkeypatch, dtype):
    real = describe._setting
    monkeypatch.setattr(
        describe, "_setting", lambda x, name, default: 1.0 if "multiplier" in name else real(x, name, default)
    )
    stock = stock_model("granite").to(dtype)
    paged = hf_paged.patch(copy.deepcopy(stock))
    with pytest.warns(UserWarning, match="fused path differs") as caught:
        for _ in range(2):
            served(paged, **left_padded(PROMPTS), **SHORT)
    assert (len(caught), paged.engine.snapshot().model.fused) == (1, [])
    if dtype is torch.float32:
        assert_matches_stock(stock, paged, PROMPTS, **SHORT)


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [("olmo", {"clip_qkv": 8.0}, "Olmo"), ("helium", {}, "RoPE"), ("ernie4_5", {}, "RoPE")],
)
def test_lookalikes_that_no_probe_would_tell_from_llama(model_type, fields, cause):
    """Stock's initial weights make attention nearly uniform, and bfloat16 hides the rest."""
    model = tiny(model_type, torch.bfloat16, num_hidden_layers=1, **fields).engine.snapshot().model
    assert not model.fused
    assert cause in str(model.slow_layers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faint_leak_between_packed_sequences_falls_back(dtype):
    class Shifted(modeling_llama.LlamaMLP):
        def forward(self, hidden):
            return super().forward(hidden + 0.01 * torch.nn.functional.pad(hidden, (0, 0, 1, -1)))

    stock = stock_model().to(dtype)
    stock.model.layers[1].mlp.__class__ = Shifted
    paged, inputs = hf_paged.patch(copy.deepcopy(stock)), left_padded(PROMPTS) | SHORT
    with pytest.warns(UserWarning, match="differs from the eager forward"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))
    assert paged.engine.stats().steps == 0


def test_the_check_is_made_once_for_a_structure(monkeypatch):
    checks, real = [], admission._excess_error
    monkeypatch.setattr(admission, "_excess_error", lambda *arguments: checks.append(1) or real(*arguments))
    stock, paged = model_pair()
    for seed in (1, 2):
        for model in (stock, paged):
            model.load_state_dict(stock_model(seed=seed).state_dict())
        assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert len(checks) == 1
    for model in (stock, paged):
        model.model.layers[0].self_attn.scaling *= 3
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert len(checks) == 2


def test_a_forward_replaced_later_is_noticed(monkeypatch):
    stock, paged = model_pair()
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x.cumsum(1))
    with pytest.warns(UserWarning, match="falls back"):
        paged.generate(**left_padded(PROMPTS), **SHORT)


def test_a_config_changed_later_is_noticed():
    stock, paged = model_pair("mistral")
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    stock.config.sliding_window = paged.config.sliding_window = 3
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_rounding_alone_turns_no_model_away(kind, dtype):
    for seed in range(3):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="hf_paged")
            hf_paged.patch(stock_model(kind, seed).to(dtype)).engine.snapshot()
