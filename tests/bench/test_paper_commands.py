import json
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_paged.bench.paper import measured, microbenchmarks, simulated
from hf_paged.bench.serving.model_configs import CONFIGS, SMALL_MODEL
from hf_paged.bench.serving.server import SYSTEMS
from hf_paged.bench.serving.workloads import WORKLOADS, Workload
from hf_paged.cli import main
from tests.tiny import stock_model


@pytest.fixture
def report(capsys):
    def run(command):
        assert main(["bench", *command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def saved_model(tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 5, "b": 6}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    stock_model().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("system", SYSTEMS)
def test_simulate_serves_every_workload_on_every_system(report, system, workload):
    run = report(f"simulate --model opt-13b --system {system} --workload {workload} --rate 2 --duration 3 --seed 1")
    assert (run["kind"], run["completed"], run["kv_tokens"]) == ("simulated", 6, 15_700)
    assert 1 <= run["mean_batch"] <= 6 and 0 < run["kv_utilization"] < 1 and run["normalized_latency"] > 0.016


def test_the_seed_fixes_a_simulation(report):
    first, again, other = (
        report(f"simulate --workload alpaca --beams 4 --rate 9 --duration 2 --seed {s}") for s in "112"
    )
    assert first == again and first["blocks_saved"] != other["blocks_saved"]


def test_the_users_own_config_and_hardware_count(report, tmp_path):
    config = CONFIGS["llama-13b"] | {"num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    command = f"simulate --model {tmp_path} --workload alpaca --rate 0.1 --duration 10"
    plain, faster, larger = (
        report(f"{command} {flags}") for flags in ("", "--memory-bandwidth 3110", "--gpu-memory 80")
    )
    assert faster["normalized_latency"] == pytest.approx(plain["normalized_latency"] / 2, rel=0.01)
    assert larger["kv_tokens"] - plain["kv_tokens"] == pytest.approx(0.95 * 40e9 / (40 * 2 * 8 * 128 * 2), abs=1)


@pytest.mark.parametrize("command", ["simulate", "measure"])
def test_a_dataset_is_tokenized_by_the_models_tokenizer(report, saved_model, command):
    (dataset := saved_model / "data.jsonl").write_text('{"instruction": "a b a", "output": "b b"}\n')
    run = report(f"{command} --model {saved_model} --dataset {dataset} --rate 1 --duration 1 --kv-tokens 64")
    assert 3 / 16 < run["kv_utilization"] < 4 / 16  # One step with the prompt, and one with a token more.


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("simulate --model opt-66b --gpus 1", "raise --gpus"),
        ("simulate --system orca-max --kv-tokens 2000", "reserves 1 x 2048 KV slots"),
        ("simulate --kv-tokens 100", "give the cache more memory"),
        ("simulate --kv-tokens 1", "give the cache more memory"),
        ("measure --model {folder}/config.json --kv-tokens 1", "give the cache more memory"),
        ("measure --model {folder}/config.json --kv-tokens 32", "give the cache more memory"),
        ("simulate --workload prefix-341 --max-length 300", "raise --max-length"),
        ("simulate --model {folder}/absent.json", "cannot read"),
        ("simulate --model {folder}/tokenizer.json", "model_type=None"),
        ("simulate --tokenizer {folder}", "add --dataset"),
        ("paper --output {folder}/config.json", "give another --output"),
    ],
)
def test_bad_input_gets_one_line(capsys, saved_model, command, message):
    capsys.readouterr()
    assert main(["bench", *command.format(folder=saved_model).split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "fast"])
def test_a_rate_must_be_a_positive_number(capsys, value):
    with pytest.raises(SystemExit):
        main(["bench", "simulate", f"--rate={value}"])
    assert "expected a positive number" in capsys.readouterr().err


@pytest.mark.slow
def test_paper_writes_every_figure(capsys, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(CONFIGS, SMALL_MODEL, stock_model(max_position_embeddings=512).config.to_dict())
    monkeypatch.setattr(measured, "_WORKLOAD", Workload(8, 8))
    monkeypatch.setattr(microbenchmarks, "_HEADS", 2)
    monkeypatch.setattr(microbenchmarks, "_MATRIX", (256, 64))
    for module, seconds in ((measured, 0.05), (simulated, 0.3)):
        rig = module.Rig
        monkeypatch.setattr(module, "Rig", lambda *args, rig=rig, s=seconds: replace(rig(*args), duration=lambda _: s))

    assert main(["bench", "paper", "--quick", "--output", str(tmp_path)]) == 0
    stems = [f"figure-{n}-simulated" for n in (2, 12, 13, 14, 15, 16, 17, "18b", "19b")]
    stems += [f"figure-{n}-measured" for n in (12, "18a", "18b", 19)] + ["simulator-check-measured"]
    assert {path.name for path in tmp_path.iterdir()} == {stem + end for stem in stems for end in (".json", ".png")}
    assert all(stem.endswith(json.loads((tmp_path / f"{stem}.json").read_text())["kind"]) for stem in stems)
    assert "| Paper | 20.4 | 26.8 | 38.2 | 96.3 |" in capsys.readouterr().out
