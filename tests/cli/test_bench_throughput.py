import json

import pytest
import torch

import hf_paged
from hf_paged.bench import throughput
from hf_paged.cli import main
from tests.tiny import VOCAB, model_pair, stock_model

SMALL = ["bench", "throughput", "--num-requests", "5", "--prompt-tokens", "20", "--new-tokens", "4", "--rounds", "1"]


def test_the_workload_is_seeded_and_ragged():
    tasks = throughput.ragged_tasks(200, 8, 4, VOCAB, seed=1)
    assert tasks == throughput.ragged_tasks(200, 8, 4, VOCAB, seed=1) != throughput.ragged_tasks(200, 8, 4, VOCAB, 2)
    assert {len(task.prompt) for task in tasks} == set(range(2, 15))
    assert {task.num_new_tokens for task in tasks} == set(range(1, 8))


@pytest.mark.parametrize(("num_beams", "batch_size"), [(1, 3), (2, 1)])
def test_both_sides_do_the_same_work(num_beams, batch_size):
    stock, paged = model_pair()
    stock.generation_config.eos_token_id = paged.generation_config.eos_token_id = None
    tasks = throughput.ragged_tasks(7, 12, 5, VOCAB, seed=0)
    assert throughput.run_stock(stock, tasks, num_beams, batch_size) == throughput.run_paged(paged, tasks, num_beams)


def test_stock_runs_unpatched_at_its_best_size_and_the_median_counts(monkeypatch):
    model, paged_seconds, stock_seconds = stock_model(), [1, 9, 2], {1: [20], 2: [10, 12, 30]}

    def seconds(run, tasks):
        assert hasattr(model, "engine") == (run.func is throughput.run_paged)
        if run.keywords.get("batch_size") == 4:
            raise torch.OutOfMemoryError
        return (stock_seconds[run.keywords["batch_size"]] if run.func is throughput.run_stock else paged_seconds).pop(0)

    monkeypatch.setattr(throughput, "_seconds", seconds)
    tasks = throughput.ragged_tasks(4, 4, 4, VOCAB, seed=0)
    found = throughput.compare(model, hf_paged.PagedConfig(), tasks, 1, [1, 2, 4], 3, lambda *_: None)
    assert (found.stock_batch_size, found.stock_trials, found.speedup) == (2, {1: 20, 2: 10, 4: None}, 6)


def test_json(chat_model, capsys):
    assert main([*SMALL, "--model", chat_model, "--json", "--stock-batch-sizes", "2", "64"]) == 0
    result = json.loads(capsys.readouterr().out)
    stock, paged = result["stock"], result["hf_paged"]
    assert list(stock["trials"]) == ["2", "5"]
    assert paged["tokens_per_second"] == pytest.approx(result["workload"]["new_tokens"] / paged["seconds"][0])
    assert result["speedup"] == pytest.approx(paged["tokens_per_second"] / stock["tokens_per_second"])


def test_random_weights_need_only_a_config(tmp_path, capsys):
    stock_model("opt").config.save_pretrained(tmp_path)
    flags = ["--model", str(tmp_path / "config.json"), "--random-weights", "--dtype", "bfloat16", "--num-beams", "2"]
    assert main([*SMALL, *flags]) == 0
    assert "(random weights), bfloat16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "reason"),
    [(["--prompt-tokens", "400"], "256 positions"), (["--cache-memory", "8KiB"], "or raise --cache-memory")],
)
def test_a_workload_that_cannot_run_is_refused(base_model, capsys, flags, reason):
    assert main([*SMALL, "--model", base_model, *flags]) == 2
    assert reason in capsys.readouterr().err
