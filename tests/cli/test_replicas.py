"""`--replicas`, with real processes."""

import json
import sys
import time
from pathlib import Path

import psutil
import pytest
from pyarrow import parquet

from hf_paged.rows.replicas import core_sets, own_gpu
from hf_paged.rows.row import JobError


def test_cores_are_shared_out_whole():
    cores = [[0, 4], [1, 5], [2, 6]]
    assert core_sets(cores, 2) == [[[0, 4]], [[1, 5], [2, 6]]]
    assert core_sets(cores[:2], 3) == [[[0, 4]], [[0, 4]], [[1, 5]]]


def test_each_replica_gets_one_of_the_visible_gpus():
    assert [own_gpu(1, 2, 4, None), own_gpu(1, 2, 2, "5, GPU-ab")] == ["1", "GPU-ab"]
    with pytest.raises(JobError, match="3 replicas need a GPU each, and there are 2"):
        own_gpu(0, 3, 2, None)


@pytest.mark.slow
def test_a_bad_row_is_named_and_no_process_is_left(refusal):
    before = psutil.Process().children()
    assert "line 2: " in refusal("--replicas", "2", rows=[{"prompt": "a"}, {"prompt": "a", "num_return_sequences": 2}])
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_a_job_that_lost_a_replica_is_resumed_to_the_answers_of_one_process(generate, chat_model):
    rows = [{"id": number, "prompt": "Hello"} for number in range(400)]
    settings = ["--max-new-tokens", "8", "--temperature", "2", "--seed", "3"]
    whole, _ = generate(*settings, rows=rows)
    flags = [*settings, "--replicas", "2", "--max-sequences", "2", "--output", "out.parquet", "--resume"]
    journal = Path(".out.parquet.jsonl")
    command = [sys.executable, "-m", "hf_paged", "generate", "--model", chat_model, "--prompts", "in.jsonl", *flags]
    with Path("log").open("w") as log, psutil.Popen(command, stderr=log) as job:
        try:
            while not (journal.exists() and journal.read_bytes().count(b"\n") >= 20):
                assert job.poll() is None, Path("log").read_text()
                time.sleep(0.01)
            replicas = job.children()
            cpus = [set(replica.cpu_affinity()) for replica in replicas]
            replicas[1].kill()
            assert job.wait(120) == 2
        finally:
            if job.poll() is None:
                job.kill()
    assert "was killed" in Path("log").read_text()
    assert not any(replica.is_running() for replica in replicas)
    assert cpus[0] == cpus[1] or not cpus[0] & cpus[1]
    kept = list(map(json.loads, journal.read_text().splitlines()))
    assert parquet.read_table("out.parquet").to_pylist() == kept == whole[: len(kept)] != whole

    assert f"{len(rows) - len(kept)} prompts" in generate(*flags, rows=rows)[1]
    assert parquet.read_table("out.parquet").to_pylist() == whole
