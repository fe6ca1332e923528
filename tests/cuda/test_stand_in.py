"""The stand-in keeps a card's rules, and counts what a step asks of the card."""

import gc
from itertools import pairwise

import pytest
import torch
import transformers

from hf_paged import Request
from hf_paged.cli.placement import choose_device_map
from hf_paged.decoding.penalties import CountPenalty
from hf_paged.ops.out_of_memory import is_out_of_memory
from hf_paged.ops.transfer import Download
from hf_paged.runner.capture import CudaRecorder
from tests.cuda.test_engine import on_card
from tests.models import test_lora as lora
from tests.tiny import random_prompts, stock_model

pytestmark = pytest.mark.cuda_emulated


def test_results_stay_on_the_card_and_devices_do_not_mix(card):
    host = torch.arange(4.0)
    moved = host.cuda()
    assert {x.device.type for x in (moved[1:], moved * torch.tensor(2), host.to(moved), moved[[0]])} == {"cuda"}
    assert {x.device.type for x in (host, moved.cpu(), moved.new_zeros(1, device="cpu"))} == {"cpu"}
    for mistake in lambda: moved + host, lambda: torch.cat([moved, host]), lambda: host[moved.long()], moved.numpy:
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()


@pytest.mark.parametrize("wait", [torch.Tensor.tolist, torch.Tensor.cpu, lambda x: x[x > 0], lambda x: x[[0]]])
def test_a_wait_is_counted_and_ends_a_capture(card, wait):
    values = torch.ones(2, device="cuda")
    wait(values)
    assert card.counts["syncs"] == 1
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(values)


def test_a_download_arrives_only_with_a_wait(card):
    values = torch.ones(2, device="cuda")
    early, download = values.to("cpu", non_blocking=True), Download(values)
    assert early.tolist() != [1, 1]
    assert download.wait().tolist() == early.tolist() == [1, 1]
    assert card.counts["syncs"] == 1


def test_a_graph_follows_values_but_neither_python_nor_new_addresses(card):
    values, weight, factors = torch.ones(2, device="cuda"), torch.nn.Parameter(torch.ones(2, device="cuda")), [2]
    result = torch.empty_like(values)
    replay = CudaRecorder(values.device)(lambda: result.copy_((values * factors[0]).add_(weight)))
    values += 1
    factors[0], weight.data = 100, weight.data * 100
    replay()
    assert result.tolist() == [5, 5]


def test_no_garbage_is_collected_during_a_capture(card):
    device, collects = torch.device("cuda", 0), []
    CudaRecorder(device)(lambda: collects.append(gc.isenabled()))
    assert collects == [False]
    assert gc.isenabled()


DECODE_KINDS = {
    "greedy": {},
    "lora": {},
    "sampled": {"do_sample": True},
    "top-p": {"do_sample": True, "top_k": 0, "top_p": 0.9},
    "penalties": {"repetition_penalty": 1.2, "min_new_tokens": 9, "logits_processor": CountPenalty(0.1, 0.2)},
}


def counts_by_step(card, engine, requests):
    """What each call of the engine's `step` asks of the card. It launches the step after the one that it records."""
    steps = []
    engine.client.on_step = lambda _: steps.append(card.counts.copy())
    engine.generate(requests)
    return [later - earlier for earlier, later in pairwise(steps)]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", DECODE_KINDS)
def test_what_a_decode_step_asks_of_the_card(card, kind):
    engine = on_card(lora.adapted() if kind == "lora" else stock_model(), speculation="off", block_size=16).engine
    fields = DECODE_KINDS[kind] | {"max_new_tokens": 9, "eos_token_id": [], "seed": 0}
    step = counts_by_step(card, engine, [Request(prompt, **fields) for prompt in random_prompts(2, 3)])[-2]
    assert (step["syncs"], step["uploads"], step["replays"]) == (1, 1, 1), step
    assert step["calls"] + step["launches"] <= 15, step


def test_what_a_step_with_prompts_asks_of_the_card(card):
    """Each request is one prompt and one more token, and the next one's prompt joins that token's step."""
    num_layers, config = 4, {"speculation": "off", "block_size": 16, "max_batch_tokens": 8, "frozen_weights": True}
    engine = on_card(stock_model(num_hidden_layers=num_layers), prefix_caching=False, **config).engine
    requests = [Request(prompt, max_new_tokens=2, eos_token_id=[]) for prompt in random_prompts(*[7] * 8)]
    step = counts_by_step(card, engine, requests)[-4]
    assert (step["syncs"], step["uploads"]) == (1, 1), step
    assert step["replays"] and step["replays"] + step["calls"] + step["launches"] <= 4 * num_layers, step


def test_preparing_a_request_asks_nothing_of_the_card(card):
    engine = on_card(stock_model(), frozen_weights=True).engine
    engine.snapshot()
    card.counts.clear()
    engine.prepare([Request([5, 6], max_new_tokens=9, max_time=9, **fields) for fields in DECODE_KINDS.values()])
    assert not +card.counts


@pytest.mark.parametrize(
    ("dtype", "quantize", "expected"),
    [("auto", None, "auto"), ("bfloat16", None, {"": 0}), ("float32", "int8", {"": 0})],
)
def test_a_model_that_fits_one_card_is_not_spread(card, monkeypatch, dtype, quantize, expected):
    """100 million weights, and cards of 256 MiB."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config = transformers.LlamaConfig(vocab_size=780_000, hidden_size=64, num_hidden_layers=0, num_attention_heads=1)
    assert choose_device_map(config, dtype, quantize) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: out of memory", True),
        ("CUDA failed in attention: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_which_errors_mean_that_memory_ran_out(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected
