from statistics import fmean

import pytest

from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_draw_has_the_workloads_size(name):
    workload = WORKLOADS[name]
    job = workload.draw(seed=0)
    assert job == workload.draw(seed=0) != workload.draw(seed=1)
    assert len(job.prompts) == len(job.output_lengths) == workload.num_requests
    assert len({tuple(prompt[: workload.shared_prefix]) for prompt in job.prompts}) == 1
    assert fmean(map(len, job.prompts)) - workload.shared_prefix == pytest.approx(workload.mean_prompt, rel=0.03)
    # The longest answers of sharegpt are cut to 1,024 tokens.
    assert fmean(job.output_lengths) == pytest.approx(workload.mean_output, rel=0.15 if name == "sharegpt" else 0.03)


def test_a_scale_shrinks_requests_and_answers():
    job = WORKLOADS["samples"].draw(seed=0, scale=0.25)
    assert len(job.prompts) == 4
    assert job.num_tokens == pytest.approx(4 * 4 * 58 / 4, rel=0.1)
