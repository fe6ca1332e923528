"""What follows a request step by step, against the plain way of rereading it."""

import random
from array import array
from hashlib import blake2b

import pytest
import torch
import transformers

from hf_paged.decoding.beam_ranking import rank
from hf_paged.decoding.penalties import CountPenalty, SharePenalty
from hf_paged.decoding.prompt_lookup import PromptLookup
from hf_paged.decoding.random_numbers import RandomStream
from hf_paged.decoding.repetition import NGramBan, RepetitionPenalty
from hf_paged.decoding.step import Step
from tests.tiny import assert_matches_stock, left_padded, model_pair, random_prompts, served, stock_rows


def counts(token_ids):
    return torch.nn.functional.one_hot(token_ids, 12).sum(1)


@pytest.mark.parametrize("forks", [False, True])
@pytest.mark.parametrize(
    ("recipe", "plain"),
    [
        (RepetitionPenalty(1.7), transformers.RepetitionPenaltyLogitsProcessor(1.7)),
        *[(NGramBan(size), transformers.NoRepeatNGramLogitsProcessor(size)) for size in (1, 2, 3, 6)],
        (SharePenalty(0.7), lambda ids, scores: scores - counts(ids) * (0.7 / ids.shape[1])),
        (CountPenalty(0.5, 2.0), lambda ids, scores: scores - counts(ids[:, 3:]) * 0.5 - counts(ids[:, 3:]).sign() * 2),
    ],
)
def test_an_index_gives_the_scores_that_rereading_gives(recipe, plain, forks):
    generator = torch.Generator().manual_seed(0)
    process, ids = recipe.start([[1, 2, 1]], 4), torch.tensor([[1, 2, 1]] * 4)
    for length in range(300):
        scores = torch.randn(4, 12, generator=generator)
        want = plain(ids, scores.clone())
        process.apply(scores)
        assert torch.equal(scores, want)
        parents = torch.randint(4, (4,), generator=generator) if forks else torch.arange(4)
        newest = torch.randint(3 + length // 30, (4,), generator=generator)
        ids = torch.cat((ids[parents], newest[:, None]), dim=1)
        process.follow(Step(newest.tolist(), parents.tolist() if forks else None))


@pytest.mark.parametrize("max_size", [1, 2, 3, 7, 10**9])
def test_prompt_lookup_finds_what_a_search_finds(max_size):
    def searched(tokens):
        for size in range(min(max_size, len(tokens) - 1), 0, -1):
            for end in range(size, len(tokens)):
                if tokens[end - size : end] == tokens[-size:]:
                    return tokens[end : end + 4].tolist()
        return []

    for seed in range(30):
        rng, lookup, tokens = random.Random(seed), PromptLookup(5, max_size), array("i")
        while len(tokens) < 60:
            tokens.extend(rng.choices(range(1 + seed % 5), k=rng.randint(1, 3)))
            assert lookup.draft(tokens, 4) == searched(tokens)


@pytest.mark.parametrize("shape", [(3, 5), (40, 997), (2, 50_001), (300, 97), (9, 150_001)])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_ranking_is_that_of_all_scores_with_a_seeds_whole_noise(shape, seed):
    generator, count = torch.Generator().manual_seed(0), 2 * shape[0]
    scores, totals = torch.randn(shape, generator=generator), torch.randn(shape[0], generator=generator).double()
    scores[:, -1] += 3  # The end of a row is read differently.
    keys = scores
    if seed:
        keys = scores - torch.empty(shape).exponential_(generator=generator.manual_seed(seed)).log()
    want = (keys + totals[:, None]).flatten().topk(count).indices
    got = rank(scores, totals.tolist(), 0, count, seed and generator.manual_seed(seed), keeps_draw_order=True)
    assert [row * shape[1] + token for row, token in zip(got.rows, got.token_ids, strict=True)] == want.tolist()
    assert got.totals == (scores + totals[:, None]).take(want).tolist()


def test_a_seed_keeps_its_random_numbers():
    for seed, text in (0, b"0/7/30"), (-26, b"-1a/7/30"), (2**70, b"400000000000000000/7/30"):
        bits = int.from_bytes(blake2b(text, digest_size=8).digest(), "little") >> 11
        assert (RandomStream(seed, 7).bits(30), RandomStream(seed, 7).uniform(30)) == (bits, bits / 2**53)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eos_token_id": [5, 6, 7, 8], "min_new_tokens": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[9], [20, 21]]},
        {"logits_processor": [lambda ids, scores: scores - (torch.arange(97) == ids[:, -2:-1] + 1) * 9.0]},
    ],
)
def test_wide_beams_are_stocks(settings):
    stock, paged = model_pair()
    settings = settings | {"num_beams": 150, "num_return_sequences": 20, "max_new_tokens": 5}
    assert_matches_stock(stock, paged, random_prompts(4, 9), **settings)


def test_long_bad_words_follow_beams_that_change_places():
    (stock, paged), prompts = model_pair(), random_prompts(4, 9)
    settings = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 14, "min_new_tokens": 14}
    rows = [row for prompt in prompts for row in stock_rows(stock, prompt, **settings)]
    words = [row[start : start + 6] for row in rows for start in (4, 8)]
    assert_matches_stock(stock, paged, prompts, bad_words_ids=words, **settings)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_caller_may_keep_what_it_is_shown(num_beams):
    def shown(generate):
        kept = []
        own = {
            "logits_processor": [lambda ids, scores: kept.extend((ids, scores)) or scores],
            "stopping_criteria": [lambda ids, scores, **_: kept.append(ids) or False],
        }
        settings = {"num_beams": num_beams, "max_new_tokens": 40, "eos_token_id": None, "renormalize_logits": True}
        generate(**left_padded(random_prompts(4, 9)), **settings, **own)
        return kept

    stock, paged = model_pair()
    got, want = shown(lambda **inputs: served(paged, **inputs)), shown(stock.generate)
    assert all(tensor.is_contiguous() for tensor in got)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
