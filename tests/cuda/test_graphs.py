"""CUDA graphs over many kinds of model and step: on the stand-in, and on a card."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers

from hf_paged import Request
from hf_paged.runner.capture import CudaRecorder
from hf_paged.runner.sizing import grown_size
from tests.cuda.test_engine import any_card, on_card  # noqa: F401
from tests.models import test_lora as lora
from tests.tiny import HYBRID_KINDS, KINDS, assert_matches_stock, random_prompts, served, stock_model

LENGTH = {"max_new_tokens": 4, "min_new_tokens": 4}
QUICK_KINDS = ("olmo2", "mixtral")


def shapes_of(model):
    return {shape[:2] for shape in model.engine.snapshot().runner.graphs.replays}


def check_with_graphs(kind):
    """Each shape runs eagerly, is captured, and is replayed with other lengths. Returns the shapes."""
    stock = stock_model(kind)
    paged = on_card(stock, speculation="off")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hf_paged")
        for lengths in ((2, 3), (4, 2), (1, 9)):
            assert_matches_stock(stock, paged, random_prompts(*lengths), max_new_tokens=2, min_new_tokens=2)
    return shapes_of(paged)


def expected_shapes(kind):
    config = stock_model(kind).config
    has_few_experts = hasattr(config, "num_experts_per_tok") and kind not in ("deepseek_v3", "llama4_text")
    return set() if kind in HYBRID_KINDS else {(2, 2)} if has_few_experts else {(2, 2), (16, 15)}


@pytest.mark.cuda_emulated
@pytest.mark.parametrize("kind", [x if x in QUICK_KINDS else pytest.param(x, marks=pytest.mark.slow) for x in KINDS])
def test_which_kinds_of_model_get_graphs_on_the_stand_in(card, kind):
    assert check_with_graphs(kind) == expected_shapes(kind)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_which_kinds_of_model_get_graphs(kind):
    assert check_with_graphs(kind) == expected_shapes(kind)


@pytest.mark.usefixtures("any_card")
@pytest.mark.filterwarnings("error:hf_paged")
def test_each_layer_may_choose_its_own_number_of_experts():
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "head_dim": 8}
    config = transformers.HunYuanMoEV1Config(**sizes, num_hidden_layers=2, num_experts=4, moe_topk=[1, 2])
    torch.manual_seed(0)
    stock = transformers.HunYuanMoEV1ForCausalLM(config).eval()
    paged = on_card(stock)
    assert_matches_stock(stock, paged, random_prompts(3), **LENGTH)
    assert (shapes_of(paged), paged.engine.snapshot().model.max_graph_tokens) == ({(1, 1)}, 8)


@pytest.mark.usefixtures("any_card")
@pytest.mark.filterwarnings("error:hf_paged")
def test_dynamic_rope_is_captured_after_a_forward_over_a_long_text():
    stock = stock_model("llama-dynamic-rope", num_hidden_layers=1)
    paged = on_card(stock)
    paged.engine.snapshot()
    paged.model.rotary_emb(torch.ones(1, device="cuda"), torch.arange(30, device="cuda")[None])
    assert_matches_stock(stock, paged, random_prompts(3), **LENGTH)
    assert shapes_of(paged) == {(1, 1)}


def logprob_errors(stock, paged, *lengths):
    """In 16 bits rounding decides near ties, so stock scores the tokens that the engine chose."""
    errors, prompts = [], random_prompts(*lengths)
    results = paged.engine.generate([Request(x, logprobs=True, max_new_tokens=4, eos_token_id=[]) for x in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        logits = stock.float()(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        errors.append(torch.tensor(output.logprobs) - logits.log_softmax(-1)[range(4), output.token_ids])
    return torch.cat(errors).abs()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:hf_paged")
def test_bfloat16_experts_with_prompts_in_a_graph():
    stock = stock_model("mixtral", intermediate_size=64).bfloat16()
    paged = on_card(stock, speculation="off")
    for lengths in ((20, 7), (9, 21), (3, 25)):
        # Rounding can send a token to another expert, so a few errors may be large.
        assert logprob_errors(stock, paged, *lengths).median() < 0.1
    assert ((32, 16) in shapes_of(paged)) == (torch.cuda.get_device_capability()[0] in (9, 10))


@pytest.mark.gpu
def test_a_long_prompt_beside_a_short_one_runs_eagerly():
    stock = stock_model(num_attention_heads=2, num_key_value_heads=1, head_dim=64, num_hidden_layers=1).half()
    paged = on_card(stock, speculation="off", block_size=16)
    for _ in range(2):
        assert logprob_errors(stock, paged, 5, 1600).max() < 0.05
    assert shapes_of(paged) == {(2, 2)}


@pytest.mark.usefixtures("any_card")
def test_under_autocast_a_graph_follows_the_weights():
    stock = stock_model(num_hidden_layers=1)
    eager, paged = on_card(stock, cuda_graphs=False), on_card(stock)
    request = Request(random_prompts(3)[0], logprobs=True, **LENGTH)
    for _ in range(2):
        with torch.autocast("cuda", torch.float16):
            ours, expected = (model.engine.generate([request])[0].outputs[0] for model in (paged, eager))
            shapes = shapes_of(paged)
        assert ours.token_ids == expected.token_ids
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=0.02)  # Padding may change the order of sums.
        for model in (eager, paged):
            model.model.layers[0].mlp.up_proj.weight.detach().neg_()
    assert shapes == {(1, 1), (16, 15)}


@pytest.mark.usefixtures("any_card")
@pytest.mark.filterwarnings("error:hf_paged", "ignore::UserWarning:peft")
def test_one_graph_serves_any_mixture_of_adapters():
    stock = lora.adapted(stock_model(num_hidden_layers=1), target_modules=["q_proj", "down_proj", "lm_head"])
    paged = on_card(stock, speculation="off")
    for names in (lora.NAMES, ["b"] * 4, ["__base__", "a", "a", "b"]):
        lora.assert_rows_match(stock, paged, names, max_new_tokens=2, min_new_tokens=2)
    assert len(paged.engine.snapshot().runner.graphs.replays) == len(shapes_of(paged)) == 2


@pytest.mark.usefixtures("any_card")
def test_an_assistants_steps_are_replayed():
    stock = stock_model(num_hidden_layers=1)
    paged, assistant, inputs = on_card(stock), copy.deepcopy(stock).cuda(), torch.tensor(random_prompts(3))
    assistant.generation_config.assistant_confidence_threshold = 0
    settings = {"max_new_tokens": 6, "eos_token_id": None}
    result = served(paged, inputs=inputs.cuda(), assistant_model=assistant, **settings)
    assert result.tolist() == stock.generate(inputs, **settings).tolist()
    assert paged._paged_client.snapshots.of_assistant(assistant).runner.graphs.replays


@pytest.mark.usefixtures("any_card")
@pytest.mark.parametrize("fault", [lambda x: (x * 2).sum().item(), lambda x: x.nonzero(), lambda x: x.view(7)])
def test_a_failed_capture_leaves_torch_unharmed(fault):
    values, result = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")
    with pytest.raises(RuntimeError):
        CudaRecorder(values.device)(lambda: fault(values))
    assert 0 <= torch.rand(1, device="cuda").item() < 1
    torch.cuda.empty_cache()
    replay = CudaRecorder(values.device)(lambda: result.copy_(values * 2))
    values += 1
    replay()
    assert result.tolist() == [4, 4]


@pytest.mark.usefixtures("any_card")
def test_a_model_that_waits_for_the_card_goes_on_eagerly():
    """XGLM's table of positions grows with the largest one."""
    torch.manual_seed(0)
    config = transformers.XGLMConfig(
        vocab_size=97, d_model=32, ffn_dim=32, num_layers=1, attention_heads=2, init_std=1.0
    )
    stock = transformers.XGLMForCausalLM(config).eval()
    paged = on_card(stock)
    with pytest.warns(UserWarning, match="without CUDA graphs") as caught:
        assert_matches_stock(stock, paged, random_prompts(3), **LENGTH, pad_token_id=0)
    assert (len(caught), shapes_of(paged)) == (1, set())


@pytest.mark.cuda_emulated
def test_a_step_with_prompts_is_one_replay_and_its_pool_grows_without_a_wait(card):
    paged = on_card(stock_model(), speculation="off")
    runner, counts = paged.engine.snapshot().runner, []
    execute, requests = runner.execute, [Request(prompt, max_new_tokens=1) for prompt in random_prompts(2, 3)]

    def counted(*arguments):
        before = card.counts.copy()
        result = execute(*arguments)
        counts.append(card.counts - before)
        return result

    runner.execute = counted
    for _ in range(3):
        paged.engine.generate(requests)
    step = counts[2]
    assert (step["replays"], step["syncs"], step["uploads"]) == (1, 0, 2)  # The second has the pool's addresses.
    assert step["launches"] + step["calls"] <= 4 * len(runner.cache.layers)


@pytest.mark.cuda_emulated
def test_a_pool_is_safe_from_the_callers_other_streams(card):
    """What one stream still has to do must neither land on the next pool, nor read memory that another may reuse."""
    paged = on_card(stock_model(num_hidden_layers=1))
    paged.engine.generate([Request([5], max_new_tokens=1)])
    cache = paged.engine.snapshot().runner.cache
    cache.grow(1)
    [old] = cache.layers
    with torch.cuda.stream(side := torch.cuda.Stream()):
        cache.grow(2)
        assert old.used_on is side
        card.counts.clear()
        cache.release()
    assert not card.counts["uploads"]


@pytest.mark.parametrize(("held", "touched", "most", "expected"), [(0, 9, 20, 20), (0, 9, 500, 36), (30, 31, 32, 60)])
def test_a_pool_on_a_card_grows_seldom_and_not_far_past_the_work(held, touched, most, expected):
    cache = SimpleNamespace(num_blocks=held, layers=[SimpleNamespace(is_cpu=False)])
    assert grown_size(cache, SimpleNamespace(num_touched=touched, num_blocks=1000), most) == expected
