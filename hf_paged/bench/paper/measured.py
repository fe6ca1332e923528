"""The figures that this machine can measure, with a small model, and the simulator's error against them."""

import platform
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from hf_paged.bench.paper.figures import Figure, Panel, Table, table_of, three_digits
from hf_paged.bench.paper.microbenchmarks import Microbenchmarks
from hf_paged.bench.paper.rig import LOADS, Rig, block_sizes
from hf_paged.bench.serving.measurement import MeasuredExecutor, random_model
from hf_paged.bench.serving.model_configs import CONFIGS, SMALL_MODEL, ModelShape
from hf_paged.bench.serving.server import SYSTEMS, Server
from hf_paged.bench.serving.simulation import SimulatedExecutor
from hf_paged.bench.serving.workloads import WORKLOADS

# A CPU is limited by arithmetic from a batch of a dozen or two. Only a cache this small makes memory the limit.
_SERVER = Server("paged", kv_tokens=1280, max_length=512)
_WORKLOAD = WORKLOADS["alpaca"]
_SEQUENCE_TOKENS = 256


class MeasuredFigures:
    def __init__(self, is_quick: bool, seed: int, on_run: Callable[[], Any]) -> None:
        seconds, loads = (6.0, (0.5, 0.9, 1.6)) if is_quick else (30.0, LOADS)
        model = random_model(CONFIGS[SMALL_MODEL])
        self._rig = Rig(partial(MeasuredExecutor, model), _SERVER, lambda _: seconds, loads, seed, on_run)
        self._micro = Microbenchmarks(model, repeats=5 if is_quick else 25)
        self._block_sizes = block_sizes(is_quick)
        self.setting = (
            f"Measured on {_device_name(model.device)}, with the {model.engine.stats().backend} backend: {SMALL_MODEL} "
            f"in {str(model.dtype).removeprefix('torch.')}, alpaca lengths, {_SERVER.kv_tokens} KV slots, requests of "
            f"up to {_SERVER.max_length} tokens, traces of {seconds:g} s, seed {seed}."
        )
        self.makers = [self.sampling, self.simulator_error, self.attention, self.block_size, self.preemption]

    def sampling(self) -> Figure:
        panel = self._rig.latency_panel(f"{SMALL_MODEL}, alpaca", _WORKLOAD, SYSTEMS)
        runs = {system: self._rig.run(_WORKLOAD, system=system) for system in SYSTEMS}
        rows = [
            [
                system,
                three_digits(run.throughput),
                f"{runs['paged'].throughput / run.throughput:.1f}x",
                three_digits(run.mean_batch),
                f"{run.kv_utilization:.1%}",
                ", ".join(f"{1e3 * y:.0f} at {x:.1f}" for x, y in self._rig.curve(_WORKLOAD, system).items()),
            ]
            for system, run in runs.items()
        ]
        header = ["", "Sustained req/s", "Paged's multiple", "Mean batch", "KV utilization", "ms/token at req/s"]
        table = Table("each system saturated, then its normalized latency against the rate", header, rows)
        return Figure("Figure 12", "One sample a request", "measured", [panel], [table])

    def simulator_error(self) -> Figure:
        hardware, shape = self._micro.hardware(), ModelShape.of(CONFIGS[SMALL_MODEL])
        twin = replace(self._rig, make_executor=partial(SimulatedExecutor, shape, hardware))
        series: dict[str, dict[str, float]] = {"measured": {}, "simulated": {}}
        rows, errors = [], []
        for system in SYSTEMS:
            real = series["measured"][system] = self._rig.sustained_rate(_WORKLOAD, system=system)
            modelled = series["simulated"][system] = twin.sustained_rate(_WORKLOAD, system=system)
            rate, latency = next(iter(self._rig.curve(_WORKLOAD, system).items()))
            latency_error = (twin.run(_WORKLOAD, rate, system=system).normalized_latency or 0.0) / latency - 1
            errors.append(modelled / real - 1)
            rows.append([system, *map(three_digits, (real, modelled)), f"{errors[-1]:+.0%}", f"{latency_error:+.0%}"])
        title = (
            f"the same runs simulated at this machine's {hardware.flops / 1e9:.0f} GFLOP/s and "
            f"{hardware.memory_bandwidth / 1e9:.1f} GB/s. The mean absolute error in the sustained rate is "
            f"{fmean(map(abs, errors)):.0%}"
        )
        header = ["", "Measured req/s", "Simulated req/s", "Error", "Error in latency at the lowest rate"]
        panel = Panel(f"{SMALL_MODEL}, alpaca", "", "Sustained rate (req/s)", series, "bars")
        return Figure(
            "Simulator check",
            "Against a simulation of the same runs",
            "measured",
            [panel],
            [Table(title, header, rows)],
        )

    def attention(self) -> Figure:
        micro, panels = self._micro, []
        kernels: dict[str, Callable[[int, int], float]] = {
            "ours, blocks of 16": partial(micro.paged_attention, block_size=16),
            "ours, contiguous": lambda batch, context: micro.paged_attention(batch, context, block_size=context),
            "torch, contiguous": micro.torch_attention,
        }
        for batch in (8, 32):
            series = {
                name: {context: 1e3 * seconds(batch, context) for context in (64, 128, 256)}
                for name, seconds in kernels.items()
            }
            panels.append(Panel(f"batch {batch}", "Context length", "Kernel latency (ms)", series, "log-x"))
        table = table_of("ms for one layer of decode attention with OPT-13B's heads", *panels)
        return Figure("Figure 18a", "Paged against contiguous attention", "measured", panels, [table])

    def block_size(self) -> Figure:
        panel = self._rate_by_block_size("recompute")
        return Figure("Figure 18b", "Block size", "measured", [panel])  # Its numbers are in Figure 19's table.

    def preemption(self) -> Figure:
        series = {
            name: {size: 1e3 * seconds(_SEQUENCE_TOKENS, size) for size in self._block_sizes}
            for name, seconds in (("recompute", self._micro.recompute), ("swap", self._micro.swap))
        }
        alone = Panel(f"One sequence of {_SEQUENCE_TOKENS} tokens", "Block size", "Time (ms)", series, "log-x")
        loaded = self._rate_by_block_size("recompute", "swap")
        tables = [
            table_of(f"ms to recompute {_SEQUENCE_TOKENS} tokens, or to swap them out and in", alone),
            table_of("sustained rate, req/s (the first row is also Figure 18b)", loaded),
        ]
        return Figure("Figure 19", "Swap or recompute", "measured", [alone, loaded], tables)

    def _rate_by_block_size(self, *preemptions: str) -> Panel:
        return self._rig.block_size_panel(f"{SMALL_MODEL}, alpaca", _WORKLOAD, self._block_sizes, preemptions)


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1].strip()
    return f"{torch.get_num_threads()} thread(s) of {name}"
