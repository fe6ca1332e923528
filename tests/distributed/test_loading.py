import copy
import json
import pickle

import pytest
import torch
import transformers
from torch import distributed

import hf_paged
from hf_paged.distributed.checkpoint import Checkpoint
from tests.distributed.ranks import on_ranks, saved, sharded
from tests.tiny import assert_matches_stock, left_padded, random_prompts, served, stock_model

PROMPTS = random_prompts(5, 11)


def save_as_bin(stock, folder, num_files):
    """As OPT's checkpoints are: without the head, and without the prefix `model.`."""
    stock.config.save_pretrained(folder)
    tensors = list(stock.model.state_dict().items())
    if num_files == 1:
        return torch.save(dict(tensors), folder / "pytorch_model.bin")
    files = {f"part-{index}.bin": dict(tensors[index::num_files]) for index in range(num_files)}
    for name, part in files.items():
        torch.save(part, folder / name)
    weight_map = {key: name for name, part in files.items() for key in part}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def check_formats(folders):
    for folder in folders:
        model = sharded(folder)
        assert_matches_stock(stock_model("opt-350m"), model, PROMPTS, max_new_tokens=8)
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in model.parameters())


def test_safetensors_and_bin_files_single_and_sharded(tmp_path):
    stock, folders = stock_model("opt-350m"), [tmp_path / name for name in "abcd"]
    stock.save_pretrained(folders[0])
    stock.save_pretrained(folders[1], max_shard_size="10KB")
    assert len(list(folders[1].glob("*.safetensors"))) > 1
    save_as_bin(stock, folders[2], 1)
    save_as_bin(stock, folders[3], 3)
    on_ranks(2, check_formats, folders)


def elements_read(folder):
    read, counts = Checkpoint.read, []
    Checkpoint.read = lambda *arguments: counts.append((part := read(*arguments)).numel()) or part
    held = sum(x.numel() for x in sharded(folder).parameters())
    assert sum(counts) == held
    return held


def test_the_ranks_read_each_weight_once_between_them_but_for_the_norms(tmp_path):
    sizes = {name: x.numel() for name, x in saved(tmp_path, "llama-biases").named_parameters()}
    norms = sum(size for name, size in sizes.items() if "norm" in name)
    assert sum(on_ranks(2, elements_read, tmp_path)) == sum(sizes.values()) + norms


def check_arguments(folder):
    def load(**stock):
        return hf_paged.AutoModelForCausalLM.from_pretrained(folder, tp_size=2, **stock)

    model = load(device_map="auto", rms_norm_eps=0.5)
    assert (model.dtype, model.config.rms_norm_eps, model.generation_config.max_new_tokens) == (torch.bfloat16, 0.5, 3)
    assert served(model, **left_padded(PROMPTS), min_new_tokens=3).shape == (2, 14)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    assert_matches_stock(stock, load(dtype="float32"), PROMPTS)
    assert_matches_stock(stock, load().float(), PROMPTS)
    for stock_arguments, message in (
        ({"output_loading_info": True}, "output_loading_info.*cannot be combined with tp_size"),
        ({"device_map": {"": 0}}, "leave out device_map"),
        ({"dtype": "int8"}, "floating-point"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"intermediate_size": 64}, r"\(48, 32\) in the checkpoint"),
        ({"paged_config": hf_paged.PagedConfig(block_size=4 << distributed.get_rank())}, "the ranks differ"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            load(**stock_arguments)


def test_stocks_arguments_apply_or_are_refused(tmp_path):
    stock = stock_model().bfloat16()
    stock.generation_config.max_new_tokens = 3
    stock.save_pretrained(tmp_path)
    on_ranks(2, check_arguments, tmp_path)


def check_refusals(folder):
    import peft

    model, inputs = sharded(folder), left_padded(PROMPTS)
    for attempt, message in (
        (lambda: model.save_pretrained(folder / "copy"), "cannot be saved"),
        (model.state_dict, "state_dict"),
        (lambda: model.resize_token_embeddings(200), "resized"),
        (lambda: model(**inputs, labels=inputs["input_ids"]), r"forward\(\) or training"),
        (lambda: model(inputs_embeds=torch.zeros(1, 3, 32)), "sharded"),
        (lambda: copy.deepcopy(model), "cannot be copied"),
        (lambda: pickle.dumps(model), "cannot be copied"),
        (lambda: hf_paged.unpatch(model), "cannot be made stock"),
        (lambda: model.generate(**inputs, max_new_tokens=2, guidance_scale=2.0), "guidance_scale.*tp_size=1"),
    ):
        with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
            attempt()
    assert not (folder / "copy").exists()
    assert_matches_stock(stock_model(), model, PROMPTS, max_new_tokens=4)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], task_type="CAUSAL_LM")).eval()
    with pytest.raises(ValueError, match="sharded layer has been wrapped"):
        adapted.generate(**inputs, max_new_tokens=2)


def test_what_needs_whole_weights_raises_and_leaves_the_model_working(tmp_path):
    saved(tmp_path)
    on_ranks(2, check_refusals, tmp_path)


@pytest.mark.parametrize(
    ("tp_size", "message"),
    [
        (2, "needs 2 processes, and this run has 1.*torchrun --standalone --nproc-per-node 2"),
        (5, "4 attention heads; use at most tp_size=4.*--nproc-per-node 4"),
        (0, "at least 1"),
        ("2", "an integer"),
    ],
)
def test_a_wrong_tp_size_is_refused_before_any_weights_load(tmp_path, tp_size, message):
    stock_model().config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        hf_paged.AutoModelForCausalLM.from_pretrained(tmp_path, tp_size=tp_size, device_map="cpu")


def test_files_that_cannot_be_sliced_are_named(tmp_path):
    torch.save({"x": torch.zeros(1)}, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "cut.safetensors").write_bytes(b"\x40" + bytes(20))
    for name, message in (("old.bin", "old.bin.*save_pretrained"), ("cut.safetensors", "cut.safetensors is damaged")):
        with pytest.raises(OSError, match=message):
            Checkpoint([str(tmp_path / name)])
