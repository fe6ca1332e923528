from dataclasses import replace
from functools import partial

import pytest

from hf_paged.bench.serving.measurement import MeasuredExecutor
from hf_paged.bench.serving.replay import replay
from hf_paged.bench.serving.server import SYSTEMS, Server
from hf_paged.bench.serving.workloads import Workload
from tests.bench.test_simulation import OPT_13B
from tests.tiny import stock_model, stock_rows

WORKLOAD = Workload(10, 14)
AT_ONCE = {"rate": 6e9, "duration": 1e-9, "seed": 0}  # Six requests, whatever the machine's speed.


def server_of(system, width=1, **settings):
    return Server(system, 80 * width, 64, block_size=4, **settings)


def generated(server, workload):
    """Each request's prompt and outputs, and the run's metrics."""
    jobs = []

    class Recording(MeasuredExecutor):
        def submit(self, arrival):
            group = super().submit(arrival)
            jobs.append((arrival, group))
            return group

    metrics = replay(partial(Recording, stock_model()), server, workload, **AT_ONCE)
    assert len(jobs) == metrics.completed == 6
    return [(arrival, [row.new_tokens() for row in job.strategy.outputs]) for arrival, job in jobs], metrics


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("system", SYSTEMS)
def test_every_system_gives_stocks_tokens(system, num_beams):
    results, _ = generated(server_of(system, num_beams), replace(WORKLOAD, width=num_beams, is_beam_search=True))
    settings = {"num_beams": num_beams, "num_return_sequences": num_beams, "eos_token_id": None}
    for arrival, rows in results[:3]:
        assert rows == stock_rows(stock_model(), arrival.prompt, max_new_tokens=arrival.output_len, **settings)


def test_samples_do_not_depend_on_the_system():
    workload = replace(WORKLOAD, width=2)
    copied, _ = generated(server_of("orca-oracle", 2), workload)
    for preemption in ("swap", "recompute"):
        shared, metrics = generated(Server("paged", 100, 64, 4, preemption), workload)
        assert shared == copied and metrics.preemptions and metrics.blocks_saved > 0
    assert all(first != second for _, (first, second) in copied)


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_simulation_makes_the_same_decisions_as_the_engine(system):
    def usages(make_executor):
        seen = []

        def watched(scheduler, *rest):
            executor = make_executor(scheduler, *rest)
            step = executor.step

            def watched_step():
                seconds, num_tokens, finished = step()
                seen.append((scheduler.usage, num_tokens, len(finished)))
                return seconds, num_tokens, finished

            executor.step = watched_step
            return executor

        replay(watched, server_of(system), WORKLOAD, **AT_ONCE)
        return seen

    assert usages(partial(MeasuredExecutor, stock_model())) == usages(OPT_13B)
