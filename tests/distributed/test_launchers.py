"""Real launchers and real exits: accelerate, torchrun and `--num-shard`."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import transformers

from hf_paged.cli import main
from tests.distributed.ranks import DEADLINE_SECONDS, LOOPBACK

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPTS = ["The largest planet is", "To make a good cup of tea, first"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
HF_PAGED = [sys.executable, "-m", "hf_paged"]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def started(*command, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | LOOPBACK | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""} | environment
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in (*process.children(recursive=True), process):
                    member.kill()


def finished(process, stdin=None):
    """Its status and its output. The pipes close only once every process that it started has ended too."""
    out, err = process.communicate(stdin, timeout=DEADLINE_SECONDS)
    return process.returncode, out, err


def reports(*processes):
    lines = []
    for process in processes:
        status, out, err = finished(process)
        assert status == 0, err
        lines += [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    return sorted(lines, key=lambda line: line.get("rank", 0))


def assert_example_matches_stock(name, lines):
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [stock.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16)[0] for prompt in PROMPTS]
    assert [line["rank"] for line in lines] == [0, 1]
    for line in lines:
        assert line["texts"] == tokenizer.batch_decode(rows, skip_special_tokens=True)
        assert line["engine_steps"] > 0
        assert line["parameters"] < 0.6 * stock.num_parameters()


@pytest.mark.parametrize("name", [None, pytest.param(SMOLLM, marks=pytest.mark.slow)], ids=["tiny", "smollm"])
def test_the_example_under_accelerate(checkpoint, port, name):
    with started(EXAMPLES / "tensor_parallel.sh", name or checkpoint, PORT=port) as launcher:
        assert_example_matches_stock(name or checkpoint, reports(launcher))


@pytest.mark.slow
def test_two_launchers_as_two_machines(port):
    launch = [*TORCHRUN, "--master-port", port, "--nnodes", "2", "--nproc-per-node", "1", "--node-rank"]
    script = EXAMPLES / "tensor_parallel.py"
    with started(*launch, "0", script, SMOLLM) as first, started(*launch, "1", script, SMOLLM) as second:
        assert_example_matches_stock(SMOLLM, reports(first, second))


@pytest.mark.slow
def test_the_memory_benchmark(checkpoint, port):
    script = EXAMPLES / "tensor_parallel_memory.py"
    with started(sys.executable, script, checkpoint) as process:
        (whole,) = reports(process)
    with started(*TORCHRUN, "--master-port", port, "--nproc-per-node", "2", script, checkpoint) as launcher:
        first, second = reports(launcher)
    for part in (first, second):
        assert part["cache_bytes"] == whole["cache_bytes"] / 2 > 0
        assert part["weight_bytes"] < 0.6 * whole["weight_bytes"]
    assert first["step_calls"] == {"broadcast": 1, "all_reduce": 5, "gather": 1}


@pytest.mark.slow
def test_an_uncaught_error_in_one_ranks_script_reaches_the_other(checkpoint, port, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, accelerate, hf_paged\n"
        "accelerate.Accelerator()  # On a CPU, this starts no process group.\n"
        f"model = hf_paged.AutoModelForCausalLM.from_pretrained({checkpoint!r}, tp_size=2)\n"
        "assert os.environ['RANK'] == '1', 'a planted fault'\n"
        "model.engine.generate([hf_paged.Request([5])])\n"
    )
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    with (
        started(sys.executable, script, RANK="0", LOCAL_RANK="0", **world) as first,
        started(sys.executable, script, RANK="1", LOCAL_RANK="1", **world) as second,
    ):
        status, _, err = finished(second)
        assert (status, finished(first)[0]) == (1, 1)
    assert "RankFailure: rank 0 raised AssertionError: a planted fault" in err


def test_num_shard_answers_standard_input_once_and_leaves_nothing(checkpoint, capsys, tmp_path):
    flags = ["generate", "--model", checkpoint, "--max-new-tokens", "8"]
    assert main([*flags, *PROMPTS]) == 0
    with started(*HF_PAGED, *flags, "--num-shard", "2", TMPDIR=str(tmp_path)) as process:
        status, out, err = finished(process, "\n".join(PROMPTS))
    assert (status, out) == (0, capsys.readouterr().out), err
    assert not list(tmp_path.glob("hf-paged-*"))


def test_too_many_shards_are_refused_before_any_is_started(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert main(["generate", "--model", checkpoint, "--num-shard", "64", "Hello"]) == 2
    assert "4 attention heads" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        (0, signal.SIGINT, 130, "hf-paged: interrupted"),
        (0, signal.SIGKILL, -signal.SIGKILL, ""),
        (1, signal.SIGKILL, 2, "rank 1 died"),
    ],
)
def test_a_signal_to_one_shard_ends_all(checkpoint, victim, number, status, message):
    flags = ["--model", checkpoint, "--num-shard", "2", "--max-sequences", "1", "--max-new-tokens", "30"]
    with started(*HF_PAGED, "generate", *flags, *["Hello"] * 2000) as process:
        assert process.stdout.readline()
        (follower,) = process.children()
        (process, follower)[victim].send_signal(number)
        ended, _, err = finished(process)
    assert ended == status
    assert message in err
    assert "Traceback" not in err
