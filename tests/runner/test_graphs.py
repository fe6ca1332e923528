"""The buffer and bucket logic, with a recorder that freezes all that a CUDA graph would but the arithmetic."""

import copy

import peft
import pytest
import torch

import hf_paged
from hf_paged.runner.graphs import MAX_GRAPH_ROWS, DecodeGraphs, bucket_size
from tests.tiny import assert_matches_stock, model_pair, random_prompts, stock_model


def with_graphs(paged, recorder):
    paged.engine.snapshot().runner.graphs = DecodeGraphs(torch.device("cpu"), lambda: recorder)


@pytest.fixture
def recordings():
    return []


@pytest.fixture
def recorder(recordings):
    def record(forward):
        result = forward()
        recordings.append(len(result))
        return lambda: result.copy_(forward())

    return record


def test_buckets_cover_every_size_with_few_graphs():
    buckets = {rows: bucket_size(rows) for rows in range(1, MAX_GRAPH_ROWS + 1)}
    assert all(rows <= bucket <= min(2 * rows, MAX_GRAPH_ROWS) for rows, bucket in buckets.items())
    assert len(set(buckets.values())) < 16


@pytest.mark.parametrize("shape", ["llama-gqa", "opt-350m"])
def test_a_recording_serves_other_lengths_tables_and_pools(shape, recorder, recordings):
    stock, paged = model_pair(shape, block_size=4, speculation="off")
    with_graphs(paged, recorder)
    for lengths in ((10, 9, 8), (200, 3, 77), (5, 6, 7, 8)):
        assert_matches_stock(stock, paged, random_prompts(*lengths), max_new_tokens=9, min_new_tokens=9)
    assert_matches_stock(stock, paged, random_prompts(21), max_new_tokens=9, min_new_tokens=9, num_beams=3)
    assert recordings == [4]


def test_moved_weights_are_recorded_again_and_hooks_are_not_recorded(recorder, recordings):
    stock, paged = model_pair()
    with_graphs(paged, recorder)
    assert_matches_stock(stock, paged, random_prompts(5), max_new_tokens=3)
    for model in (stock, paged):
        model.model.layers[0].mlp.up_proj.weight.data = -model.model.layers[0].mlp.up_proj.weight.data
    assert_matches_stock(stock, paged, random_prompts(5), max_new_tokens=3)
    assert recordings == [1, 1]
    paged.model.embed_tokens.register_forward_hook(lambda *_: None)
    assert_matches_stock(stock, paged, random_prompts(5, 6), max_new_tokens=3)
    assert recordings == [1, 1]


def test_each_active_adapter_is_recorded_and_named_ones_are_not(recorder, recordings):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(), config).eval()
    paged, settings = hf_paged.patch(copy.deepcopy(stock)), {"max_new_tokens": 3, "min_new_tokens": 3}
    with_graphs(paged, recorder)
    assert_matches_stock(stock, paged, random_prompts(5), **settings)
    assert_matches_stock(stock, paged, random_prompts(5), **settings, adapter_names=["__base__"])
    assert recordings == [1]
    with stock.disable_adapter(), paged.disable_adapter():
        assert_matches_stock(stock, paged, random_prompts(5), **settings)
    assert recordings == [1, 1]


def test_a_failed_capture_warns_once_and_runs_eagerly():
    def refuse(forward):
        raise RuntimeError("not while capturing")

    stock, paged = model_pair()
    with_graphs(paged, refuse)
    with pytest.warns(UserWarning, match="not while capturing") as caught:
        assert_matches_stock(stock, paged, random_prompts(5, 8, 3), max_new_tokens=5)
    assert len(caught) == 1


def test_a_capture_that_ran_out_of_memory_is_tried_again(recorder, recordings):
    errors = [torch.OutOfMemoryError()]

    def refuse_once(forward):
        if errors:
            raise errors.pop()
        return recorder(forward)

    stock, paged = model_pair()
    with_graphs(paged, refuse_once)
    assert_matches_stock(stock, paged, random_prompts(5), max_new_tokens=5, min_new_tokens=5)
    assert recordings == [1]


def test_steps_with_drafts_are_replayed(recorder, recordings):
    stock, paged = model_pair(block_size=4)
    with_graphs(paged, recorder)
    bias = [[[5, 6], 5.0], [[6, 7], 5.0], [[7, 5], 5.0]]
    assert_matches_stock(stock, paged, [[5, 6, 7] * 4], max_new_tokens=40, min_new_tokens=40, sequence_bias=bias)
    assert paged.engine.stats().steps < 40
    assert 4 in recordings
