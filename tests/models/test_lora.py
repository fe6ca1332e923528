"""LoRA adapters against stock PEFT: on the fused path, in the model's own code, and row by row."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers

import hf_paged
from hf_paged import PagedConfig, Request
from hf_paged.ops.interface import Ops
from hf_paged.runner import admission
from tests.tiny import (
    assert_matches_stock,
    left_padded,
    random_prompts,
    served,
    stock_model,
    stock_rows,
    token_ids,
    until_eos,
)
from tests.word_tokenizer import word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPTS = random_prompts(5, 19, 3, 9)
NAMES = ["b", "__base__", "a", "b"]
SHORT = {"max_new_tokens": 5}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def adapted(base=None, **settings):
    """Adapter "a" is active, and "b" has another rank and scaling."""
    settings = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | settings
    torch.manual_seed(0)
    model = peft.get_peft_model(base or stock_model(), peft.LoraConfig(r=8, **settings), "a")
    model.add_adapter("b", peft.LoraConfig(r=19, lora_alpha=30, **settings))
    return randomize(model).eval()


def randomize(model, seed=0):
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "magnitude" not in name and any(word in name for word in ("lora_", "modules_to_save", "trainable_tokens")):
            parameter.detach().normal_(0, 0.2)
    return model


def pair(base=None, config=None, **settings):
    stock = adapted(base, **settings)
    return stock, hf_paged.patch(copy.deepcopy(stock), config)


def assert_rows_match(stock, paged, names=NAMES, **settings):
    inputs, settings = left_padded(PROMPTS, paged.device), SHORT | settings
    rows = served(paged, **inputs, **settings, adapter_names=names)[:, inputs["input_ids"].shape[1] :].tolist()
    expected = []
    for prompt, name in zip(PROMPTS, names[:: len(names) // len(PROMPTS)], strict=True):
        # Stock's own `adapter_names` fails in OPT, whose layers flatten the batch.
        switched = copy.deepcopy(stock)
        if name == "__base__":
            switched = switched.unload()
        else:
            switched.set_adapter(name)
        expected += stock_rows(switched, prompt, **settings)
    assert list(map(until_eos, rows)) == expected


def alone(stock, prompt, name):
    return stock_rows(stock, prompt, **SHORT, **({"adapter_names": [name]} if name else {}))[0]


@pytest.fixture
def native_only(monkeypatch):
    """Fails any step that runs described layers one operation at a time."""

    def refuse(*args, **kwargs):
        raise AssertionError("the native layer stack did not run")

    monkeypatch.setattr(Ops, "add_adapters", refuse)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama-gqa", {}),
        ("llama-biases", {"lora_bias": True, "lora_dropout": 0.5}),
        ("llama-gqa", {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 5}}),
        ("llama-gqa", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama-gqa", {"target_modules": ["k_proj", "lm_head"]}),
        ("opt-350m", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("phi3", {}),
        ("gpt_neox", {}),
    ],
)
def test_the_native_stack_applies_adapters(family, settings, native_only):
    stock, paged = pair(stock_model(family), **settings)
    assert hf_paged.explain(paged, adapter_names=NAMES).path == "fused"
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_rows_match(stock, paged)
    for model in (stock, paged):
        model.base_model.set_adapter(["a", "b"])
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


@pytest.mark.parametrize("path", ["reference", "hooked layer", "general", "small steps"])
def test_the_other_paths_apply_adapters(path):
    config = {"reference": PagedConfig(backend="reference"), "small steps": PagedConfig(max_batch_tokens=7)}.get(path)
    base = stock_model("olmo2") if path == "general" else None
    stock, paged = pair(base, config, target_modules=["q_proj", "gate_proj", "down_proj", "lm_head"])
    if path == "hooked layer":
        paged.get_base_model().model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_rows_match(stock, paged)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "gpt_oss", "deepseek_v3"])
def test_rows_keep_their_adapters_in_hybrids_and_other_kinds(kind):
    targets = ["q_proj", "o_proj", "in_proj", "in_proj_qkv", "out_proj", "kv_b_proj"]
    stock, paged = pair(stock_model(kind), target_modules=targets, target_parameters=[])
    results = paged.engine.generate([Request(x, adapter=name, **SHORT) for x, name in zip(PROMPTS, NAMES, strict=True)])
    assert token_ids(results) == [alone(stock, x, name) for x, name in zip(PROMPTS, NAMES, strict=True)]


def test_merged_and_disabled_adapters_leave_plain_layers():
    stock, paged = pair()
    for model in (stock, paged):
        model.merge_adapter()
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    with pytest.raises(ValueError, match="unmerge_adapter"):
        paged.engine.generate([Request(PROMPTS[0], adapter="b")])
    for context in (torch.no_grad, paged.disable_adapter):
        with context():
            model = paged.engine.snapshot().model
            assert len(model.fused) == 2
            assert not any(linear.adapters for linear in model.lora.linears.values())
    with stock.disable_adapter(), paged.disable_adapter():
        assert_matches_stock(stock, paged, PROMPTS, **SHORT)


@pytest.mark.parametrize("has_lora", [False, True])
def test_autocast_to_the_weights_dtype_stays_fused(has_lora, native_only):
    stock = adapted(stock_model().bfloat16()) if has_lora else stock_model().bfloat16()
    paged, inputs = hf_paged.patch(copy.deepcopy(stock)), left_padded(PROMPTS) | LOGITS | {"max_new_tokens": 1}
    exact = copy.deepcopy(stock).float().generate(**inputs).logits[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert hf_paged.explain(paged).path == "fused"
        ours, stocks = served(paged, **inputs).logits[0], stock.generate(**inputs).logits[0]
    assert torch.equal(ours, served(paged, **inputs).logits[0])
    assert (ours - exact).norm() <= (stocks - exact).norm()


def test_rows_keep_their_adapters_under_autocast_to_another_dtype():
    stock, paged = pair()
    inputs = left_padded(PROMPTS) | LOGITS | {"max_new_tokens": 1}
    exact, active = stock.generate(**inputs, adapter_names=NAMES).logits[0], stock.generate(**inputs).logits[0]
    with torch.autocast("cpu", torch.bfloat16):
        ours = served(paged, **inputs, adapter_names=NAMES).logits[0]
    assert (ours - exact).norm() < (active - exact).norm() / 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_logits_do_not_depend_on_its_batch(dtype):
    _, paged = pair(stock_model().to(dtype), target_modules=["q_proj", "o_proj", "up_proj", "down_proj", "lm_head"])
    prompts, settings = random_prompts(5, 19, 150, 200), LOGITS | SHORT | {"min_new_tokens": 5}
    together = torch.stack(served(paged, **left_padded(prompts), adapter_names=NAMES, **settings).logits, dim=1)
    for prompt, name, expected in zip(prompts, NAMES, together, strict=True):
        logits = served(paged, **left_padded([prompt]), adapter_names=[name], **settings).logits
        assert torch.equal(torch.cat(logits), expected)


def test_beams_samples_and_caches_keep_their_adapters():
    stock, paged = pair()
    assert_rows_match(stock, paged, num_beams=3, num_return_sequences=2)
    twice = [name for name in NAMES for _ in range(2)]
    assert_rows_match(stock, paged, twice, do_sample=True, top_k=1, num_return_sequences=2)
    assert_rows_match(stock, paged, logits_processor=[lambda _, scores: scores])
    inputs = left_padded(PROMPTS) | SHORT | {"adapter_names": NAMES, "return_dict_in_generate": True}
    inputs["eos_token_id"] = alone(stock, PROMPTS[0], NAMES[0])[1]
    ours, stocks = (x.past_key_values.layers[1].values for x in (served(paged, **inputs), stock.generate(**inputs)))
    torch.testing.assert_close(ours[:, :, -4:], stocks[:, :, -4:], atol=1e-4, rtol=1e-4)


def test_requests_choose_adapters_and_share_no_prefix_across_them():
    stock, paged = pair(config=PagedConfig(frozen_weights=True))
    names, prompt = ["a", "b", "__base__"], PROMPTS[1]
    results = paged.engine.generate([Request(prompt, adapter=name, **SHORT) for name in [*names, None]])
    assert token_ids(results) == [alone(stock, prompt, name) for name in [*names, None]]
    assert paged.engine.stats().prefix_hit_tokens == 0
    paged.engine.generate([Request(prompt, adapter="b", **SHORT)])
    assert paged.engine.stats().prefix_hit_tokens == 16


def test_unknown_names_are_refused_with_the_known_ones():
    _, paged = pair()
    with pytest.raises(ValueError, match="c; choose from 'a', 'b', '__base__'"):
        paged.engine.generate([Request(PROMPTS[0], adapter="c")])
    with pytest.raises(ValueError, match="c; choose from 'a', 'b', '__base__'"):
        paged.generate(**left_padded(PROMPTS[:1]), adapter_names=["c"])
    with pytest.raises(ValueError, match="choose from '__base__'"):
        hf_paged.patch(stock_model()).engine.generate([Request(PROMPTS[0], adapter="a")])


def test_a_request_from_before_adapters_has_none():
    request = Request(PROMPTS[0], **SHORT)
    del request.adapter
    stock, paged = pair()
    assert token_ids(paged.engine.generate([pickle.loads(pickle.dumps(request))])) == [alone(stock, PROMPTS[0], None)]


def test_a_stream_fails_once_its_adapter_is_deleted():
    _, paged = pair()
    stream = paged.engine.stream(Request(PROMPTS[0], adapter="b", min_new_tokens=5, **SHORT))
    next(stream)
    paged.delete_adapter("b")
    with pytest.raises(ValueError, match="non-existing adapter"):
        list(stream)


def test_threads_do_not_see_each_others_adapter_names():
    stock, paged = pair()
    names, prompt = ["b", None, "__base__", "a"] * 3, PROMPTS[0]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda name: alone(paged, prompt, name), names))
        with paged._enable_peft_forward_hooks(adapter_names=["b"]):
            assert pool.submit(alone, paged, prompt, None).result() == rows[1]
    assert rows == [alone(stock, prompt, name) for name in names]
    assert paged.engine.stats().fallbacks == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": PROMPTS[0]},
        "hook",
    ],
)
def test_other_variants_stay_right_and_refuse_rows(settings):
    stock, paged = pair(**({} if settings == "hook" else settings))
    for model in (stock, paged) if settings == "hook" else ():
        model.get_base_model().model.layers[0].mlp.up_proj.lora_A["a"].register_forward_hook(lambda _, __, y: 3 * y)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    with pytest.raises(ValueError, match="only among plain LoRAs"):
        paged.engine.generate([Request(PROMPTS[0], adapter="b")])
    with paged._enable_peft_forward_hooks(adapter_names=["b"]):  # As during another thread's call.
        results = paged.engine.generate([Request(PROMPTS[0], **SHORT)])
    assert token_ids(results) == [alone(stock, PROMPTS[0], None)]


def test_a_peft_that_computes_something_else_is_called(monkeypatch):
    """Fresh adapters add zero, so the model's own probe would not see the difference."""
    monkeypatch.setattr(peft.tuners.lora.Linear, "_cast_input_dtype", lambda self, x, dtype: 2 * x)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    stock = peft.get_peft_model(stock_model(), config).eval()
    paged = hf_paged.patch(copy.deepcopy(stock))
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    for model in (stock, paged):
        randomize(model)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


def test_a_subclass_of_pefts_layer_is_called():
    class Doubled(peft.tuners.lora.Linear):
        def _cast_input_dtype(self, x, dtype):
            return 2 * x

    stock, paged = pair()
    for model in (stock, paged):
        model.get_base_model().model.layers[1].mlp.up_proj.__class__ = Doubled
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_live_dropout_drops_what_stock_drops(settings):
    """For one prompt, both draw their masks in the same order and shapes."""
    stock, paged = pair(config=PagedConfig(speculation="off"), lora_dropout=0.3, **settings)
    inputs = left_padded(PROMPTS[1:2]) | SHORT | LOGITS
    calm = served(paged, **inputs).logits[0]
    torch.manual_seed(1)
    expected = stock.train().generate(**inputs).logits
    torch.manual_seed(1)
    torch.testing.assert_close(served(paged.train(), **inputs).logits, expected, atol=2e-4, rtol=0)
    assert (calm - expected[0]).abs().max() > 0.1
    with pytest.raises(ValueError, match="dropout is live"):
        paged.engine.generate([Request(PROMPTS[1], seed=0)])


def test_alora_falls_back():
    stock, paged = pair(alora_invocation_tokens=PROMPTS[1][4:6])
    with pytest.warns(UserWarning, match="aLoRA"):
        assert alone(paged, PROMPTS[1], None) == alone(stock, PROMPTS[1], None)
    with pytest.raises(ValueError, match="aLoRA"):
        paged.engine.generate([Request(PROMPTS[1])])


@pytest.mark.parametrize("frozen_weights", [False, True])
def test_adapters_are_read_where_they_lie(frozen_weights):
    stock, paged = pair(config=PagedConfig(frozen_weights=frozen_weights))
    assert_rows_match(stock, paged)
    for model in (stock, paged):
        randomize(model, seed=1)
    assert_rows_match(stock, paged)


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_preempted_rows_keep_their_adapters(preemption):
    stock, paged = pair(config=PagedConfig(block_size=2, num_blocks=24, preemption=preemption))
    assert_rows_match(stock, paged, max_new_tokens=12, min_new_tokens=12)
    assert paged.engine.stats().preemptions


def test_adapters_from_transformers_own_load_adapter(tmp_path):
    stock, paged = adapted(), hf_paged.patch(stock_model())
    stock.save_pretrained(tmp_path)
    for name in "ab":
        paged.load_adapter(str(tmp_path / name), name)
    paged.set_adapter("a")
    assert hf_paged.explain(paged.eval(), adapter_names=NAMES).path == "fused"
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_rows_match(stock, paged, num_beams=2)
    assert token_ids(paged.engine.generate([Request(PROMPTS[0], adapter="b", **SHORT)])) == [
        alone(stock, PROMPTS[0], "b")
    ]
    inputs = left_padded(PROMPTS) | SHORT | {"adapter_names": NAMES, "output_attentions": True}
    with pytest.warns(UserWarning, match="falls back"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))


def test_a_pipeline_keeps_the_adapter_until_its_batch_runs():
    (stock, paged), tokenizer, texts = pair(), word_tokenizer(), ["Hello world", "w30 w31 w32"]
    settings = SHORT | {"do_sample": False, "adapter_names": ["b"]}
    expected = transformers.pipeline("text-generation", stock, tokenizer=tokenizer)(texts, **settings)
    assert hf_paged.pipeline("text-generation", paged, tokenizer=tokenizer)(texts, **settings) == expected
    assert (paged.engine.stats().steps, paged.engine.stats().fallbacks) == (5, 0)


def test_samples_of_one_prompt_with_different_adapters_fall_back():
    stock, paged = pair()
    inputs = left_padded(PROMPTS[:2]) | SHORT | {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    with pytest.warns(UserWarning, match="one name for each prompt"):
        assert torch.equal(*(model.generate(**inputs, adapter_names=NAMES) for model in (paged, stock)))


def test_peft_may_be_imported_after_the_model_is_patched():
    program = """
import hf_paged, tests.tiny as tiny
model = hf_paged.patch(tiny.stock_model())
import peft
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
tiny.served(model, **tiny.left_padded([[5, 6]]), adapter_names=["default"], max_new_tokens=2)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


def test_switching_adapters_needs_no_new_probe(monkeypatch):
    stock, paged = pair()
    assert_rows_match(stock, paged)
    probes = []
    monkeypatch.setattr(admission, "_excess_error", lambda *args: probes.append(args))
    for model in (stock, paged):
        model.set_adapter("b")
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_rows_match(stock, paged, NAMES[::-1])
    with stock.disable_adapter(), paged.disable_adapter():
        assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert not probes
