"""The figures at the paper's scale, on a virtual clock."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hf_paged.bench.paper import published
from hf_paged.bench.paper.figures import Figure, Panel, Table, table_of, three_digits
from hf_paged.bench.paper.rig import LOADS, Rig, block_sizes, rate_at_latency
from hf_paged.bench.serving.cost_model import CostModel
from hf_paged.bench.serving.hardware import TABLE_1
from hf_paged.bench.serving.model_configs import CONFIGS, ModelShape
from hf_paged.bench.serving.server import SYSTEMS, Server
from hf_paged.bench.serving.simulation import SimulatedExecutor
from hf_paged.bench.serving.workloads import WORKLOADS, Workload

_ORCAS_AND_PAGED = SYSTEMS[1:]
_DATASETS = ("sharegpt", "alpaca")
_WIDTHS = (2, 4, 6)
_METHODS = ("samples", "beams")
_RATES = "req/s (and paged's multiple of it)"
_LATENCY_BOUND = 4  # Systems are compared at this latency, as a multiple of the time of a step with one token.


class SimulatedFigures:
    def __init__(self, is_quick: bool, seed: int, on_run: Callable[[], Any]) -> None:
        # A trace lasts this many times as long as an average request takes alone.
        self._lifetimes = 8 if is_quick else 40
        self._block_sizes = block_sizes(is_quick)
        self._lone_seconds: dict[str, float] = {}
        self._rigs = {model: self._make_rig(model, seed, on_run) for model in TABLE_1}
        self._opt_13b = self._rigs["opt-13b"]
        self.setting = f"Simulated on Table 1's hardware; traces of {self._lifetimes} request lifetimes; seed {seed}."
        self.makers = [self.memory, self.sampling, self.batches, self.widths, self.sharing, self.prefix, self.chatbot,
                       self.block_size, self.preemption]  # fmt: skip

    def _make_rig(self, model: str, seed: int, on_run: Callable[[], Any]) -> Rig:
        shape, (hardware, kv_tokens) = ModelShape.of(CONFIGS[model]), TABLE_1[model]
        server = Server("paged", kv_tokens, shape.max_length)
        lone = self._lone_seconds[model] = CostModel(shape, hardware, server.block_size).lone_token_seconds
        return Rig(
            partial(SimulatedExecutor, shape, hardware),
            server,
            lambda workload: self._lifetimes * workload.mean_output * lone,
            LOADS,
            seed,
            on_run,
        )

    def memory(self) -> Figure:
        runs = {system: self._opt_13b.run(WORKLOADS["sharegpt"], system=system) for system in _ORCAS_AND_PAGED}
        holding = {system: 100 * run.kv_allocated * run.kv_utilization for system, run in runs.items()}
        parts = {
            "holds tokens": holding,
            "allocated but empty": {system: 100 * run.kv_allocated - holding[system] for system, run in runs.items()},
            "not allocated": {system: 100 - 100 * run.kv_allocated for system, run in runs.items()},
        }
        panel = Panel("opt-13b, sharegpt, saturated", "", "KV memory (%)", parts, "stacked")
        shares = {
            "Paper": published.KV_HOLDING_TOKENS,
            "Ours, of all KV memory": holding,
            "Ours, of allocated KV memory": {system: 100 * run.kv_utilization for system, run in runs.items()},
        }
        table = table_of("% that holds tokens (opt-13b, sharegpt, saturated)", replace(panel, series=shares))
        return Figure("Figure 2", "Where the KV memory goes", "simulated", [panel], [table])

    def sampling(self) -> Figure:
        panels, sustained, bounded = [], {}, {}
        for dataset in _DATASETS:
            for model in ("opt-13b", "opt-66b", "opt-175b"):
                rig, workload, lone = self._rigs[model], WORKLOADS[dataset], self._lone_seconds[model]
                name = f"{model}, {dataset}"
                panels.append(rig.latency_panel(name, workload, SYSTEMS))
                sustained[name] = {system: rig.sustained_rate(workload, system=system) for system in SYSTEMS}
                bounded[name] = {
                    system: min(rate, rate_at_latency(rig.curve(workload, system), lone, _LATENCY_BOUND * lone))
                    for system, rate in sustained[name].items()
                    if system != "static"  # Its latency exceeds the bound at loads too low to measure.
                }
        paper = ["Paper, sharegpt", *(published.SHAREGPT_GAIN.get(system, "") for system in SYSTEMS)]
        tables = [
            Table(f"sustained rate, {_RATES}", ["", *SYSTEMS], [*_rate_rows(sustained), paper]),
            Table(f"rate at the same latency, {_RATES}", ["", *_ORCAS_AND_PAGED], _rate_rows(bounded)),
        ]
        return Figure("Figure 12", "One sample a request", "simulated", panels, tables)

    def batches(self) -> Figure:
        panels = []
        for dataset, rate in published.BATCH_RATES.items():
            series = {"paper": published.MEAN_BATCH[dataset]} | {
                name: {
                    system: self._opt_13b.run(WORKLOADS[dataset], offered, system=system).mean_batch
                    for system in _ORCAS_AND_PAGED
                }
                for name, offered in (("ours, saturated", None), ("ours, at that rate", rate))
            }
            panels.append(Panel(f"{dataset} ({rate:g} req/s)", "", "Mean batched requests", series, "bars"))
        table = table_of("mean batched requests (opt-13b)", *panels)
        return Figure("Figure 13", "Batch size of opt-13b", "simulated", panels, [table])

    def widths(self) -> Figure:
        workloads = {f"{width} {method}": _widened("alpaca", method, width) for method in _METHODS for width in _WIDTHS}
        panels = [self._opt_13b.latency_panel(name, each, _ORCAS_AND_PAGED) for name, each in workloads.items()]
        table = _gain_table("opt-13b, alpaca", self._opt_13b, {"1 sample": WORKLOADS["alpaca"]} | workloads)
        return Figure("Figure 14", "Parallel sampling and beam search (opt-13b, alpaca)", "simulated", panels, [table])

    def sharing(self) -> Figure:
        panels, rows = [], []
        for dataset in _DATASETS[::-1]:
            series = {
                method: {str(n): 100 * self._opt_13b.run(_widened(dataset, method, n)).blocks_saved for n in _WIDTHS}
                for method in _METHODS
            }
            panels.append(Panel(dataset, "Width", "Blocks saved (%)", series, "bars"))
            for method, saved in series.items():
                ours = " / ".join(map(three_digits, saved.values()))
                rows.append([f"{dataset}, {method}", published.BLOCKS_SAVED[dataset, method], ours])
        table = Table("% of blocks saved at widths 2 / 4 / 6 (opt-13b, saturated)", ["", "Paper", "Ours"], rows)
        return Figure("Figure 15", "Blocks saved by sharing (opt-13b)", "simulated", panels, [table])

    def prefix(self) -> Figure:
        return self._workloads_figure("Figure 16", "Shared prefix", "llama-13b", "prefix-80", "prefix-341")

    def chatbot(self) -> Figure:
        return self._workloads_figure("Figure 17", "Chatbot", "opt-13b", "chatbot")

    def block_size(self) -> Figure:
        panels = [self._rate_by_block_size(dataset, "recompute") for dataset in _DATASETS]
        table = table_of("sustained rate, req/s (opt-13b)", *panels)
        return Figure("Figure 18b", "Block size (opt-13b)", "simulated", panels, [table])

    def preemption(self) -> Figure:
        panel = self._rate_by_block_size("sharegpt", "recompute", "swap")
        table = table_of("sustained rate, req/s (opt-13b, sharegpt)", panel)
        return Figure("Figure 19b", "Swap or recompute (opt-13b)", "simulated", [panel], [table])

    def _rate_by_block_size(self, dataset: str, *preemptions: str) -> Panel:
        return self._opt_13b.block_size_panel(dataset, WORKLOADS[dataset], self._block_sizes, preemptions)

    def _workloads_figure(self, label: str, title: str, model: str, *names: str) -> Figure:
        rig, workloads = self._rigs[model], {name: WORKLOADS[name] for name in names}
        panels = [rig.latency_panel(name, workload, _ORCAS_AND_PAGED) for name, workload in workloads.items()]
        return Figure(label, f"{title} ({model})", "simulated", panels, [_gain_table(model, rig, workloads)])


def _widened(dataset: str, method: str, width: int) -> Workload:
    return replace(WORKLOADS[dataset], width=width, is_beam_search=method == "beams")


def _rate_rows(rates: dict[str, dict[str, float]]) -> list[list[str]]:
    return [
        [
            name,
            *(f"{three_digits(rate)} ({of['paged'] / rate:.1f}x)" for rate in list(of.values())[:-1]),
            three_digits(of["paged"]),
        ]
        for name, of in rates.items()
    ]


def _gain_table(setting: str, rig: Rig, workloads: dict[str, Workload]) -> Table:
    rates = {
        name: {system: rig.sustained_rate(workload, system=system) for system in _ORCAS_AND_PAGED}
        for name, workload in workloads.items()
    }
    rows = [[*row, published.GAIN_OVER_ORACLE.get(row[0], "")] for row in _rate_rows(rates)]
    title = f"sustained rate, {_RATES} for {setting}"
    return Table(title, ["", *_ORCAS_AND_PAGED, "Paper, over orca-oracle"], rows)
