import copy
import gc
import io
import pickle
import random
import threading
import weakref

import accelerate
import peft
import pytest
import torch
import transformers

import hf_paged
from tests.tiny import (
    EOS,
    PAD,
    VOCAB,
    assert_matches_stock,
    left_padded,
    model_pair,
    random_prompts,
    served,
    stock_model,
    stock_rows,
)

PROMPTS = random_prompts(40, 7, 18)
SHORT = {"max_new_tokens": 6}
SPECIAL = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS}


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


def test_another_decoder_is_served(tmp_path):
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=VOCAB, initializer_range=0.3, **SPECIAL)
    torch.manual_seed(0)
    stock = transformers.GPT2LMHeadModel(config).eval()
    stock.save_pretrained(tmp_path)
    assert_matches_stock(stock, hf_paged.AutoModelForCausalLM.from_pretrained(tmp_path), PROMPTS, **SHORT)


def test_what_is_not_a_decoder_stays_stock():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    with pytest.raises(ValueError, match="not T5ForConditionalGeneration"):
        hf_paged.patch(transformers.T5ForConditionalGeneration(config))


def test_loading_what_is_not_a_decoder_warns_at_the_callers_line(tmp_path):
    stock_model(is_encoder_decoder=True).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="stays stock") as caught:
        model = hf_paged.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(model) is transformers.LlamaForCausalLM
    assert [warning.filename for warning in caught if "hf_paged" in str(warning.message)] == [__file__]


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
    with pytest.warns(UserWarning, match="reference backend") as caught:
        for _ in range(2):
            outputs = paged.double().generate(**left_padded(PROMPTS[:1]), **SHORT)
    assert [warning.filename for warning in caught if "reference backend" in str(warning.message)] == [__file__]
    assert torch.equal(outputs, stock.double().generate(**left_padded(PROMPTS[:1]), **SHORT))
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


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


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_forward_compiles_after_a_call(fullgraph):
    torch.compiler.reset()
    stock, paged = model_pair()
    served(paged, **left_padded(PROMPTS), **SHORT)
    input_ids = torch.tensor(PROMPTS[1:2])
    compiled = torch.compile(paged, fullgraph=fullgraph, backend="eager")
    with torch.no_grad():
        assert torch.equal(compiled(input_ids, use_cache=False).logits, stock(input_ids, use_cache=False).logits)
    assert_matches_stock(stock, compiled, PROMPTS, **SHORT)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_after_a_call_works_beside_the_original(duplicate):
    stock, paged = model_pair()
    served(paged, **left_padded(PROMPTS), **SHORT)
    twin, input_ids = duplicate(paged), torch.tensor(PROMPTS[1:2])
    assert twin.engine.stats().steps == 0
    for model in (twin, paged):
        assert_matches_stock(stock, model, PROMPTS, **SHORT)
        assert torch.equal(model(input_ids).logits, stock(input_ids).logits)
    assert torch.equal(duplicate(paged.model)(input_ids)[0], stock.model(input_ids)[0])


def test_a_forward_on_another_thread_during_a_step_is_stock():
    stock, paged = model_pair()
    input_ids, logits, generating = torch.tensor(PROMPTS[1:2]), [], threading.current_thread()

    def forward_elsewhere(*_):
        if threading.current_thread() is generating:
            other = threading.Thread(target=lambda: logits.append(paged(input_ids).logits))
            other.start()
            other.join()

    paged.model.layers[0].register_forward_hook(forward_elsewhere)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert len(logits) == paged.engine.stats().steps
    assert all(torch.equal(seen, stock(input_ids).logits) for seen in logits)


def test_a_hook_may_call_the_model_itself():
    stock, paged = model_pair()
    input_ids, logits, inside = torch.tensor(PROMPTS[1:2]), [], threading.Lock()

    def call_again(*_):
        if inside.acquire(blocking=False):
            logits.append(paged(input_ids).logits)
            inside.release()

    paged.model.layers[0].register_forward_hook(call_again)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert len(logits) == paged.engine.stats().steps
    assert all(torch.equal(seen, stock(input_ids).logits) for seen in logits)


def test_the_probe_leaves_no_trace():
    _, paged = model_pair()
    fired = []
    for module in (paged, paged.model.embed_tokens, paged.model.layers[0], paged.lm_head):
        module.register_forward_pre_hook(lambda *_: fired.append("before"))
        module.register_forward_hook(lambda *_: fired.append("after"))
    states = torch.get_rng_state(), random.getstate()
    assert set(paged.engine.snapshot().model.findings.mismatches) == {"fused", "general"}
    assert fired == []
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    stats = vars(paged.engine.stats())
    assert {name for name, value in stats.items() if value} == {"backend", "blocks_total"}
