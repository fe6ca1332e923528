import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hf_paged
from hf_paged.distributed.checkpoint import Checkpoint
from hf_paged.quantization import rounding
from tests.quantization.models import PAIRS, bits_of, logits_of, quantized_model, wide_model

load = hf_paged.AutoModelForCausalLM.from_pretrained


def assert_same_tensors(model, expected):
    own, others = model.state_dict(), expected.state_dict()
    assert own.keys() == others.keys()
    assert [name for name in own if not torch.equal(own[name], others[name])] == []
    assert model.get_memory_footprint(return_buffers=False) == expected.get_memory_footprint(return_buffers=False)


@pytest.mark.parametrize(
    ("shape", "scheme"),
    [("llama-tied", "int8"), ("llama-biases", "int4"), ("gpt2", "int4"), ("mixtral", "int4"), ("gpt_oss", "int8")],
)
def test_loading_gives_what_quantizing_the_loaded_model_gives(tmp_path, shape, scheme):
    wide_model(shape).save_pretrained(tmp_path, max_shard_size="100KB")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16")
    model = load(tmp_path, dtype="bfloat16", quantize=scheme)
    assert_same_tensors(model, hf_paged.quantize(stock, scheme))
    assert [x.requires_grad for x in model.parameters()] == [x.requires_grad for x in stock.parameters()]
    assert model.generation_config == stock.generation_config
    assert not model.training


def test_loading_reads_a_few_rows_at_a_time(tmp_path, monkeypatch):
    wide_model("mixtral").save_pretrained(tmp_path)
    expected, read, sizes = load(tmp_path, quantize="int4"), Checkpoint.read, []
    monkeypatch.setattr(rounding, "_CHUNK", 1024)
    monkeypatch.setattr(Checkpoint, "read", lambda *given: sizes.append((part := read(*given)).numel()) or part)
    assert_same_tensors(load(tmp_path, quantize="int4"), expected)
    assert max(sizes) == 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_quantizing_a_loaded_model_lets_go_of_its_weights_and_their_file(tmp_path):
    wide_model().save_pretrained(tmp_path)
    model = load(tmp_path)
    model.engine.score(PAIRS)
    hf_paged.quantize(model, "int4")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_stocks_arguments_apply(tmp_path):
    wide_model().save_pretrained(tmp_path)
    model = load(tmp_path, quantize="int8", rms_norm_eps=0.5, attn_implementation="eager", device_map="auto")
    assert (model.config.rms_norm_eps, model.config._attn_implementation) == (0.5, "eager")
    with pytest.warns(UserWarning, match="loaded at full size.*output_loading_info"):
        other, info = load(tmp_path, quantize="int8", output_loading_info=True)
    assert not info["missing_keys"]
    assert_same_tensors(other, model)


def test_an_unknown_scheme_is_refused_before_anything_loads(tmp_path):
    with pytest.raises(ValueError, match=r"'awq'.*'int8' or 'int4'"):
        load(tmp_path / "absent", quantize="awq")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "scheme"), [("llama-tied", "int4"), ("llama-biases", "int8"), ("mixtral", "int4")])
def test_a_saved_model_loads_as_it_was(tmp_path, shape, scheme, dtype):
    model = hf_paged.quantize(wide_model(shape).to(dtype), scheme)
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        assert_same_tensors(load(folder), model)
    assert_same_tensors(load(folder, quantize=scheme), model)
    with pytest.raises(ValueError, match="quantized already"):
        load(folder, quantize={"int4": "int8", "int8": "int4"}[scheme])


def test_the_files_are_compressed_tensors_with_a_plain_embedding(tmp_path):
    quantized_model("mixtral").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    assert (config["quant_method"], config["format"]) == ("compressed-tensors", "pack-quantized")
    assert (group["targets"], group["weights"]["num_bits"], group["weights"]["group_size"]) == (["Linear"], 4, 32)
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} <= set(config["ignore"])
    tensors, expert = load_file(tmp_path / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.3.w1"
    assert (tensors[f"{expert}.weight_packed"].shape, tensors[f"{expert}.weight_packed"].dtype) == (
        (128, 8),
        torch.int32,
    )
    assert tensors[f"{expert}.weight_shape"].tolist() == [128, 64]
    assert tensors["model.embed_tokens.weight"].dtype == torch.float32


@pytest.mark.parametrize("shape", ["gpt2", "gpt_oss"])
def test_transposed_weights_are_saved_expanded_and_rounded_again(tmp_path, shape):
    model = quantized_model(shape, "int8")
    with pytest.warns(UserWarning, match="saved at full size"):
        model.save_pretrained(tmp_path)
    again = load(tmp_path, attn_implementation="eager")
    assert bits_of(again) == bits_of(model)
    torch.testing.assert_close(logits_of(again), logits_of(model))
