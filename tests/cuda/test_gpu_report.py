"""`python -m benchmarks.gpu_report`, at tiny sizes on the stand-in card."""

import json
import multiprocessing
import os
from functools import partial
from multiprocessing.pool import ThreadPool

import pytest
import transformers

from benchmarks.gpu_report import command, models
from benchmarks.gpu_report.parts import Part, run_parts
from hf_paged.bench.throughput import Task
from tests.tiny import stock_model


@pytest.mark.cuda_emulated
def test_a_part_that_fails_does_not_stop_the_others(card, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "gpu_tests", lambda: 1 / 0)
    only = ["tests", "kernels", "parity", "generate()"]
    assert command.main(["--tiny", "--output", str(tmp_path / "new" / "h100.1"), "--only", *only], ThreadPool) == 1
    tests, kernels, parity, speed = json.loads((tmp_path / "new" / "h100.1.json").read_text())["parts"]
    assert "ZeroDivisionError" in tests["error"]
    assert [part["error"] for part in (kernels, parity, speed)] == [None] * 3
    assert [row["Requests"] for row in speed["rows"]] == [1, 2]
    text = (tmp_path / "new" / "h100.1.md").read_text()
    assert "Stand-in card" in text
    assert "**Failed.**" in text
    assert "| int4 matmul, 33 rows |" in text


def test_the_idle_share_counts_overlapping_work_once():
    rows = models.time_shares([("copy", 30, 50), ("matmul", 0, 40), ("norm", 10, 20), ("matmul", 90, 100)], 2, 50)
    shares = {row["What"]: row["Share"] for row in rows}
    assert shares == {"The whole step": 1, "The card is idle": 0.4, "matmul": 0.5, "copy": 0.1, "norm": 0}


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced():
    parts = [Part("dies", partial(os._exit, 1), 1), Part("works", partial(list, [{"a": 1}]), 100)]
    died, worked = run_parts(parts, 100, multiprocessing.get_context("spawn").Pool)
    assert "no result in 1 s" in died.error
    assert (worked.rows, worked.error) == ([{"a": 1}], None)


@pytest.mark.slow
def test_generate_batch_makes_every_token():
    """On the CPU, since the stand-in lacks the events and streams that it uses on a card."""
    config = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    tasks = [Task([5, 6, 7], 4), Task([8], 2)]
    assert models.generate_batch_speed(stock_model(), tasks[:1], tasks, continuous_batching_config=config) > 0
