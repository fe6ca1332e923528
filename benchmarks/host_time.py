"""The host's own time for a step of decoding rows: `python -m benchmarks.host_time`.

It is the CPU time on one thread of all but the model's forward and the pass over its logits, which a GPU would run.
Steps run one at a time, as on a CPU, and then ahead, as on a card: there the host also writes the table for the kernel
that picks the tokens, in whose place the best token is taken here.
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
from hf_paged.engine import core, overlap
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


def best_tokens(ops: Any, logits: torch.Tensor, *_: Any) -> torch.Tensor:
    scores, token_ids = logits.max(1)
    return torch.stack((token_ids.int(), scores.view(torch.int32)), dim=1)


def milliseconds_a_step(model: Any, num_rows: int, settings: dict[str, Any], runs_ahead: bool) -> float:
    """The median over the steps in which every row decodes."""
    rng, clock = random.Random(0), HostClock()
    prompts = [rng.choices(range(1000), k=rng.randint(100, 300)) for _ in range(num_rows)]
    readings = []
    model.engine.client.on_step = lambda report: readings.append((report, clock()))
    with (
        patch.object(PackedForward, "__call__", clock.leaving_out(PackedForward.__call__)),
        patch.object(core, "choose", clock.leaving_out(vars(core)["choose"])),
        patch.object(overlap, "pick", clock.leaving_out(best_tokens)),
        patch.object(overlap, "can_pick", lambda *_: runs_ahead),
    ):
        model.engine.generate([hf_paged.Request(prompt, max_new_tokens=200, **settings) for prompt in prompts])
    full = [b - a for (_, a), (step, b) in pairwise(readings) if step.num_running == num_rows and not step.has_prefill]
    return 1000 * statistics.median(full)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256, choices=range(1, 257), metavar="1..256")
    num_rows = parser.parse_args().rows
    torch.set_num_threads(1)
    model = hf_paged.patch(tiny_model(1000), CONFIG)
    for name, settings in CASES.items():
        alone, ahead = (milliseconds_a_step(model, num_rows, settings, runs_ahead) for runs_ahead in (False, True))
        print(f"{num_rows} {name} rows: {alone:.2f} ms a step, and {ahead:.2f} ms where steps run ahead")


if __name__ == "__main__":
    main()
