"""The host's own time for a step of decoding rows: `python -m benchmarks.host_time`.

It is the CPU time on one thread of all but the model's forward and the pass over its logits, in two settings:

- On the CPU those two run on the same core and are left out of the time. They still empty its caches in every step.
- As on a card, steps run ahead and the host writes the table for the kernel that picks the tokens. The forward and that
  kernel do not run at all, and every row gets the same token.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch

import hf_paged
from benchmarks.costs import CONFIG, tiny_model
from hf_paged.engine import core, overlap
from hf_paged.models.forward import PackedForward
from hf_paged.models.model_input import ModelOutput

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


@contextmanager
def on_the_cpu(clock: HostClock) -> Iterator[None]:
    with (
        patch.object(PackedForward, "__call__", clock.leaving_out(PackedForward.__call__)),
        patch.object(core, "choose", clock.leaving_out(vars(core)["choose"])),
    ):
        yield


@contextmanager
def as_on_a_card(clock: HostClock) -> Iterator[None]:
    with (
        patch.object(PackedForward, "__call__", lambda *given: ModelOutput(torch.empty(given[-1].num_logits, 1))),
        patch.object(overlap, "pick", lambda ops, logits, *_: torch.full((len(logits), 2), 500, dtype=torch.int32)),
        patch.object(overlap, "can_pick", lambda *_: True),
    ):
        yield


def milliseconds_a_step(model: Any, num_rows: int, fields: dict[str, Any], setting: Callable[..., Any]) -> float:
    """The median over the steps in which every row decodes."""
    rng, clock = random.Random(0), HostClock()
    prompts = [rng.choices(range(1000), k=rng.randint(100, 300)) for _ in range(num_rows)]
    readings = []
    model.engine.client.on_step = lambda report: readings.append((report, clock()))
    with setting(clock):
        model.engine.generate([hf_paged.Request(prompt, max_new_tokens=200, **fields) for prompt in prompts])
    full = [b - a for (_, a), (step, b) in pairwise(readings) if step.num_running == num_rows and not step.has_prefill]
    return 1000 * statistics.median(full)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256, choices=range(1, 257), metavar="1..256")
    num_rows = parser.parse_args().rows
    torch.set_num_threads(1)
    model = hf_paged.patch(tiny_model(1000), CONFIG)
    model.engine.snapshot()  # The model is checked with its real forward.
    for name, fields in CASES.items():
        cpu, card = (milliseconds_a_step(model, num_rows, fields, setting) for setting in (on_the_cpu, as_on_a_card))
        print(f"{num_rows} {name} rows: {cpu:.2f} ms a step on the CPU, and {card:.2f} ms as on a card")


if __name__ == "__main__":
    main()
