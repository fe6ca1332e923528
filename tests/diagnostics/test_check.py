import re

import pytest
import torch

from hf_paged.cli import machine, main
from hf_paged.diagnostics import generation, report
from hf_paged.diagnostics.speed import Step
from hf_paged.ops.cpu import CpuOps
from hf_paged.ops.selfcheck import HeadShape


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the command on the CPU, with small shapes. Returns its status, its output and the checks that failed."""
    monkeypatch.setattr(machine, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(report, "HEADS", ((16, (HeadShape(2, 1, 8, 8),)),))
    monkeypatch.setattr(report, "TIMED_HEADS", HeadShape(4, 2, 16, 16))
    monkeypatch.setitem(report.TIMED_STEPS, "cpu", (Step(2, 1, 40), Step(2, 40, 40)))

    def run():
        status, out = main(["check"]), capsys.readouterr().out
        return status, out, re.findall(r"FAIL  (.+?)  ", out)

    return run


def test_a_sound_installation_passes(check):
    status, out, failed = check()
    assert (status, failed) == (0, [])
    for part in (f"torch {torch.__version__}", CpuOps().name, "float16 block copy", "do not apply", "SDPA", "GB/s"):
        assert part in out


@pytest.mark.parametrize("factor", [1.2, torch.nan])
def test_wrong_attention_fails_each_part(check, monkeypatch, factor):
    attention = CpuOps.attention
    monkeypatch.setattr(CpuOps, "attention", lambda *arguments: attention(*arguments) * factor)
    monkeypatch.setattr(CpuOps, "layer_stack", lambda *_: None)
    status, _, failed = check()
    assert status == 1
    assert {"bfloat16 decode attention", "llama", "opt", "decode, batch 2, context 40"} <= set(failed)
    assert "float32 matmul" not in failed


def test_a_kernel_that_raises_does_not_end_the_report(check, monkeypatch):
    def copy_blocks(*_):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(CpuOps, "copy_blocks", copy_blocks)
    status, out, _ = check()
    assert status == 1
    assert "RuntimeError: launch failed" in out
    assert "GB/s" in out


def test_a_missing_extension_fails(check, monkeypatch):
    def native_ops(_):
        raise ImportError("not built")

    monkeypatch.setattr(report, "native_ops", native_ops)
    status, _, failed = check()
    assert (status, failed) == (1, ["backend"])


def test_graphs_cannot_pass_without_having_run():
    with pytest.raises(RuntimeError, match="no CUDA graph"):
        generation.generation_error("llama", torch.device("cpu"), with_graphs=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
def test_the_whole_command_passes_on_a_gpu(capsys):
    assert main(["check"]) == 0
    assert "llama, with CUDA graphs" in capsys.readouterr().out
