"""Resuming an output of `hf-paged generate` 0.1.0, which wrote it with FLAGS and the weights that lie beside it."""

import shutil
from pathlib import Path

import pytest

from hf_paged.cli import main
from tests.cli.tiny_checkpoint import save_tiny_checkpoint

JOB = Path(__file__).parent / "version_1" / "job"
FLAGS = ["--max-new-tokens", "8", "--temperature", "2", "--seed", "3"]


@pytest.mark.parametrize(("num_kept", "name"), [(1, "out"), (4, "out.csv"), (2, "out.parquet")])
def test_the_rest_gets_the_draws_that_it_got_then(tmp_path, capsys, num_kept, name):
    model, out = save_tiny_checkpoint(tmp_path / "model"), tmp_path / name
    shutil.copy(JOB / "model.safetensors", model)
    lines = (JOB / "answers.jsonl").read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(lines[:num_kept]) + lines[num_kept][:20])
    command = ["generate", "--model", model, "--prompts", str(JOB / "prompts.jsonl"), "--output", str(out), "--resume"]

    assert main([*command, *FLAGS]) == 0
    assert out.read_bytes() == b"".join(lines)
    assert "has no record of its model and settings" in capsys.readouterr().err
    assert main([*command, *FLAGS, "--seed", "4"]) == 2


def test_a_finished_output_needs_no_model(tmp_path, capsys):
    out = shutil.copy(JOB / "answers.jsonl", tmp_path)
    files = ["--prompts", str(JOB / "prompts.jsonl"), "--output", out]
    assert main(["generate", "--model", str(tmp_path), *files, "--resume", *FLAGS]) == 0
    assert "already holds every answer" in capsys.readouterr().err
