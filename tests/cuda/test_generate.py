"""Whole calls on the CUDA kernels: in the emulator, and on a card."""

import pytest
import torch

from hf_paged import Request
from hf_paged.ops import selection
from hf_paged.ops.reference import ReferenceOps
from hf_paged.ops.selfcheck import HeadShape, find_mismatch
from tests.models import test_lora as lora
from tests.tiny import assert_matches_stock, model_pair, random_prompts, stock_rows, token_ids

PROMPTS = random_prompts(5, 33, 17, 20)
CACHE = torch.bfloat16, 16, [HeadShape(num_heads=2, num_kv_heads=1, key_dim=64, value_dim=64)]


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.cuda_emulated), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    if request.param == "cpu":
        ops = request.getfixturevalue("emulated_ops")
        monkeypatch.setattr(selection, "native_ops", lambda device_type: ops)
    return torch.device(request.param)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("preemption", ["swap", "recompute"])
@pytest.mark.parametrize("shape", ["llama-gqa", "opt-350m"])
def test_generate_equals_stock_under_preemption(device, shape, preemption, settings):
    stock, paged = model_pair(shape, block_size=4, num_blocks=16, max_batch_tokens=24, preemption=preemption)
    assert_matches_stock(stock.to(device), paged.to(device), PROMPTS, max_new_tokens=10, min_new_tokens=10, **settings)
    stats = paged.engine.stats()
    assert stats.backend == "cuda"
    assert stats.preemptions > 0


@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_other_kinds_of_model(device, kind):
    stock, paged = model_pair(kind, block_size=4)
    assert_matches_stock(stock.to(device), paged.to(device), PROMPTS[::2], max_new_tokens=3, num_beams=2)
    assert paged.engine.stats().backend == "cuda"


def test_each_row_gets_its_own_adapter(device):
    stock, paged = (model.to(device) for model in lora.pair())
    lora.assert_rows_match(stock, paged)
    assert_matches_stock(stock, paged, PROMPTS[::2], max_new_tokens=3)
    assert paged.engine.stats().backend == "cuda"


def test_the_kernels_pass_their_first_use_check(device):
    assert find_mismatch(selection.native_ops(device.type), device, *CACHE) is None


@pytest.mark.parametrize("fault", [lambda result: result * 1.1, lambda result: result * torch.nan, lambda x: x.view(7)])
def test_kernels_that_fail_it_give_way_to_the_reference(monkeypatch, fault):
    class Faulty(ReferenceOps):
        name = "cuda"

        def attention(self, *arguments):
            return fault(super().attention(*arguments))

    monkeypatch.setattr(selection, "native_ops", lambda device_type: Faulty())
    monkeypatch.setattr(
        selection, "_first_use_mismatch", lambda _, *cache: find_mismatch(Faulty(), torch.device("cpu"), *cache)
    )
    with pytest.warns(RuntimeWarning, match="FAILED THEIR CHECK"):
        assert selection.select_ops("auto", {torch.device("cuda", 0)}, *CACHE).name == "reference"


@pytest.mark.gpu
def test_graphs_are_replayed_over_a_new_pool_and_a_longer_context():
    stock, paged = (model.cuda() for model in model_pair())
    assert_matches_stock(stock, paged, random_prompts(10, 9, 8), max_new_tokens=5, min_new_tokens=5)
    graphs = paged._paged_client.snapshots.runner.graphs
    replays = dict(graphs.replays)
    assert_matches_stock(stock, paged, random_prompts(2000, 3, 70), max_new_tokens=5, min_new_tokens=5)
    assert replays
    assert all(graphs.replays[shape] is replay for shape, replay in replays.items())


@pytest.mark.gpu
def test_a_callers_own_stream():
    stock, paged = (model.cuda() for model in model_pair())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = paged.engine.generate([Request(prompt) for prompt in PROMPTS])
    assert token_ids(results) == [stock_rows(stock, prompt)[0] for prompt in PROMPTS]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two CUDA cards")
def test_each_layers_cache_lies_on_its_card():
    import accelerate

    stock, paged = model_pair()
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    accelerate.dispatch_model(paged, places | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1))
    assert_matches_stock(stock.cuda(), paged, PROMPTS, max_new_tokens=8, num_beams=2)
    assert [layer.device.index for layer in paged.engine.cache.layers] == [0, 1]
