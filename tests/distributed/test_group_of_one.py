"""A model that is split one way. It still issues every collective, so one GPU is enough to run NCCL."""

import pytest
import torch
import transformers
from torch import distributed

import hf_paged
from hf_paged.distributed.tp_group import _keep_from_shutdown
from hf_paged.patching.sharded import ShardLoader
from tests.distributed.ranks import on_ranks, saved
from tests.tiny import assert_matches_stock, random_prompts

_models = []  # A script's model is alive until the interpreter ends.


def generate_and_destroy(folder):
    """Returns how many sums the host issued in each call."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    loader = ShardLoader(load, None, folder, tp_size=1)
    tp_group = loader.join()
    model, sums = hf_paged.patch(loader.load(tp_group), hf_paged.PagedConfig(speculation="off")), []
    _models.append(model)
    for lengths in ((5, 3), (2, 7), (9, 4)):
        tp_group.calls.clear()
        assert_matches_stock(load(folder), model, random_prompts(*lengths), max_new_tokens=4, min_new_tokens=4)
        sums.append(tp_group.calls["all_reduce"])
    distributed.destroy_process_group()
    return sums, tp_group.device.type


@pytest.mark.gpu
def test_nccl_runs_in_graphs_and_the_script_can_destroy_its_groups(tmp_path):
    saved(tmp_path)
    # Five sums in a forward. Each of the two shapes has an eager one and a captured one, and is then replayed.
    assert on_ranks(1, generate_and_destroy, tmp_path, gpus=True, seconds=60) == [([15, 5, 0], "cuda")]


def test_the_same_script_on_gloo(tmp_path):
    saved(tmp_path)
    assert on_ranks(1, generate_and_destroy, tmp_path) == [([20, 20, 20], "cpu")]


def groups_shut_down():
    kept, other, shut_down = distributed.new_group(), distributed.new_group(), []
    _keep_from_shutdown(kept)
    distributed.all_reduce(torch.ones(1), group=kept)
    distributed.gather(torch.ones(1), [torch.ones(1)], dst=0, group=kept)
    distributed.ProcessGroup.shutdown = lambda group: shut_down.append(group)
    distributed.destroy_process_group()
    return kept in shut_down, other in shut_down


def test_destroying_all_groups_spares_the_one_that_graphs_hold():
    assert on_ranks(1, groups_shut_down) == [(False, True)]
