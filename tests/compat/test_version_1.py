"""What users pickled with release 0.1.0 (commit f4b0b23) still loads. That release wrote the files in version_1/."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import hf_paged
from tests.tiny import assert_matches_stock, model_pair, random_prompts, stock_model, token_ids

FOLDER = Path(__file__).with_name("version_1")
CONFIG = hf_paged.PagedConfig(block_size=4, num_blocks=40, preemption="swap")
SHAPES = {"llama": "llama-gqa", "opt": "opt", "mistral": "mistral", "qwen2": "qwen2"}
PROMPTS = random_prompts(9, 20)


def load(family):
    """The files also name transformers' own classes, as 5.27.1 had them, so each version's fields are filled in."""
    if family != "opt" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("an older transformers cannot unpickle the kernel hooks that 5.27.1 put into this model")
    model = torch.load(FOLDER / f"{family}.pt", weights_only=False)
    for field, default in vars(transformers.GenerationConfig()).items():
        vars(model.generation_config).setdefault(field, default)
    return model


@pytest.mark.parametrize("family", SHAPES)
def test_a_patched_model(family):
    stock, model = stock_model(SHAPES[family], num_hidden_layers=1), load(family)
    assert model.engine.config == CONFIG
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_matches_stock(stock, twin, PROMPTS, max_new_tokens=6)
    hf_paged.unpatch(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert not [name for name in vars(model) if "paged" in name]


def test_a_config_requests_and_their_seeded_results():
    values = pickle.loads((FOLDER / "values.pkl").read_bytes())
    assert values["config"] == CONFIG
    results = load("llama").engine.generate(values["requests"])
    assert token_ids(results) == token_ids(values["results"])
    assert results[0].outputs[1].logprobs == pytest.approx(values["results"][0].outputs[1].logprobs, abs=1e-4)
    assert results[1].outputs[0].score == pytest.approx(values["results"][1].outputs[0].score, abs=1e-4)


def test_a_process_that_has_not_imported_the_package_can_load_a_model():
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).engine.config.num_blocks)"
    assert subprocess.check_output([sys.executable, "-c", code, FOLDER / "opt.pt"], text=True).strip() == "40"


@pytest.mark.parametrize("shape", ["llama-gqa", "opt"])
def test_a_new_pickle_names_one_function_of_ours(shape):
    stock, paged = model_pair(shape)
    assert_matches_stock(stock, paged, PROMPTS, max_new_tokens=2)
    names = {name for code, name, _ in pickletools.genops(pickle.dumps(paged, protocol=2)) if code.name == "GLOBAL"}
    assert {name for name in names if "hf_paged" in name} == {"hf_paged.pickling new_patched_model"}
