from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest

from hf_paged.bench.paper.rig import rate_at_latency
from hf_paged.bench.serving.hardware import Hardware
from hf_paged.bench.serving.model_configs import CONFIGS, ModelShape
from hf_paged.bench.serving.replay import replay
from hf_paged.bench.serving.server import SYSTEMS, Server
from hf_paged.bench.serving.simulation import SimulatedExecutor
from hf_paged.bench.serving.systems import make_scheduler
from hf_paged.bench.serving.workloads import WORKLOADS, Arrival, Workload

OPT_13B = partial(SimulatedExecutor, ModelShape.of(CONFIGS["opt-13b"]), Hardware())


class Scripted(Workload):
    """Three requests whose steps can be followed on paper."""

    def arrivals(self, *_):
        return iter([Arrival(0, [2] * 10, 2), Arrival(0, [3] * 10, 6), Arrival(0.5, [4] * 10, 2)])


class SecondAStep(SimulatedExecutor):
    def step(self):
        return 1.0, *super().step()[1:]


@pytest.mark.parametrize(
    ("system", "latencies", "request_steps", "num_steps", "allocated"),
    [
        ("paged", [2 / 2, 6 / 6, 2.5 / 2], 10, 6, 10 * 16),
        ("orca-max", [2 / 2, 6 / 6, 3.5 / 2], 10, 6, 10 * 64),  # The third waits for the first one's slab.
        ("static", [6 / 2, 6 / 6, 7.5 / 2], 10, 8, 14 * 64),  # The first waits for the second, and keeps its slab.
    ],
)
def test_metrics_of_a_run_worked_out_on_paper(system, latencies, request_steps, num_steps, allocated):
    metrics = replay(partial(SecondAStep, *OPT_13B.args), Server(system, 128, 64), Scripted(10, 3), 1, 1, 0)
    assert metrics.normalized_latency == pytest.approx(sum(latencies) / 3)
    assert metrics.mean_batch == pytest.approx(request_steps / num_steps)
    assert metrics.kv_utilization == pytest.approx((21 + 75 + 21) / allocated)
    assert metrics.throughput == pytest.approx(3 / num_steps)


@pytest.mark.parametrize(("system", "slots"), [("orca-oracle", 256), ("orca-pow2", 512), ("orca-max", 2048)])
def test_each_orca_reserves_what_the_paper_says(system, slots):
    scheduler = make_scheduler(Server(system, 15_700, 2048), WORKLOADS["alpaca"])
    executor = OPT_13B(scheduler, WORKLOADS["alpaca"], 0)
    executor.submit(Arrival(0, [2] * 100, 129))
    executor.step()
    assert scheduler.usage == (1, 100, slots, slots)


@pytest.mark.parametrize("is_beam_search", [False, True])
def test_pageds_usage_counts_each_shared_token_once(is_beam_search):
    workload = replace(WORKLOADS["prefix-80"], width=4, is_beam_search=is_beam_search)
    scheduler = make_scheduler(Server("paged", 1200, 300), workload)
    executor, plain_schedule = OPT_13B(scheduler, workload, 0), scheduler.schedule

    def checked_schedule():
        plan = plain_schedule()
        sequences = [sequence for group in scheduler.running for sequence in group.sequences]
        slots = {(each.blocks[at // 16], at % 16) for each in sequences for at in range(each.num_computed)}
        assert scheduler.usage.filled == len(slots)
        return plan

    scheduler.schedule = checked_schedule
    for arrival in workload.arrivals(24, 1, 300, 0):
        executor.submit(arrival)
    while scheduler.running or scheduler.waiting:
        executor.step()
    assert scheduler.counters.preemptions and scheduler.counters.prefix_hit_tokens and not scheduler.pool.num_used


def test_the_papers_claims_hold_for_opt_13b_on_sharegpt():
    runs = [replay(OPT_13B, Server(system, 15_700, 2048), WORKLOADS["sharegpt"], None, 150, 0) for system in SYSTEMS]
    _, orca_max, _, oracle, paged = runs
    assert all(less.mean_batch < more.mean_batch for less, more in pairwise(runs))
    assert orca_max.mean_batch == pytest.approx(7)
    assert paged.kv_utilization > 0.95 and oracle.kv_utilization < 0.5
    assert paged.throughput > 1.7 * oracle.throughput


@pytest.mark.parametrize("system", ["orca-oracle", "paged"])
def test_the_sustained_rate_is_where_latency_takes_off(system):
    run = partial(replay, OPT_13B, Server(system, 2048, 512), WORKLOADS["alpaca"], duration=60, seed=0)
    sustained = run(None).throughput
    below, above = run(0.8 * sustained), run(1.3 * sustained)
    assert above.normalized_latency > 5 * below.normalized_latency
    assert above.throughput == pytest.approx(sustained, rel=0.1)


def test_the_rate_at_a_latency_is_read_off_the_curve():
    curve = {1.0: 2.0, 2.0: 3.0, 4.0: 7.0}
    assert [rate_at_latency(curve, 1.0, latency) for latency in (1.5, 4.0, 9.0)] == [0.5, 2.5, 4.0]
