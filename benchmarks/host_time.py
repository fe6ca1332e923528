"""The host's own time for a step of decoding rows: `python -m benchmarks.host_time`.

It is the CPU time on one thread of all but the model's forward and the pass over its logits, which a GPU would run.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch

import hf_paged
from benchmarks.costs import CONFIG, tiny_model
from hf_paged.engine import core
from hf_paged.models.forward import PackedForward

CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"do_sample": True, "temperature": 0.8},
}


class HostClock:
    """CPU time, which stands still inside the functions that it has wrapped."""

    def __init__(self) -> None:
        self._left_out = 0.0

    def __call__(self) -> float:
        return time.process_time() - self._left_out

    def leaving_out(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: Any) -> Any:
            start = time.process_time()
            result = function(*arguments)
            self._left_out += time.process_time() - start
            return result

        return wrapped


def milliseconds_a_step(model: Any, num_rows: int, settings: dict[str, Any]) -> tuple[float, float]:
    """The medians over the steps in which every row decodes: without `choose`, and of `choose`."""
    rng, host, all_but_forward = random.Random(0), HostClock(), HostClock()
    prompts = [rng.choices(range(1000), k=rng.randint(100, 300)) for _ in range(num_rows)]
    readings = []
    model.engine.client.on_step = lambda report: readings.append((report, host(), all_but_forward()))
    with (
        patch.object(PackedForward, "__call__", host.leaving_out(all_but_forward.leaving_out(PackedForward.__call__))),
        patch.object(core, "choose", host.leaving_out(vars(core)["choose"])),
    ):
        model.engine.generate([hf_paged.Request(prompt, max_new_tokens=200, **settings) for prompt in prompts])
    full = [(a, b) for a, b in pairwise(readings) if b[0].num_running == num_rows and not b[0].has_prefill]
    own, both = (1000 * statistics.median(b[column] - a[column] for a, b in full) for column in (1, 2))
    return own, both - own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256, choices=range(1, 257), metavar="1..256")
    num_rows = parser.parse_args().rows
    torch.set_num_threads(1)
    model = hf_paged.patch(tiny_model(1000), CONFIG)
    for name, settings in CASES.items():
        own, choosing = milliseconds_a_step(model, num_rows, settings)
        print(f"{num_rows} {name} rows: {own:.2f} ms a step, and {choosing:.2f} ms in the pass over 1,000 logits a row")


if __name__ == "__main__":
    main()
