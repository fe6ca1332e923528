"""Files and models that compressed-tensors and torchao wrote, and ours as stock transformers reads them."""

import copy

import pytest
import torch
import transformers

import hf_paged
from tests.quantization.models import (
    PAIRS,
    assert_scores_like,
    bits_of,
    engine_logprobs,
    logits_of,
    quantized_model,
    stock_logprobs,
    wide_model,
)

pytestmark = pytest.mark.slow

stock_load = transformers.AutoModelForCausalLM.from_pretrained
load = hf_paged.AutoModelForCausalLM.from_pretrained
INT8_INPUTS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
SCHEMES = {
    "W8A8": {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": INT8_INPUTS},
    "W8A8-tensor": {"weights": {"num_bits": 8, "strategy": "tensor"}, "input_activations": INT8_INPUTS},
    "W8A16": {"weights": {"num_bits": 8, "strategy": "channel"}},
    "W8A16-asymmetric": {"weights": {"num_bits": 8, "strategy": "channel", "symmetric": False}},
    "W4A16": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 64}},
    "W4A16-asymmetric": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}},
}


def save_with_the_library(folder, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = wide_model("llama-biases")
    config = QuantizationConfig(config_groups={"all": scheme | {"targets": ["Linear"]}}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.detach().view(*module.weight_scale.shape, -1)
            scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), module.quantization_scheme.weights)
            module.weight_scale.data = scales
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def with_stocks_weights(folder):
    """A plain model with the weights as the library expands them, and without its rounding of the activations."""
    logits_of(library := stock_load(folder))
    plain = wide_model("llama-biases")
    assert not plain.load_state_dict(library.state_dict(), strict=False).missing_keys
    return plain


@pytest.mark.parametrize("name", SCHEMES)
def test_the_librarys_checkpoints_run_fused_and_can_be_saved_again(tmp_path, name):
    save_with_the_library(tmp_path / "theirs", SCHEMES[name])
    stock = with_stocks_weights(tmp_path / "theirs")
    for model in (load(tmp_path / "theirs"), hf_paged.patch(stock_load(tmp_path / "theirs"))):
        assert list(bits_of(model).values()) == [SCHEMES[name]["weights"]["num_bits"]] * 14
        assert hf_paged.explain(model).path == "fused"
        assert_scores_like(stock, model)
        torch.testing.assert_close(logits_of(model), logits_of(stock))
        model.save_pretrained(tmp_path / "ours")
        torch.testing.assert_close(logits_of(stock_load(tmp_path / "ours")), logits_of(stock))


@pytest.mark.parametrize(
    "weights", [{"num_bits": 8, "type": "float", "strategy": "channel"}, {"num_bits": 4, "group_size": 16}]
)
@pytest.mark.filterwarnings("ignore:weights whose groups")
def test_its_other_schemes_give_stocks_answers(tmp_path, weights):
    save_with_the_library(tmp_path, {"weights": weights})
    model = load(tmp_path)
    assert not bits_of(model)
    torch.testing.assert_close(engine_logprobs(model), stock_logprobs(stock_load(tmp_path)), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:compressed-tensors has no place", "ignore:You passed")
@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("shape", ["llama-tied", "llama-biases", "opt", "gpt_neox", "gpt2", "mixtral", "qwen2_moe"])
def test_stock_loads_what_we_save(tmp_path, shape, scheme):
    model = quantized_model(shape, scheme)
    model.save_pretrained(tmp_path)
    stock, info = stock_load(tmp_path, output_loading_info=True)
    assert not any(info.values())
    at_once = stock_load(tmp_path, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False))
    for each in (stock, at_once):
        torch.testing.assert_close(logits_of(each), logits_of(model), atol=1e-4, rtol=0)


def torchao_configs():
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, PerGroup

    return (
        Int8WeightOnlyConfig(),
        Int8WeightOnlyConfig(granularity=PerGroup(32)),
        Int8DynamicActivationInt8WeightConfig(),
    )


def with_torchaos_values(model):
    plain = wide_model("llama-biases")
    plain.load_state_dict({name: x.dequantize() for name, x in model.state_dict().items()})
    return plain


@pytest.mark.parametrize("index", range(3))
def test_torchaos_int8_runs_fused_from_its_files(tmp_path, index):
    wide_model("llama-biases").save_pretrained(tmp_path / "plain")
    config = transformers.TorchAoConfig(torchao_configs()[index])
    stock_load(tmp_path / "plain", quantization_config=config).save_pretrained(tmp_path / "torchao")
    model = load(tmp_path / "torchao")
    explanation = hf_paged.explain(model)
    assert (explanation.path, explanation.quantized) == ("fused", "14 of 16 matrices in int8")
    assert_scores_like(with_torchaos_values(model), model)
    assert type(model.model.layers[0].mlp.up_proj.weight).__name__ == "Int8Tensor"
    with pytest.raises(ValueError, match="another library"):
        hf_paged.quantize(model, "int8")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_lora_on_torchao_stays_fused_and_a_change_of_its_codes_is_seen():
    import peft
    from torchao.quantization import quantize_

    quantize_(model := wide_model("llama-biases"), torchao_configs()[0])
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(model, config).eval()
    model = hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(frozen_weights=True))
    assert hf_paged.explain(model).path == "fused"
    assert_scores_like(stock, model)
    prompt = [hf_paged.Request(PAIRS[1][1] * 2, max_new_tokens=1)]
    model.engine.generate(prompt)
    model.lm_head.weight.qdata.zero_()
    before = model.engine.stats().prefix_hit_tokens
    model.engine.generate(prompt)
    assert model.engine.stats().prefix_hit_tokens == before


def test_torchaos_other_tensors_are_called_as_they_are():
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    quantize_(stock := wide_model(), IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32)))
    model = hf_paged.patch(copy.deepcopy(stock))
    assert hf_paged.explain(model).path == "general"
    torch.testing.assert_close(engine_logprobs(model), stock_logprobs(stock), atol=1e-4, rtol=0)
