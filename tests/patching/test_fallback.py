"""What the engine cannot honour goes to stock, with one warning."""

import copy
import functools
import warnings

import peft
import pytest
import torch
import transformers

import hf_paged
from tests.tiny import left_padded, model_pair, random_prompts, served, stock_model

INPUTS = left_padded(random_prompts(7)) | {"max_new_tokens": 5}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def assert_falls_back(stock, paged, cause, make_inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.manual_seed(0)
            got = paged.generate(**make_inputs())
    torch.manual_seed(0)
    want = stock.generate(**make_inputs())
    assert torch.equal(getattr(got, "sequences", got), getattr(want, "sequences", want))
    (warning,) = [warning for warning in caught if "falls back" in str(warning.message)]
    assert cause in str(warning.message)
    assert warning.filename == __file__
    explanation = hf_paged.explain(paged, **make_inputs())
    assert explanation.path == "stock"
    (reason,) = explanation.reasons
    assert cause in reason
    assert "; " in reason
    stats = paged.engine.stats()
    assert (stats.fallbacks, stats.steps) == (2, 0)


@pytest.mark.parametrize(
    ("cause", "make_settings"),
    [
        ("output_attentions", lambda: {"output_attentions": True, "return_dict_in_generate": True}),
        ("assistant_model", lambda: {"assistant_model": stock_model("opt", seed=1).train()}),
        ("guidance_scale", lambda: {"guidance_scale": 2.0}),
        ("padded on the right", lambda: {"attention_mask": torch.tensor([[1] * 6 + [0]])}),
        ("position_ids", lambda: {"position_ids": torch.arange(7)[None] * 2}),
        ("custom_generate", lambda: {"custom_generate": lambda model, input_ids, **kwargs: input_ids + 1}),
    ],
)
def test_rare_modes(cause, make_settings):
    assert_falls_back(*model_pair(), cause, lambda: INPUTS | make_settings())


@pytest.mark.parametrize(("shape", "overrides"), [("opt", {}), ("llama-gqa", {"attention_dropout": 0.5})])
def test_live_dropout(shape, overrides):
    stock = stock_model(shape, **overrides).train()
    paged = hf_paged.patch(copy.deepcopy(stock))
    assert_falls_back(stock, paged, "dropout", lambda: INPUTS | {"do_sample": True})
    with pytest.raises(ValueError, match="dropout"):
        paged.engine.generate([hf_paged.Request([5] * 7)])


@pytest.mark.parametrize(
    ("shape", "overrides"),
    [
        ("llama-gqa", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 8}),
        ("mistral", {"sliding_window": 4}),
        ("mistral", {"sliding_window": 11}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ],
)
def test_windows_and_dynamic_rope_are_served(shape, overrides):
    stock = stock_model(shape, **overrides)
    assert torch.equal(served(hf_paged.patch(copy.deepcopy(stock)), **INPUTS), stock.generate(**INPUTS))


def test_a_static_cache_asks_only_for_speed_and_is_served():
    stock, paged = model_pair()
    assert torch.equal(served(paged, **INPUTS, cache_implementation="static"), stock.generate(**INPUTS))


def test_lockstep_rows_that_do_not_fit_together():
    inputs = left_padded(random_prompts(20, 20, 20)) | {"max_new_tokens": 5, "logits_processor": [lambda _, x: x]}
    assert_falls_back(*model_pair(num_blocks=4), "all rows", lambda: inputs)


def test_a_replaced_attention_forward_is_served():
    stock, paged = model_pair()
    for model in (stock, paged):
        model.model.layers[0].self_attn.forward = lambda hidden_states, **kwargs: (hidden_states, None)
    assert torch.equal(served(paged, **INPUTS), stock.generate(**INPUTS, use_cache=False))


def test_prompt_tuning():
    stock = peft.get_peft_model(stock_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_falls_back(stock.eval(), hf_paged.patch(copy.deepcopy(stock)), "prompt tuning", lambda: INPUTS)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_the_engine_does_not_leave_out_virtual_tokens(kind):
    base, pairs = hf_paged.patch(stock_model()), [([5, 6], [7])]
    tuned = peft.get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    with pytest.raises(ValueError, match="virtual tokens"):
        tuned.engine.score(pairs)
    with pytest.raises(ValueError, match="virtual tokens"):
        tuned.engine.generate([hf_paged.Request([5])])
    with tuned.disable_adapter():
        assert tuned.engine.score(pairs) == base.engine.score(pairs)


def test_an_adapter_for_each_row_with_a_head_of_its_own():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=["lm_head"])
    stock = peft.get_peft_model(stock_model(), config).eval()
    inputs = left_padded(random_prompts(4, 6)) | {"adapter_names": ["default", "__base__"], "max_new_tokens": 4}
    assert_falls_back(stock, hf_paged.patch(copy.deepcopy(stock)), "adapter_names", lambda: inputs)


def test_a_patched_model_can_be_an_assistant():
    stock, assistant = model_pair()
    with pytest.warns(UserWarning, match="is_assistant"):
        assert torch.equal(stock.generate(**INPUTS, assistant_model=assistant), stock.generate(**INPUTS))


def test_a_call_from_inside_a_callback_does_not_hang():
    stock, paged = model_pair()
    inner = []

    def process(input_ids, scores):
        inner.append(paged.generate(**INPUTS))
        return scores

    with pytest.warns(UserWarning, match="callback"):
        outer = paged.generate(**INPUTS, logits_processor=[process])
    assert torch.equal(outer, stock.generate(**INPUTS))
    assert torch.equal(inner[0], outer)


def test_a_custom_attention_function():
    def halved(*args, **kwargs):
        return transformers.AttentionInterface()["sdpa"](*args, **kwargs)[0] / 2, None

    transformers.AttentionInterface.register("halved", halved)
    stock, paged = model_pair()
    for model in (stock, paged):
        model.set_attn_implementation("halved")
    assert_falls_back(stock, paged, "attention function", lambda: INPUTS)


def test_a_replaced_rope_function_is_served(monkeypatch):
    source = transformers.models.llama.modeling_llama
    monkeypatch.setattr(
        source, "apply_rotary_pos_emb", functools.wraps(source.apply_rotary_pos_emb)(lambda q, k, *_: (q, k))
    )
    stock, paged = model_pair()
    assert torch.equal(served(paged, **INPUTS), stock.generate(**INPUTS))
    assert "RoPE function" in hf_paged.explain(paged).reasons[0]


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("not causal", lambda model: setattr(model.config, "is_causal", False)),
        ("sliding window", lambda model: setattr(model.config, "sliding_window", 8)),
        ("pre-hook", lambda model: model.model.layers[0].register_forward_pre_hook(lambda *_: None, with_kwargs=True)),
        ("no `weight`", lambda model: model.set_input_embeddings(torch.nn.Sequential(model.get_input_embeddings()))),
    ],
)
def test_changes_that_the_paged_forward_would_miss(cause, change):
    stock, paged = model_pair()
    change(stock)
    change(paged)
    assert_falls_back(stock, paged, cause, lambda: INPUTS)
