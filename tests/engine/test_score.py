"""`engine.score` and a prompt's log-probabilities, against stock's forward on each text alone."""

import copy
import random
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import hf_paged
from hf_paged.engine import pairs as pairs_module
from hf_paged.engine.request import DetailedRequest, Details
from hf_paged.runner.runner import Runner
from tests.tiny import VOCAB, model_pair, random_prompts, stock_model, stock_rows


@pytest.fixture(scope="module")
def stock():
    return stock_model()


def patched(stock, **config):
    return hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(**config))


@torch.no_grad()
def stock_logprobs(stock, token_ids, **arguments):
    """For each token but the first, the distribution in its place."""
    if "dynamic" in str(getattr(stock.config, "rope_parameters", "")):
        stock = copy.deepcopy(stock)  # It would remember the longest text that it has seen.
    return stock(torch.tensor([token_ids[:-1]]), use_cache=False, **arguments).logits[0].log_softmax(-1)


def assert_scores(stock, pairs, scores, **arguments):
    for (context, answer), score in zip(pairs, scores, strict=True):
        expected = stock_logprobs(stock, context + answer, **arguments)[-len(answer) :]
        assert score.logprobs == pytest.approx(expected[range(len(answer)), answer].tolist(), abs=2e-4)
        assert score.logprob == pytest.approx(sum(score.logprobs))
        assert score.is_greedy == (expected.argmax(-1).tolist() == answer)


def multiple_choice(num_shots, question_lengths, answer_lengths):
    """No two questions begin alike, and no two answers."""
    (shots,) = random_prompts(num_shots)
    questions = [[3 + n, *rest] for n, rest in enumerate(random_prompts(*(x - 1 for x in question_lengths), seed=1))]
    answers = [[3 + n, *rest] for n, rest in enumerate(random_prompts(*(x - 1 for x in answer_lengths), seed=2))]
    return [(shots + question, answer) for question in questions for answer in answers]


def tangled_pairs(rng, count):
    """Texts that branch off one another, repeat and contain one another, each split anywhere."""
    texts, pairs = [[3]], []
    for _ in range(count):
        stem = rng.choice(texts)
        text = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])] + rng.choices([3, 4, 5], k=rng.randint(0, 14))
        texts.append(text := [*text, 4, 5][: min(40, max(2, len(text)))])
        split = rng.choice([len(text) - 1, rng.randrange(1, len(text))])
        pairs.append((text[:split], text[split:]))
    return pairs


@pytest.fixture
def logit_rows(monkeypatch):
    """How many rows of logits each step asks for."""
    counts, execute = [], Runner.execute

    def counted(self, model, step):
        counts.append(step.num_logits)
        return execute(self, model, step)

    monkeypatch.setattr(Runner, "execute", counted)
    return counts


@pytest.mark.parametrize("shape", ["llama-gqa", "qwen3_5_text"])
def test_every_token_is_computed_once_and_the_head_runs_only_for_answers(shape, logit_rows):
    stock, paged = model_pair(shape)
    pairs = multiple_choice(37, [9, 21, 14], [1, 4, 6])
    random.Random(0).shuffle(pairs)
    paged.engine.stats()
    logit_rows.clear()
    assert_scores(stock, pairs, paged.engine.score(pairs))
    stats = paged.engine.stats()
    assert (stats.computed_tokens, stats.steps, stats.blocks_used) == (37 + 9 + 21 + 14 + 3 * (3 + 5), 3, 0)
    assert sum(logit_rows) == 3 * (1 + 3 + 5)


def test_the_head_skips_what_lies_between_two_answers_in_one_text(stock, logit_rows):
    paged, (text,) = patched(stock), random_prompts(60)
    pairs = [(text[:10], text[10:13]), (text[:30], text[30:34]), (text[:58], text[58:])]
    paged.engine.stats()
    logit_rows.clear()
    assert_scores(stock, pairs, paged.engine.score(pairs))
    assert (paged.engine.stats().computed_tokens, sum(logit_rows)) == (59, 3 + 4 + 2)


def test_trees_share_their_shots_through_the_cache(stock):
    paged = patched(stock, block_size=4, max_sequences=6)
    pairs = multiple_choice(40, [7] * 6, [3, 3, 3])
    assert_scores(stock, pairs, paged.engine.score(pairs))
    # Each of the later two trees computes the shots' last block again.
    assert paged.engine.stats().computed_tokens == 40 + 6 * (7 + 3 * 2) + 2 * 4


def test_a_frozen_model_finds_the_branches_of_an_earlier_call(stock):
    paged = patched(stock, block_size=4, frozen_weights=True)
    pairs = [([1, 3 + n, *rest], [5]) for n, rest in enumerate(random_prompts(39, 39))]
    paged.engine.score(pairs)
    assert_scores(stock, pairs, paged.engine.score(pairs))
    assert paged.engine.stats().computed_tokens == (1 + 2 * 40) + (1 + 2)


def test_a_greedy_answer_is_recognized(stock):
    (prompt,) = random_prompts(9)
    (greedy,) = stock_rows(stock, prompt, max_new_tokens=5)
    pairs = [(prompt, greedy), (prompt, [*greedy[:-1], (greedy[-1] + 1) % VOCAB])]
    assert [score.is_greedy for score in patched(stock).engine.score(pairs)] == [True, False]


@pytest.mark.parametrize(
    "shape", ["llama-gqa", "mistral-window", "gpt2", "olmo2", "llama-dynamic-rope", "phi3-longrope", "lfm2", "mamba"]
)
def test_tangled_pairs_in_any_pool(shape):
    stock, paged = model_pair(shape)
    pairs = tangled_pairs(random.Random(shape), 24)
    expected = paged.engine.score(pairs)
    assert_scores(stock, pairs, expected)
    num_preempted = 0
    for size, num_blocks, budget, preemption in [(4, 14, 99, "swap"), (1, 60, 9, "recompute"), (2, 22, 30, "swap")]:
        limits = {"block_size": size, "num_blocks": num_blocks, "max_batch_tokens": budget, "preemption": preemption}
        engine = hf_paged.patch(paged, hf_paged.PagedConfig(**limits)).engine
        for score, other in zip(engine.score(pairs), expected, strict=True):
            assert score.logprobs == pytest.approx(other.logprobs, abs=2e-4)
        assert engine.stats().blocks_used == 0
        num_preempted += engine.stats().preemptions
    assert num_preempted or shape not in ("llama-gqa", "gpt2", "olmo2")


def test_a_text_longer_than_the_pool_slides_through_its_window():
    stock, paged = model_pair("mistral-window", block_size=4, num_blocks=5)
    pairs = multiple_choice(50, [3], [1, 1, 30])
    assert_scores(stock, pairs, paged.engine.score(pairs))


def test_a_step_never_holds_the_logits_of_a_whole_long_text(logit_rows):
    stock = stock_model(max_position_embeddings=4096)
    pairs = [([1], *random_prompts(2500))]
    scores = patched(stock, max_batch_tokens=4096).engine.score(pairs)
    assert max(logit_rows) == 1024
    assert_scores(stock, pairs, scores)


def test_memory_beside_the_scores_does_not_grow_with_the_pairs(stock, monkeypatch):
    monkeypatch.setattr(pairs_module, "_SORTED_TOKENS", 20_000)
    engine, (shots,) = patched(stock, max_sequences=4).engine, random_prompts(200)
    engine.score([(shots, [3])])

    def passing_bytes(count):
        tracemalloc.start()
        scores = engine.score((shots, [number % VOCAB]) for number in range(count))
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(scores) == count
        return peak - kept

    assert passing_bytes(2000) < 1.5 * passing_bytes(500)


def test_adapters(stock):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(stock), lora, "first").eval()
    adapted.add_adapter("second", copy.deepcopy(lora))
    engine, pairs = patched(adapted.eval(), block_size=4, frozen_weights=True).engine, multiple_choice(9, [4], [2, 3])
    for name in ("second", "__base__", None):
        assert_scores(adapted, pairs, engine.score(pairs, adapter=name), adapter_names=[name or "first"])
    with pytest.raises(ValueError, match="third"):
        engine.score(pairs, adapter="third")


def test_scoring_shares_steps_with_a_stream(stock):
    engine, (prompt,) = patched(stock, speculation="off").engine, random_prompts(8, seed=5)
    stream = engine.stream(hf_paged.Request(prompt, max_new_tokens=9, min_new_tokens=9))
    tokens, pairs = [next(stream)], multiple_choice(9, [4, 5], [2, 3])
    assert_scores(stock, pairs, engine.score(pairs))
    tokens += stream
    assert [[token.token_id for token in tokens]] == stock_rows(stock, prompt, max_new_tokens=9, min_new_tokens=9)
    assert engine.stats().steps == 9


def test_tensors_arrays_and_no_pairs_at_all(stock):
    engine = patched(stock).engine
    assert engine.score([(torch.tensor([3, 4]), np.array([5, 6]))]) == engine.score([((3, 4), [5, 6])])
    assert engine.score([]) == []


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([], [3]), "context is empty"),
        (([3], []), "continuation is empty"),
        (("abc", [3]), "context must be a flat list"),
        (([3], b"abcd"), "continuation must be a flat list"),
        (([[3]], [3]), "context must be a flat list"),
        (([3], [1.5]), "continuation must be a flat list"),
        ([3, 4], "context must be a flat list"),
        ([3, 4, 5], "list of such pairs"),
        (None, "list of such pairs"),
        (([3], [VOCAB]), "outside the vocabulary"),
        (([-1], [3]), "outside the vocabulary"),
        (([3], [2**40]), "outside the vocabulary"),
        (([3] * 60, [4] * 6), "go past the model's 64 positions"),
        (([3] * 40, [4]), "need 3 blocks of 16 tokens, but the cache has 2"),
    ],
)
def test_a_bad_pair_is_named_before_anything_runs(small_engine, pair, message):
    with pytest.raises(ValueError, match=f"pair 1: .*{message}"):
        small_engine.score([([3], [4]), pair])
    assert small_engine.stats().steps == 0


@pytest.fixture(scope="module")
def small_engine():
    return patched(stock_model("opt", max_position_embeddings=64), num_blocks=2).engine


def test_the_example(stock, checkpoint, monkeypatch, capsys):
    path = str(Path(__file__).parents[2] / "examples/evaluate.py")
    monkeypatch.setattr(sys, "argv", [path, checkpoint])
    variables = runpy.run_path(path, run_name="__main__")
    first, *_, last = capsys.readouterr().out.splitlines()
    totals = [
        stock_logprobs(stock, context + answer)[range(-len(answer), 0), answer].sum()
        for context, answer in variables["pairs"][:3]
    ]
    assert first.endswith(f"({max(totals):.2f})")
    num_computed, _, num_tokens, *_ = last.split()
    assert 3 * int(num_computed) < int(num_tokens)


def echo(prompt, top_n, **fields):
    return DetailedRequest(prompt, Details(prompt_logprobs=True, prompt_top_n=top_n), max_new_tokens=3, **fields)


def assert_echo(stock, prompt, top_n, tokens):
    expected = stock_logprobs(stock, prompt)
    assert tokens[0].prompt_logprobs == pytest.approx(expected[range(len(expected)), prompt[1:]].tolist(), abs=2e-4)
    best = expected.topk(top_n)
    assert [[token_id for token_id, _ in top] for top in tokens[0].prompt_top] == best.indices.tolist()
    assert [x for top in tokens[0].prompt_top for _, x in top] == pytest.approx(best.values.ravel().tolist(), abs=2e-4)
    assert [[token.token_id for token in tokens]] == stock_rows(stock, prompt, max_new_tokens=3)


def test_a_prompts_scores_come_from_the_cache_as_far_as_they_can(stock):
    engine = patched(stock, block_size=4, max_batch_tokens=10, frozen_weights=True).engine
    shots, first, second = random_prompts(22, 5, 6)
    engine.generate([hf_paged.Request(shots, max_new_tokens=1)])
    for prompt, top_n, num_hits in [
        (shots + first, 2, 0),  # The blocks are there, but nobody has scored them.
        (shots + second, 2, 20),
        (shots + second, 1, 24),
        (shots + second, 3, 0),
        (shots[:20] + first, 0, 16),  # The fifth block's last logits scored another token.
    ]:
        before = engine.stats().prefix_hit_tokens
        assert_echo(stock, prompt, top_n, list(engine.stream(echo(prompt, top_n))))
        assert engine.stats().prefix_hit_tokens - before == num_hits


def test_prompts_that_come_together_score_their_shots_once(stock):
    engine, (shots, *questions) = patched(stock, block_size=4).engine, random_prompts(42, 3, 3, 3)
    engine.generate([echo(shots + question, 1) for question in questions])
    assert engine.stats().prefix_hit_tokens == 2 * 40


def test_a_prompt_of_one_token_has_no_scores(stock):
    token = next(patched(stock).engine.stream(echo([3], 2)))
    assert (token.prompt_logprobs, token.prompt_top) == ([], [])
