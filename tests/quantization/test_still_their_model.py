import copy
import io
import pickle

import peft
import pytest
import torch
from safetensors.torch import save

import hf_paged
from tests.quantization.models import (
    TOKENS,
    assert_scores_like,
    bits_of,
    expanded,
    logits_of,
    quantized_model,
    wide_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}


def adapted(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


@pytest.mark.parametrize(("scheme", "most"), [("int8", 0.56), ("int4", 0.38)])
def test_one_small_copy_remains_with_the_head_tied(scheme, most):
    model = wide_model("llama-tied", hidden_size=128, intermediate_size=256).bfloat16()
    before = model.get_memory_footprint()
    for twin in (hf_paged.quantize(model, scheme), copy.deepcopy(model).float().to(torch.bfloat16)):
        twin.tie_weights()
        assert twin.lm_head.weight_packed is twin.model.embed_tokens.weight_packed
        assert twin.get_memory_footprint() < most * before
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in twin.parameters())


@pytest.mark.filterwarnings("ignore:quantize=")
@pytest.mark.parametrize(
    ("shape", "experts"), [("gpt2", None), ("mamba", None), ("mixtral", "grouped_mm"), ("gpt_oss", "eager")]
)
def test_forward_is_stocks_on_the_rounded_values(shape, experts):
    model = quantized_model(shape, experts_implementation=experts)
    stock = expanded(model)
    assert not bits_of(stock)
    torch.testing.assert_close(logits_of(model), logits_of(stock))
    with torch.inference_mode():
        torch.testing.assert_close(logits_of(model), logits_of(stock))


def test_copies_pickles_and_state_dicts():
    model = quantized_model("mixtral")
    stock = expanded(model)
    assert_scores_like(stock, model)
    torch.save(model.state_dict(), file := io.BytesIO())
    other = quantized_model("mixtral", seed=1)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert save(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other):
        assert torch.equal(logits_of(twin), logits_of(model))
        assert_scores_like(stock, twin)
    assert copy.deepcopy(model).to("meta").lm_head.weight.is_meta


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_lora_gets_stocks_gradients_and_autograd_keeps_no_expanded_weight(autocasts):
    model = quantized_model()
    stock, model, kept = adapted(expanded(model)), adapted(model), []
    for each in (stock, model):
        kept.clear()
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
        with hooks, torch.autocast("cpu", enabled=autocasts):
            loss = each(TOKENS, labels=TOKENS).loss
        loss.backward()
        has_mlp_weight = any(type(x) is torch.Tensor and sorted(x.shape) == [64, 128] for x in kept)
        assert has_mlp_weight == (each is stock)
    gradients = [[x.grad for x in each.parameters() if x.requires_grad] for each in (model, stock)]
    torch.testing.assert_close(*gradients)


def test_a_lora_generates_on_the_fused_path(tmp_path):
    model = quantized_model("phi3")
    base, stock = expanded(model), adapted(expanded(model))
    stock.save_pretrained(tmp_path)
    loaded = copy.deepcopy(model)
    loaded.load_adapter(str(tmp_path))
    for each in (adapted(model), loaded, hf_paged.quantize(hf_paged.patch(adapted(wide_model("phi3"))), "int4")):
        assert hf_paged.explain(each.eval()).path == "fused"
        assert_scores_like(stock, each)
        assert_scores_like(base, each, adapter="__base__")
    loaded.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_a_lora_rounds_again_and_says_so(safe_merge):
    model = quantized_model(scheme="int8")
    before, expected = logits_of(model), logits_of(adapted(expanded(model)))
    with pytest.warns(UserWarning, match="rounded again"):
        merged = adapted(model).merge_and_unload(safe_merge=safe_merge)
    assert len(bits_of(merged)) == 16
    assert (logits_of(merged) - expected).norm() < 0.1 * (before - expected).norm()


@pytest.mark.filterwarnings("ignore:a quantized weight was changed")
def test_a_write_through_any_view_reaches_the_codes():
    linear = quantized_model("gpt2", "int8").transformer.h[0].mlp.c_fc
    expected = linear.weight.clone()
    for weight in (linear.weight.data, expected):
        weight[:, 3] = 0
        weight.chunk(2)[1].mul_(2)
    torch.testing.assert_close(linear.weight.clone(), expected, atol=float(linear.weight_scale.abs().max()), rtol=0)
    linear.weight = torch.nn.Parameter(expected)
    assert [name for name, _ in linear.named_parameters()] == ["bias", "weight"]


@pytest.mark.filterwarnings("ignore:a quantized weight was changed")
@pytest.mark.parametrize("shape", ["llama-tied", "llama-gqa"])
def test_the_vocabulary_can_grow(shape):
    model = quantized_model(shape)
    before = logits_of(model)
    model.resize_token_embeddings(104)
    after = logits_of(model)
    assert after.shape[2] == model.config.vocab_size == 104
    torch.testing.assert_close(after[:, :, :97], before)
    assert_scores_like(expanded(model), model)


@pytest.mark.parametrize("shape", ["llama-tied", "gpt2", "mixtral"])
def test_a_plain_state_dict_is_rounded_as_it_loads(shape):
    model, plain = quantized_model(shape), wide_model(shape)
    with torch.no_grad():
        for weight in plain.parameters():
            weight.neg_()
    model.load_state_dict(plain.state_dict())
    assert torch.equal(logits_of(model), logits_of(hf_paged.quantize(plain, "int4")))
    with pytest.raises(RuntimeError, match="size mismatch for lm_head"):
        model.load_state_dict({"lm_head.weight": torch.zeros(5, 7)}, strict=False)


def test_an_adapter_brings_the_embedding_that_was_saved_with_it(tmp_path):
    trained = adapted(wide_model())
    trained.get_input_embeddings().weight.neg_()
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    loaded = peft.PeftModel.from_pretrained(quantized_model(scheme="int8"), tmp_path)
    assert torch.equal(logits_of(loaded), logits_of(hf_paged.quantize(trained, "int8")))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, modules_to_save=["lm_head", "embed_tokens"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
def test_adapters_that_need_plain_weights_train_if_they_come_first(config):
    model = peft.get_peft_model(wide_model(), config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    hf_paged.quantize(model, "int8")(TOKENS, labels=TOKENS).loss.backward()
    assert len(bits_of(model.get_base_model())) == 16
    assert all(weight.grad.any() for weight in trained)


def test_quantizing_twice():
    model = quantized_model()
    before = logits_of(model)
    assert torch.equal(logits_of(hf_paged.quantize(model, "int4")), before)
    with pytest.raises(ValueError, match="quantized already"):
        hf_paged.quantize(model, "int8")
    with pytest.raises(ValueError, match="'int8' or 'int4'"):
        hf_paged.quantize(model, 4)
