from itertools import islice, pairwise
from statistics import fmean, pstdev

import pytest

from hf_paged.bench.serving.workloads import WORKLOADS


def first(name, count, max_length=2048, seed=0):
    return list(islice(WORKLOADS[name].arrivals(None, 1, max_length, seed), count))


@pytest.mark.parametrize(("name", "prompt", "output"), [("sharegpt", 161.31, 337.99), ("alpaca", 19.31, 58.45)])
def test_lengths_have_the_papers_means(name, prompt, output):
    arrivals = first(name, 6400)
    assert fmean(len(each.prompt) for each in arrivals) == pytest.approx(prompt, rel=0.015)
    assert fmean(each.output_len for each in arrivals) == pytest.approx(output, rel=0.015)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_request_fits_the_context(name):
    assert all(each.output_len >= 1 and len(each.prompt) + each.output_len <= 360 for each in first(name, 500, 360))


def test_arrivals_are_poisson():
    times = [each.time for each in WORKLOADS["alpaca"].arrivals(5, 1000, 2048, 0)]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert len(times) == 5000 and min(gaps) >= 0 and 995 < times[-1] < 1000
    assert pstdev(gaps) == pytest.approx(0.2, rel=0.05)
    assert fmean(gap > 0.4 for gap in gaps) == pytest.approx(0.135, abs=0.015)


def test_the_seed_fixes_the_requests_whatever_the_rate():
    slow, fast = (list(WORKLOADS["sharegpt"].arrivals(rate, 50 / rate, 2048, 3)) for rate in (1, 10))
    assert (
        [each[1:] for each in slow]
        == [each[1:] for each in fast]
        == [each[1:] for each in first("sharegpt", 50, seed=3)]
    )
    assert first("sharegpt", 50, seed=3) != first("sharegpt", 50, seed=4)


@pytest.mark.parametrize("prefix_len", [80, 341])
def test_prompts_share_their_prefix_and_no_more(prefix_len):
    prompts = [each.prompt for each in first(f"prefix-{prefix_len}", 300)]
    assert len({tuple(prompt[:prefix_len]) for prompt in prompts}) == 1
    assert len({tuple(prompt[: prefix_len + 4]) for prompt in prompts}) == 300


def test_most_chat_histories_reach_the_cut():
    arrivals = first("chatbot", 800)
    assert max(each.output_len for each in arrivals) == max(len(each.prompt) for each in arrivals) == 1024
    assert 0.5 < fmean(len(each.prompt) == 1024 for each in arrivals) < 0.9
