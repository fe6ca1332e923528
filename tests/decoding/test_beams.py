import pytest
import torch

from hf_paged import Request
from tests.tiny import VOCAB, left_padded, model_pair, random_prompts, served, stock_rows, token_ids

SCORED = {"return_dict_in_generate": True, "output_scores": True}


def scripted(table):
    """A processor that allows only the listed continuations of the new tokens, at these log-probabilities."""

    def process(input_ids, scores):
        scores = torch.full_like(scores, -1e4)
        for row, ids in enumerate(input_ids[:, 100:].tolist()):
            for token, logprob in table.get(tuple(ids), {}).items():
                scores[row, token] = logprob
        return scores

    return process


def test_the_length_penalty_counts_new_tokens_only():
    table = {(): {10: -1.0, 20: -0.5}, (10,): {2: -1.0}, (20,) * 5: {2: -0.5}}
    table |= {(20,) * n: {20: -0.5} for n in range(1, 5)}
    _, paged = model_pair()
    settings = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 8, "logits_processor": scripted(table)}
    (result,) = paged.engine.generate([Request(random_prompts(100)[0], **settings)])
    assert [(output.token_ids, output.score) for output in result.outputs] == [([20] * 5 + [2], -0.5), ([10, 2], -1.0)]


def test_a_finished_beam_does_not_narrow_the_search():
    table = {(): {10: -0.1, 20: -0.2}, (10,): {2: -0.1, 11: -0.5}, (20,): {21: -0.6}}
    table |= {(10, 11): {2: -9.0}, (20, 21): {2: -0.1}}
    stock, paged = model_pair()
    settings = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 3, "logits_processor": [scripted(table)]}
    inputs = left_padded(random_prompts(100)) | settings | SCORED
    got, want = served(paged, **inputs), stock.generate(**inputs)
    assert got.sequences[1, 100:].tolist() == [20, 21, 2]
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.sequences_scores, want.sequences_scores)


@pytest.mark.parametrize("pad", [0, 1])
def test_a_padded_batch_returns_stocks_whole_dictionary(pad):
    stock, paged = model_pair()
    settings = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 3.0, "max_new_tokens": 9}
    inputs = left_padded(random_prompts(4, 30, 12)) | settings | SCORED
    inputs |= {"eos_token_id": list(range(40, 50)), "pad_token_id": pad, "output_logits": True}
    got, want = served(paged, **inputs), stock.generate(**inputs)
    assert type(got) is type(want)
    assert torch.equal(got.sequences, want.sequences)
    assert got.beam_indices.dtype == want.beam_indices.dtype
    assert torch.equal(got.beam_indices, want.beam_indices)
    torch.testing.assert_close(got.sequences_scores, want.sequences_scores)
    torch.testing.assert_close(got.logits[1], want.logits[1], atol=1e-4, rtol=1e-4)
    ours, stocks = (stock.compute_transition_scores(x.sequences, x.scores, x.beam_indices) for x in (got, want))
    torch.testing.assert_close(ours, stocks, atol=1e-4, rtol=1e-4)


def test_beams_compute_their_prompt_once_and_share_its_blocks():
    _, paged = model_pair(block_size=4)
    served(paged, **left_padded(random_prompts(41)), num_beams=4, max_new_tokens=8, min_new_tokens=8)
    stats = paged.engine.stats()
    assert stats.computed_tokens == 41 + 4 * 7
    assert stats.peak_blocks_used <= 10 + 4 * 2


@pytest.mark.parametrize("preemption", [{"preemption": "recompute"}, {"preemption": "swap"}, {"swap_blocks": 1}])
def test_greedy_sampled_and_beam_requests_mix_under_preemption(preemption):
    stock, paged = model_pair(block_size=2, num_blocks=48, **preemption)
    kinds = [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2, "seed": 5}, {"num_beams": 2}]
    prompts = random_prompts(9, 14, 11, 7)
    requests = [
        Request(p, max_new_tokens=20, min_new_tokens=20, **kind) for p, kind in zip(prompts, kinds, strict=True)
    ]
    results = paged.engine.generate(requests)
    stats = paged.engine.stats()
    assert stats.preemptions > 0
    assert (stats.swapped_blocks > 0) == (preemption.get("preemption") == "swap")
    for request, result in zip(requests, results, strict=True):
        if request.seed is None:
            assert token_ids([result]) == stock_rows(stock, request.prompt, **request.fields)
        else:
            assert token_ids([result]) == token_ids(paged.engine.generate([request]))


def test_beam_sampling_has_stocks_distribution():
    stock, paged = model_pair()
    inputs = left_padded(random_prompts(3) * 600)
    inputs |= {"num_beams": 2, "do_sample": True, "top_k": 6, "temperature": 2.0, "max_new_tokens": 2}
    torch.manual_seed(0)
    ours, stocks = (
        x[:, 3].bincount(minlength=VOCAB) / 600 for x in (served(paged, **inputs), stock.generate(**inputs))
    )
    assert (ours > 0).sum() > 2
    assert (ours - stocks).abs().max() < 0.09  # Three standard errors of the difference, at the worst.
