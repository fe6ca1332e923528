import copy
import gc
import io
import weakref

import accelerate
import peft
import pytest
import torch
import transformers

import hf_paged
from tests.tiny import assert_matches_stock, left_padded, model_pair, random_prompts, served, stock_model, stock_rows

PROMPTS = random_prompts(40, 7, 18)
SHORT = {"max_new_tokens": 6}


def loss_and_gradients(model):
    inputs = left_padded(PROMPTS)
    loss = model(**inputs, labels=inputs["input_ids"]).loss
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("shape", ["llama-gqa", "opt"])
def test_forward_and_gradients_stay_stock_after_calls_good_and_bad(shape):
    stock, paged = model_pair(shape)
    expected = loss_and_gradients(stock)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    with pytest.raises(ZeroDivisionError):
        paged.generate(**left_padded(PROMPTS), logits_processor=[lambda ids, scores: 1 / 0])
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert all(map(torch.equal, loss_and_gradients(paged), expected))
    assert all(map(torch.equal, loss_and_gradients(hf_paged.unpatch(paged)), expected))


def test_patching_is_idempotent_and_leaves_no_trace():
    stock, paged = model_pair()
    engine = paged.engine
    assert hf_paged.patch(paged) is paged
    assert paged.engine is engine
    assert not hasattr(stock, "engine")
    assert paged.state_dict().keys() == stock.state_dict().keys()
    assert hf_paged.patch(paged, hf_paged.PagedConfig(num_blocks=9)).engine.stats().blocks_total == 9
    hf_paged.unpatch(hf_paged.unpatch(paged))
    assert [type(module) for module in paged.modules()] == [type(module) for module in stock.modules()]
    assert vars(paged).keys() == vars(stock).keys()
    with pytest.raises(RuntimeError, match="unpatched"):
        engine.generate([hf_paged.Request([5])])


def test_copies_and_pickles_get_engines_of_their_own():
    stock, paged = model_pair(num_blocks=20)
    served(paged, **left_padded(PROMPTS), **SHORT)
    file = io.BytesIO()
    torch.save(paged, file)
    for twin in (copy.deepcopy(paged), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (twin.engine.stats().steps, twin.engine.stats().blocks_total) == (0, 20)
        assert_matches_stock(stock, twin, PROMPTS, **SHORT)


def test_saving_and_loading(tmp_path):
    stock, paged = model_pair()
    for name, model in (("stock", stock), ("paged", paged)):
        model.save_pretrained(tmp_path / name)
    stocks, ours = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("stock", "paged")
    )
    assert ours == stocks
    assert_matches_stock(stock, hf_paged.AutoModelForCausalLM.from_pretrained(tmp_path / "paged"), PROMPTS, **SHORT)


def test_another_architecture_stays_stock(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    with pytest.raises(ValueError, match="not GPT2LMHeadModel"):
        hf_paged.patch(model)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="stays stock"):
        assert type(hf_paged.AutoModelForCausalLM.from_pretrained(tmp_path)) is type(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].self_attn.k_proj.weight.data.mul_(-1),
        lambda model: model.load_state_dict(stock_model(seed=1).state_dict(), assign=True),
        lambda model: model.to(torch.bfloat16).to(torch.float32),
        lambda model: model.model.layers.__setitem__(1, stock_model(seed=1).model.layers[1]),
    ],
)
def test_nothing_outlives_a_call(change):
    stock, paged = model_pair()
    served(paged, **left_padded(PROMPTS), **SHORT)
    change(stock)
    change(paged)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert paged.engine.stats().prefix_hit_tokens == 0


def test_train_mode_with_checkpointing_and_no_dropout_is_served():
    stock, paged = model_pair()
    paged.gradient_checkpointing_enable()
    paged.model.layers[0].register_forward_hook(lambda *_: None)
    assert_matches_stock(stock, paged.train(), PROMPTS, **SHORT)


def test_float64_takes_the_reference_backend():
    stock, paged = model_pair()
    served(paged, **left_padded(PROMPTS), **SHORT)
    with pytest.warns(UserWarning, match="reference backend"):
        assert_matches_stock(stock.double(), paged.double(), PROMPTS, **SHORT)


def test_inference_mode_leaves_nothing_behind():
    _, paged = model_pair(frozen_weights=True)
    with torch.inference_mode():
        first = served(paged, **left_padded(PROMPTS), **SHORT)
    second = served(paged, **left_padded(PROMPTS), **SHORT)
    assert torch.equal(first, second)
    paged(second, labels=second).loss.backward()


@pytest.mark.parametrize("wraps_forward", [False, True])
def test_the_callers_autocast_applies(wraps_forward):
    stock, paged = model_pair()
    inputs = left_padded(PROMPTS) | {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    exact = stock.generate(**inputs).logits[0]
    if wraps_forward:
        paged.forward = torch.autocast("cpu", torch.bfloat16)(paged.forward)
    with torch.autocast("cpu", torch.bfloat16, enabled=not wraps_forward):
        logits = served(paged, **inputs).logits[0]
    assert torch.equal(logits, logits.bfloat16().float())
    torch.testing.assert_close(logits, exact, atol=0.3, rtol=0)


@pytest.mark.parametrize("patch_first", [False, True])
def test_layers_offloaded_by_accelerate(tmp_path, patch_first):
    stock = stock_model()
    paged = hf_paged.patch(copy.deepcopy(stock)) if patch_first else copy.deepcopy(stock)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    accelerate.dispatch_model(paged, places | {"model.layers.1": "disk"}, offload_dir=tmp_path)
    assert_matches_stock(stock, hf_paged.patch(paged), PROMPTS, **SHORT)
    inputs = left_padded(PROMPTS) | SHORT
    assert torch.equal(hf_paged.unpatch(paged).generate(**inputs), stock.generate(**inputs))


@pytest.mark.parametrize("frozen_weights", [False, True])
@pytest.mark.parametrize("shape", ["llama-gqa", "opt"])
def test_lora_adapters_switch_disable_and_merge(shape, frozen_weights):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    stock = peft.get_peft_model(stock_model(shape), config)
    stock.add_adapter("other", copy.deepcopy(config))
    paged = hf_paged.patch(copy.deepcopy(stock.eval()), hf_paged.PagedConfig(frozen_weights=frozen_weights))
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    with stock.disable_adapter(), paged.disable_adapter():
        assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    stock.set_adapter("other")
    paged.set_adapter("other")
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_matches_stock(stock.merge_and_unload(), paged.merge_and_unload(), PROMPTS, **SHORT)
    assert paged.engine.stats().prefix_hit_tokens == 0


def test_a_deleted_model_is_freed_without_a_collection():
    _, paged = model_pair(frozen_weights=True)
    gc.collect()
    gc.disable()
    try:
        served(paged, **left_padded(PROMPTS), **SHORT)
        weight = weakref.ref(paged.lm_head.weight)
        del paged
        assert weight() is None
    finally:
        gc.enable()


def test_a_model_made_from_a_patched_models_class():
    stock, paged = model_pair()
    twin = type(paged)(paged.config).eval()
    twin.load_state_dict(stock.state_dict())
    assert_matches_stock(stock, twin, PROMPTS, **SHORT)


def test_a_hook_gets_the_keyword_arguments_that_stock_passes():
    stock, paged = model_pair()
    positions = []
    paged.model.layers[0].register_forward_hook(
        lambda _, args, kwargs, output: positions.append(kwargs["position_ids"]), with_kwargs=True
    )
    assert_matches_stock(stock, paged, PROMPTS[1:2], **SHORT)
    assert positions[1].tolist() == [[7]]


def test_modules_that_hide_their_weights_are_called():
    stock, paged = model_pair()
    for model in (stock, paged):
        attention = model.model.layers[0].self_attn
        hiding = torch.nn.Identity()
        hiding.forward = attention.k_proj.forward
        attention.k_proj = hiding
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


@pytest.mark.parametrize("frozen_weights", [False, True])
def test_a_paused_stream_does_not_run_under_another_calls_adapter(frozen_weights):
    torch.manual_seed(0)
    stock = peft.get_peft_model(stock_model(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    paged = hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(block_size=2, frozen_weights=frozen_weights))
    settings = {"max_new_tokens": 12, "min_new_tokens": 12}
    streams = [paged.engine.stream(hf_paged.Request(prompt, **settings)) for prompt in PROMPTS]
    firsts = [next(stream) for stream in streams]
    with stock.disable_adapter(), paged.disable_adapter():
        inputs = left_padded(PROMPTS) | SHORT
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))
    for prompt, first, stream in zip(PROMPTS, firsts, streams, strict=True):
        assert [[token.token_id for token in (first, *stream)]] == stock_rows(stock, prompt, **settings)
    assert_matches_stock(stock, paged, PROMPTS, **settings)


def test_a_stream_starts_on_the_weights_of_that_moment():
    stock, paged = model_pair()
    stream = paged.engine.stream(hf_paged.Request(PROMPTS[0]))
    for parameter in (*stock.parameters(), *paged.parameters()):
        parameter.data = parameter.data * 1.3
    assert [[token.token_id for token in stream]] == stock_rows(stock, PROMPTS[0])


@pytest.mark.parametrize("frozen_weights", [False, True])
def test_a_stream_goes_on_with_the_weights_that_it_finds(frozen_weights):
    stock, paged = model_pair(frozen_weights=frozen_weights)
    stream = paged.engine.stream(hf_paged.Request(PROMPTS[0], max_new_tokens=9, eos_token_id=None))
    first = next(stream).token_id
    for parameter in (*stock.parameters(), *paged.parameters()):
        parameter.data = -parameter.data
    expected = stock_rows(stock, [*PROMPTS[0], first], max_new_tokens=8, eos_token_id=None)
    assert [[token.token_id for token in stream]] == expected
