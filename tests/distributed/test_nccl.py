"""The same checks on two GPUs."""

import pytest
import torch
import transformers
from torch import distributed

from tests.distributed.ranks import on_ranks, saved, sharded
from tests.distributed.test_failure import break_down, die, fail_at_third_step
from tests.distributed.test_parity import PROMPTS, check_under_preemption
from tests.tiny import assert_matches_stock, random_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU a rank")]


@pytest.mark.parametrize("shape", ["llama-biases", "opt-350m"])
def test_greedy_beams_and_samples_under_preemption(tmp_path, shape):
    saved(tmp_path, shape)
    first, second = on_ranks(2, check_under_preemption, tmp_path, gpus=True)
    assert first == second
    assert first[1].backend == "cuda"


def check_placement_and_graphs(folder):
    model, own = sharded(folder), torch.device("cuda", distributed.get_rank())
    stock, loop = transformers.AutoModelForCausalLM.from_pretrained(folder).to(own), model._paged_client
    assert {x.device for x in (*model.parameters(), *model.buffers(), *model.engine.cache.layers)} == {own}
    assert torch.cuda.memory_reserved(1 - own.index) == 0
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=8, min_new_tokens=8)
    loop.tp_group.calls.clear()
    assert_matches_stock(stock, model, random_prompts(90, 3, 40, 7), max_new_tokens=8, min_new_tokens=8)
    assert loop.tp_group.calls["all_reduce"] == 5  # The prompts' step. The other seven replay theirs.


def test_each_rank_keeps_to_its_gpu_and_replays_its_sums_from_a_graph(tmp_path):
    saved(tmp_path)
    on_ranks(2, check_placement_and_graphs, tmp_path, gpus=True)


@pytest.mark.parametrize(("fault", "cause"), [(break_down, "rank 1 raised ZeroDivisionError"), (die, "rank 1 died")])
def test_a_failure_frees_a_rank_that_waits_in_nccl(tmp_path, fault, cause):
    saved(tmp_path)
    errors, _ = on_ranks(2, fail_at_third_step, tmp_path, 1, fault, dying=[1] if fault is die else [], gpus=True)
    assert all(cause in error for error in errors)
