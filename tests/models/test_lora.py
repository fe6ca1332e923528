"""LoRA adapters against stock PEFT: on the fused path, in the model's own code, and row by row."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import hf_paged
from hf_paged import PagedConfig, Request
from hf_paged.ops import layers
from hf_paged.ops.cpu import adapters as native_adapters
from hf_paged.runner import admission
from tests.tiny import (
    EOS,
    PAD,
    VOCAB,
    assert_matches_stock,
    left_padded,
    random_prompts,
    served,
    stock_model,
    stock_rows,
    token_ids,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPTS = random_prompts(5, 19, 3, 9)
NAMES = ["b", "__base__", "a", "b"]
SHORT = {"max_new_tokens": 5}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def other_family(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    tokens = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens, initializer_range=0.2)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def adapted(base=None, **settings):
    """Adapter "a" is active, and "b" has another rank and scaling."""
    settings = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | settings
    torch.manual_seed(0)
    model = peft.get_peft_model(base or stock_model(), peft.LoraConfig(r=8, **settings), "a")
    model.add_adapter("b", peft.LoraConfig(r=19, lora_alpha=30, **settings))
    for name, parameter in model.named_parameters():
        if "lora_" in name and "magnitude" not in name:
            parameter.data.normal_(0, 0.2)
    return model.eval()


def pair(base=None, config=None, **settings):
    stock = adapted(base, **settings)
    return stock, hf_paged.patch(copy.deepcopy(stock), config)


def assert_rows_match(stock, paged, names=NAMES, **settings):
    inputs = left_padded(PROMPTS) | SHORT | settings | {"adapter_names": names}
    assert torch.equal(served(paged, **inputs), stock.generate(**inputs))


def alone(stock, prompt, name):
    return stock_rows(stock, prompt, **SHORT, **({"adapter_names": [name]} if name else {}))[0]


@pytest.fixture
def native_only(monkeypatch):
    """Fails any step that runs described layers one operation at a time."""

    def refuse(*args, **kwargs):
        raise AssertionError("the native layer stack did not run")

    monkeypatch.setattr(layers, "add_adapters", refuse)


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
    stock, paged = pair(stock_model(family) if "-" in family else other_family(family), **settings)
    assert hf_paged.explain(paged, adapter_names=NAMES).path == "fused"
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_rows_match(stock, paged)
    for model in (stock, paged):
        model.base_model.set_adapter(["a", "b"])
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


@pytest.mark.parametrize("path", ["reference", "hooked layer", "general", "small steps"])
def test_the_other_paths_apply_adapters(path):
    config = {"reference": PagedConfig(backend="reference"), "small steps": PagedConfig(max_batch_tokens=7)}.get(path)
    base = other_family("olmo2") if path == "general" else None
    stock, paged = pair(base, config, target_modules=["q_proj", "gate_proj", "down_proj", "lm_head"])
    if path == "hooked layer":
        paged.get_base_model().model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_rows_match(stock, paged)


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
    [{"use_dora": True}, {"target_modules": ["embed_tokens", "q_proj"]}, {"modules_to_save": ["lm_head"]}, "hook"],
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


def test_the_probe_sees_a_mistake_that_fresh_adapters_would_hide(monkeypatch):
    paged = hf_paged.patch(peft.get_peft_model(stock_model(), peft.LoraConfig(target_modules="all-linear")).eval())
    struct = native_adapters.struct
    monkeypatch.setattr(native_adapters, "struct", lambda term: struct(term._replace(scale=2 * term.scale)))
    with paged.disable_adapter(), pytest.warns(UserWarning, match="the fused path differs"):
        served(paged, **left_padded(PROMPTS), **SHORT)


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
