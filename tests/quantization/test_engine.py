"""Quantized models on the engine, against stock transformers with the same values in plain weights."""

import pytest
import torch

import hf_paged
from hf_paged import PagedConfig, Request
from hf_paged.cli import main
from hf_paged.models.fused import describe
from hf_paged.quantization.tensor import QuantizedTensor
from tests.cli.tiny_checkpoint import tiny_tokenizer
from tests.quantization.models import (
    PAIRS,
    assert_scores_like,
    bits_of,
    engine_logprobs,
    expanded,
    quantized_model,
    stock_logprobs,
    wide_model,
)
from tests.tiny import FUSED_KINDS, KINDS, assert_matches_stock, random_prompts, token_ids

PROMPTS = random_prompts(5, 19, 3)
QUICK = ("llama-tied", "gpt2", "phi3", "mixtral", "olmo2", "gpt_oss")
SHAPES = [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in ("opt", *KINDS) if x not in QUICK)]
NARROW = {"phi3-longrope": {"hidden_size": 32}, "bamba": {"hidden_size": 32}}


@pytest.mark.filterwarnings("ignore:quantize=")
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_read_the_codes_on_the_plain_models_path(shape, monkeypatch):
    model = quantized_model(shape, **NARROW.get(shape, {}))
    stock = expanded(model)
    assert hf_paged.explain(model).path == ("general" if shape in KINDS.keys() - FUSED_KINDS else "fused")
    assert_scores_like(stock, model)
    if shape in QUICK:
        monkeypatch.setattr(QuantizedTensor, "__torch_dispatch__", None)
        assert_scores_like(stock, model)


def test_the_comparison_tells_the_unquantized_weights_apart():
    assert (stock_logprobs(wide_model()) - engine_logprobs(quantized_model())).abs().median() > 0.05


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_the_reference_backend_gives_stocks_tokens(scheme):
    model = hf_paged.patch(quantized_model("llama-biases", scheme), PagedConfig(backend="reference"))
    assert_matches_stock(expanded(model), model, PROMPTS, max_new_tokens=6, num_beams=2)


def test_an_answer_does_not_depend_on_its_batch():
    model = quantized_model().bfloat16()
    requests = [Request(prompt, max_new_tokens=12, do_sample=True, seed=1) for prompt in PROMPTS]
    alone = [row for request in requests for row in token_ids(model.engine.generate([request]))]
    assert token_ids(model.engine.generate(requests)) == alone


def test_a_wrong_description_still_fails_admission(monkeypatch):
    monkeypatch.setattr(describe, "as_activation", lambda module: "relu")
    assert "differs from the eager forward" in str(
        hf_paged.explain(quantized_model("gpt2", activation_function="silu"))
    )


def test_a_huge_feature_does_not_fail_admission():
    """As in GPT-2, whose head gets features hundreds of times the size of the others."""
    model = wide_model("gpt2")
    with torch.no_grad():
        model.transformer.ln_f.bias[5], model.lm_head.weight[:, 5] = 100, 0
    assert hf_paged.explain(hf_paged.quantize(model, "int8")).path == "fused"


def test_a_shape_that_the_scheme_cannot_take_stays_with_one_warning():
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.down_proj\.weight and 1 more.*multiple of 32") as caught:
        model = quantized_model(intermediate_size=48)
    assert len(caught) == 1
    assert type(model.model.layers[0].mlp.down_proj.weight) is torch.nn.Parameter
    assert_scores_like(expanded(model), model)
    explanation = hf_paged.explain(hf_paged.patch(model, PagedConfig(kv_cache_dtype="int8")))
    assert explanation.path == "fused"
    assert str(explanation).endswith("quantized: 9 of 16 matrices in int4, 5 in int8, the cache in int8")


def test_routers_and_tables_of_positions_stay():
    assert not [name for name in bits_of(quantized_model("qwen2_moe")) if name.endswith("gate.weight")]
    assert "transformer.wpe.weight" not in bits_of(quantized_model("gpt2"))


def test_quantizing_between_calls_is_noticed():
    model = hf_paged.patch(wide_model(), PagedConfig(frozen_weights=True))
    model.engine.score(PAIRS)
    assert hf_paged.quantize(model, "int4") is model
    assert_scores_like(expanded(model), model)


def test_the_commands_and_the_pipeline(tmp_path, capsys):
    wide_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--quantize", "int8"]) == 0
    assert "16 of 16 matrices in int8" in capsys.readouterr().out
    pipe = hf_paged.pipeline("text-generation", tmp_path, dtype="bfloat16", model_kwargs={"quantize": "int4"})
    assert (pipe.model.dtype, set(bits_of(pipe.model).values())) == (torch.bfloat16, {4, 8})
    assert bits_of(hf_paged.pipeline("text-generation", tmp_path, quantize="int4").model) == bits_of(pipe.model)
    answer = pipe("Hello", max_new_tokens=4, do_sample=False)
    assert pipe.model.engine.stats().steps
    pipe.save_pretrained(tmp_path / "saved")
    again = hf_paged.pipeline("text-generation", str(tmp_path / "saved"))
    assert bits_of(again.model) == bits_of(pipe.model)
    assert again("Hello", max_new_tokens=4, do_sample=False) == answer
