"""One model on one machine, real or simulated, and the sweeps that are made on it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from hf_paged.bench.paper.figures import Panel
from hf_paged.bench.serving.replay import ExecutorFactory, Metrics, replay
from hf_paged.bench.serving.server import Server
from hf_paged.bench.serving.workloads import Workload

Curve = dict[float, float]  # Normalized latency by request rate.

LOADS = (0.1, 0.5, 0.8, 0.95, 1.25)
# A plot ends at this multiple of the lowest latency. Beyond it the system is overloaded, and latency only reflects the
# length of the run.
_PLOTTED_LATENCY = 10


def block_sizes(is_quick: bool) -> list[int]:
    return [2**power for power in range(0, 9, 2 if is_quick else 1)]


@dataclass(frozen=True)
class Rig:
    make_executor: ExecutorFactory
    server: Server
    duration: Callable[[Workload], float]
    loads: tuple[float, ...]  # The rates on a system's curve, as shares of the rate that it sustains.
    seed: int
    on_run: Callable[[], Any]
    _runs: dict[tuple[Server, Workload, float | None], Metrics] = field(default_factory=dict, init=False)

    def run(self, workload: Workload, rate: float | None = None, **settings: Any) -> Metrics:
        """One run, which is saturated if it has no rate.

        `settings` are fields of `Server`. Results are cached, since several figures need the same runs.
        """
        key = replace(self.server, **settings), workload, rate
        if key not in self._runs:
            self._runs[key] = replay(self.make_executor, *key, self.duration(workload), self.seed)
            self.on_run()
        return self._runs[key]

    def sustained_rate(self, workload: Workload, **settings: Any) -> float:
        return self.run(workload, **settings).throughput

    def curve(self, workload: Workload, system: str) -> Curve:
        duration, sustained = self.duration(workload), self.sustained_rate(workload, system=system)
        # A run has a whole number of requests, and the plot should show the rate that it really had.
        rates = [max(1, round(load * sustained * duration)) / duration for load in self.loads]
        return {rate: self.run(workload, rate, system=system).normalized_latency or 0.0 for rate in rates}

    def latency_panel(self, title: str, workload: Workload, systems: tuple[str, ...]) -> Panel:
        curves = {system: self.curve(workload, system) for system in systems}
        latencies = [latency for curve in curves.values() for latency in curve.values()]
        y_max = min(_PLOTTED_LATENCY * min(latencies), 1.1 * max(latencies))
        return Panel(title, "Request rate (req/s)", "Normalized latency (s/token)", curves, "lines", y_max)

    def block_size_panel(self, title: str, workload: Workload, sizes: list[int], preemptions: tuple[str, ...]) -> Panel:
        series = {
            way: {size: self.sustained_rate(workload, block_size=size, preemption=way) for size in sizes}
            for way in preemptions
        }
        return Panel(title, "Block size", "Sustained rate (req/s)", series, "log-x")


def rate_at_latency(curve: Curve, idle_latency: float, latency: float) -> float:
    """Where the curve first passes `latency`, or its last rate if it never does."""
    for (low_rate, low), (high_rate, high) in pairwise([(0.0, idle_latency), *curve.items()]):
        if high > latency:
            return low_rate + (high_rate - low_rate) * (latency - low) / (high - low)
    return max(curve)
