"""Padding, and when a graph is made. The recorder here keeps the first call's forward, as a CUDA graph would."""

import copy
import weakref
from functools import partial

import peft
import pytest
import torch

import hf_paged
from hf_paged.runner.buckets import all_buckets, decode_bucket, prompt_bucket
from hf_paged.runner.graphs import StepGraphs
from tests.tiny import assert_matches_stock, model_pair, random_prompts, stock_model

CONFIG = {"backend": "reference", "block_size": 4}  # The CPU's kernels take no token outside a sequence.
LENGTH = {"max_new_tokens": 4, "min_new_tokens": 4}


def with_graphs(paged, errors=()):
    """Returns a list that gets the number of tokens of each graph. The first captures raise `errors`."""
    captured, errors = [], list(errors)

    def record(work):
        if errors:
            raise errors.pop()
        captured.append(len(work()))
        return work

    paged.engine.snapshot().runner.graphs = StepGraphs(torch.device("cpu"), lambda: record)
    return captured


def shapes_of(paged):
    return [shape[:2] for shape in paged.engine.snapshot().runner.graphs.replays]


def test_buckets_cover_every_step_with_few_graphs_and_little_padding():
    listed = set(all_buckets(4096, 200))
    assert len(listed) < 90
    for rows in range(1, 201):
        assert rows <= decode_bucket(rows).num_tokens < 2 * rows
        assert decode_bucket(rows) in listed
        for tokens in (rows, rows + 1, 20 * rows):
            bucket = prompt_bucket(tokens, rows)
            assert tokens <= bucket.num_tokens <= max(tokens + 32, 1.25 * tokens)
            assert rows <= bucket.num_sequences < bucket.num_tokens
            assert bucket in listed


@pytest.mark.parametrize("shape", ["llama-gqa", "opt-350m"])
def test_a_graph_serves_other_lengths_tables_and_pools(shape):
    stock, paged = model_pair(shape, speculation="off", **CONFIG)
    with_graphs(paged)
    for lengths in ((10, 9, 8), (200, 3, 77), (5, 6, 7, 8), (30, 1, 1)):
        assert_matches_stock(stock, paged, random_prompts(*lengths), **LENGTH)
    assert_matches_stock(stock, paged, random_prompts(21), **LENGTH, num_beams=3)
    assert shapes_of(paged) == [(4, 4), (32, 16)]


def test_chunks_without_logits_and_scored_tokens():
    stock, paged = model_pair(max_batch_tokens=7, **CONFIG)
    with_graphs(paged)
    assert_matches_stock(stock, paged, random_prompts(30, 9), **LENGTH)
    [text] = random_prompts(20)
    [score] = paged.engine.score([(text[:3], text[3:])])
    expected = stock(torch.tensor([text])).logits[0, 2:-1].log_softmax(-1)[range(17), text[3:]]
    torch.testing.assert_close(torch.tensor(score.logprobs), expected)
    assert (16, 15) in shapes_of(paged)


def test_moved_weights_or_another_precision_are_captured_again_and_hooks_never(request):
    stock, paged = model_pair(**CONFIG)
    captured = with_graphs(paged)
    assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    for model in (stock, paged):
        model.model.layers[0].mlp.up_proj.weight.data = -model.model.layers[0].mlp.up_proj.weight.data
    assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    assert captured == [1, 1]
    for module in (paged.model.embed_tokens, paged.model.layers[1].mlp):
        with module.register_forward_hook(lambda *_: None):
            assert_matches_stock(stock, paged, random_prompts(5, 6), **LENGTH)
    assert captured == [1, 1]
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    assert captured == [1, 1, 1]


def test_each_active_adapter_is_captured():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(), config).eval()
    paged = hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(**CONFIG))
    captured = with_graphs(paged)
    assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    with stock.disable_adapter(), paged.disable_adapter():
        assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    assert captured == [1, 1]


def test_an_adapter_of_another_rank_in_the_same_memory_is_captured_again():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], r=8, init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(num_hidden_layers=1), config).eval()
    paged = hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(**CONFIG))
    captured = with_graphs(paged)
    assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    for model in (stock, paged):
        a, b = (weight for name, weight in model.named_parameters() if "lora" in name)
        a.data, b.data = a.data[:4], b.data.view(-1, 4)[: len(b)]
    assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    assert captured == [1, 1]


def test_a_failed_capture_warns_once_and_runs_eagerly():
    stock, paged = model_pair(**CONFIG)
    captured = with_graphs(paged, [RuntimeError("not while capturing")])
    with pytest.warns(UserWarning, match="not while capturing") as caught:
        assert_matches_stock(stock, paged, random_prompts(5, 8, 3), max_new_tokens=6, min_new_tokens=6)
    assert (len(caught), captured) == (1, [])


def test_a_capture_that_ran_out_of_memory_is_tried_again():
    stock, paged = model_pair(**CONFIG)
    captured = with_graphs(paged, [torch.OutOfMemoryError()])
    assert_matches_stock(stock, paged, random_prompts(5), **LENGTH)
    assert captured == [1]


def test_steps_with_drafts_are_replayed():
    stock, paged = model_pair(**CONFIG)
    with_graphs(paged)
    bias = [[[5, 6], 5.0], [[6, 7], 5.0], [[7, 5], 5.0]]
    assert_matches_stock(stock, paged, [[5, 6, 7] * 4], max_new_tokens=40, min_new_tokens=40, sequence_bias=bias)
    assert paged.engine.stats().steps < 40
    assert (4, 4) in shapes_of(paged)


@pytest.mark.parametrize("shape", ["llama-dynamic-rope", "phi3-longrope"])
def test_rope_that_goes_by_the_length_is_replayed_up_to_its_threshold(shape):
    stock, paged = model_pair(shape, speculation="off", **CONFIG)
    paged(torch.tensor(random_prompts(30)))  # The module now holds the frequencies of a long text.
    captured = with_graphs(paged)
    assert_matches_stock(stock, paged, random_prompts(20), **LENGTH)
    assert not captured
    assert_matches_stock(stock, paged, random_prompts(12), max_new_tokens=8, min_new_tokens=8)
    assert captured == [1]


def test_a_buffer_that_a_graph_reads_lasts_as_long_as_the_call():
    _, paged = model_pair("llama-dynamic-rope", speculation="off", **CONFIG)
    captured, stream = with_graphs(paged), paged.engine.stream(hf_paged.Request([5, 6], **LENGTH))
    frequencies = weakref.ref(paged.model.rotary_emb.inv_freq)
    for _ in range(3):
        next(stream)
    with torch.no_grad():
        paged(torch.tensor(random_prompts(30)))
    assert captured == [1]
    assert paged.model.rotary_emb.inv_freq is not frequencies()
    assert frequencies() is not None


def test_a_step_with_a_long_chunk_runs_eagerly_and_says_where_that_lies(monkeypatch):
    stock, paged = model_pair(max_batch_tokens=16, **CONFIG)
    ops, seen = paged.engine.snapshot().runner.ops, {}
    attention = ops.attention

    def watched(query, blocks, layer, batch, params):
        seen[len(query)] = batch.long_chunks
        return attention(query, blocks, layer, batch, params)

    monkeypatch.setattr(ops, "is_long_chunk", lambda num_queries, context_len: num_queries > 5)
    monkeypatch.setattr(ops, "attention", watched)
    with_graphs(paged)
    assert_matches_stock(stock, paged, random_prompts(5, 18), **LENGTH)
    assert (seen[16], seen[8]) == (((5, 11, 11, 2),), ((1, 7, 18, 2),))
