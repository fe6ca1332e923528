"""Tests and measures the CUDA path in eight minutes, with no download: `python -m benchmarks.gpu_report`."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path

import torch

from benchmarks.gpu_report import kernels, models
from benchmarks.gpu_report.parts import Part, Rows, markdown, run_parts
from hf_paged.cli.machine import default_device, describe_device, versions

_SECONDS = 460  # Leaves time to start, and to write the files.
_TEST_SECONDS = 130


def gpu_tests() -> Rows:
    # Stopped here, so that its output survives and no process is left on the card.
    command = ["timeout", "--kill-after=3", str(_TEST_SECONDS - 15), sys.executable, "-m", "pytest", "-m", "gpu", "-q"]
    command += ["--tb=line", "-n", "logical", "--maxprocesses", "8"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if done.returncode:
        verdict = "ran out of time" if done.returncode == 124 else f"ended with status {done.returncode}"
        raise RuntimeError(f"pytest {verdict}:\n{(done.stdout + done.stderr)[-6000:]}")
    return [{"Result": done.stdout.splitlines()[-1]}]


def all_parts(is_tiny: bool) -> list[Part]:
    parts = [Part("The gpu tests", gpu_tests, _TEST_SECONDS), Part("Kernels", partial(kernels.measure, is_tiny), 40)]
    for name in ["tiny"] if is_tiny else ["Qwen3-0.6B", "LLaMA-3-8B"]:
        parts += [
            Part(f"{name}: parity with stock", partial(models.parity, name), 30),
            Part(f"{name}: against generate()", partial(models.against_generate, name), 55),
            Part(f"{name}: decode steps", partial(models.step_profile, name), 15),
            Part(f"{name}: against generate_batch", partial(models.against_generate_batch, name), 45),
        ]
    return parts


def main(argv: list[str] | None = None, new_pool: Callable[[int], Pool] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu_report"), help="gets .md and .json added")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the parts with any of these in their titles")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show whether the report itself works")
    arguments = parser.parse_args(argv)
    known = all_parts(arguments.tiny)
    parts = [part for part in known if any(text.lower() in part.title.lower() for text in arguments.only or [""])]
    if not parts:
        parser.error(f"--only matches none of these: {'; '.join(part.title for part in known)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA card; check nvidia-smi, and that this torch was built for CUDA")

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    machine, outcomes = {"card": describe_device(default_device()), **versions()}, []
    for outcome in run_parts(parts, _SECONDS, new_pool or multiprocessing.get_context("spawn").Pool):
        outcomes.append(outcome)
        print(f"{'FAILED' if outcome.error else 'ok':<8}{outcome.title} ({outcome.seconds:.0f} s)", flush=True)
        # After every part, so that a run that is cut short still leaves its results.
        report = {"machine": machine, "parts": [outcome._asdict() for outcome in outcomes]}
        Path(f"{arguments.output}.json").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        Path(f"{arguments.output}.md").write_text(markdown(machine, outcomes), encoding="utf-8")
    print(f"Wrote {arguments.output}.md and {arguments.output}.json")
    return int(any(outcome.error for outcome in outcomes))
