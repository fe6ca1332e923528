import shutil
import subprocess
import sys

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.setting import ROOT
from benchmarks.table import markdown_table


def compare(*flags):
    command = [sys.executable, "-m", "benchmarks.compare", "--scale", "0.03", "--rounds", "1", *map(str, flags)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The workloads need a vocabulary of 30,000."""
    config = LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def test_a_lead_is_the_median_of_the_rounds_ratios():
    rates = {"ours": {"a": [10, 40, 30], "b": [1, 1, 1]}, "peer": {"a": [5, 10, 30], "b": []}}
    assert markdown_table(rates, {"ours": 1, "peer": 2}).splitlines()[2:] == [
        "| ours | 30.0 | 1.0 | 1.0 |",
        "| peer | 10.0 | none | 2.0 |",
        "| ours over peer | 2.00 (1.00 to 4.00) |  |  |",
    ]


@pytest.mark.slow
def test_stock_and_another_checkout_run_every_workload(model, tmp_path):
    shutil.copytree(ROOT / "hf_paged", tmp_path / "hf_paged")
    with (tmp_path / "hf_paged/__init__.py").open("a") as file:
        file.write(f"open({str(tmp_path / 'imports')!r}, 'a').write('once')\n")
    done = compare("--model", model, "--baseline", tmp_path, "--engines", "stock")
    assert done.returncode == 0, done.stderr
    names = [line.split("|")[1].strip() for line in done.stdout.splitlines()[2:]]
    assert names == ["hf_paged", "baseline", "stock", "hf_paged over baseline", "hf_paged over stock"]
    assert "none" not in done.stdout
    assert (tmp_path / "imports").read_text() == "once"


def test_what_is_not_set_up_is_named(model, tmp_path):
    assert "benchmarks.setup_peers openvino" in compare("--engines", "openvino", "--peers", tmp_path).stderr
    assert "has no compiled kernels" in compare("--model", model, "--baseline", tmp_path).stderr
