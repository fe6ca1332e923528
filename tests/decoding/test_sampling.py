import pytest
import torch
import transformers

from hf_paged import PagedConfig, Request, patch
from hf_paged.decoding.choice import TokenQuery, choose
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.engine.request import DetailedRequest, Details
from hf_paged.ops.reference import ReferenceOps
from tests.tiny import VOCAB, left_padded, model_pair, random_prompts, served, stock_model, token_ids

PROMPTS = random_prompts(6, 21, 11)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 0, "temperature": 1.7},
        {"top_k": 5, "temperature": 0.6},
        {"top_k": 20, "top_p": 0.7, "min_p": 0.1},
        {"top_k": 0, "top_p": 0.8, "repetition_penalty": 1.8},
        {"top_k": 0, "typical_p": 0.5, "temperature": 1.3},
        {"top_k": 9, "no_repeat_ngram_size": 1, "epsilon_cutoff": 0.02},
    ],
)
def test_samples_follow_stocks_distribution(settings):
    stock, paged = model_pair()
    settings, count = settings | {"do_sample": True, "max_new_tokens": 1}, 4000
    scores = stock.generate(**left_padded(PROMPTS[1:2]), **settings, return_dict_in_generate=True, output_scores=True)
    logprobs = scores.scores[0][0].log_softmax(-1)
    (result,) = paged.engine.generate(
        [Request(PROMPTS[1], seed=1, logprobs=True, num_return_sequences=count, **settings)]
    )
    drawn = torch.tensor(token_ids([result])).flatten()
    reported = torch.tensor([output.logprobs[0] for output in result.outputs])
    torch.testing.assert_close(reported, logprobs[drawn], atol=1e-4, rtol=1e-4)
    expected = logprobs.exp() * count
    assert ((drawn.bincount(minlength=VOCAB) - expected).abs() <= 4 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("vocab_size", [40, 4000])  # Many short rows take another path than long ones.
def test_top_k_keeps_a_long_tie_whole(vocab_size):
    logits = torch.zeros(200, vocab_size)
    logits[:, 30:] = -1
    picks = choose(
        ReferenceOps(), logits, [TokenQuery(sampling=SamplingParams(top_k=2), uniform=n / 200) for n in range(200)]
    )
    assert {pick.token_ids[0] for pick in picks} == set(range(30))


@pytest.mark.parametrize("top_k", [0, 20])
@pytest.mark.parametrize("num_unlikely", [0, 4000])
def test_top_p_cuts_through_a_tie_where_stock_does(top_k, num_unlikely):
    row = torch.tensor([2.0, 1, 1, 1, 1, 1, 1, 0, 0, -1])
    kept = transformers.TopPLogitsWarper(0.6)(None, row[None])[0].isfinite().nonzero().flatten().tolist()
    row = torch.cat((row, -100.0 - torch.arange(num_unlikely)))
    asks = [TokenQuery(sampling=SamplingParams(top_k=top_k, top_p=0.6), uniform=n / 100) for n in range(100)]
    assert sorted({pick.token_ids[0] for pick in choose(ReferenceOps(), row.repeat(100, 1), asks)}) == kept
    assert 1 < len(kept) < 7


def test_a_row_draws_the_same_token_alone_and_in_any_slice_of_a_mixed_batch():
    logits = torch.randn(70, 30_000, generator=torch.Generator().manual_seed(0)) * 3
    kinds = [{}, {"top_k": 5}, {"top_k": 300}, {"top_k": 900, "top_p": 0.9}, {"top_p": 0.99}, {"min_p": 0.01}]
    asks = [TokenQuery(sampling=SamplingParams(**kinds[n % 6]), uniform=n / 70) for n in range(70)]
    alone = [choose(ReferenceOps(), row[None].clone(), [ask])[0] for row, ask in zip(logits, asks, strict=True)]
    assert [pick.token_ids for pick in choose(ReferenceOps(), logits, asks)] == [pick.token_ids for pick in alone]


def test_a_seed_fixes_a_request_whatever_shares_the_batch():
    _, paged = model_pair()
    request = Request(PROMPTS[0], seed=7, do_sample=True, max_new_tokens=15, min_new_tokens=15)
    others = [Request(PROMPTS[1], do_sample=True, top_k=0, repetition_penalty=3.0), Request(PROMPTS[2], num_beams=2)]
    alone = paged.engine.generate([request])
    assert token_ids(paged.engine.generate([*others, request])[2:]) == token_ids(alone)
    request.seed = 8
    assert token_ids(paged.engine.generate([request])) != token_ids(alone)


@pytest.mark.parametrize(
    ("vocab_size", "settings", "last_row"),
    [
        (97, {}, [91, 87, 25, 25, 20]),
        (97, {"num_return_sequences": 70, "repetition_penalty": 1.5}, [68, 85, 77, 15, 44]),
        (20000, {"top_k": 0, "top_p": 0.9, "num_return_sequences": 40}, [17091, 1427, 4114, 13140, 10740]),
        (20000, {"top_k": 1000, "min_p": 0.05, "no_repeat_ngram_size": 1}, [18901, 16594, 4056, 3845, 6312]),
        (97, {"num_beams": 3}, [68, 38, 15, 44, 22]),
        (20000, {"num_beams": 40, "top_k": 0}, [3949, 6044, 552, 12657, 2373]),
    ],
)
@pytest.mark.parametrize("is_cpu", [True, False])
def test_a_seed_keeps_the_tokens_that_the_first_release_gave(monkeypatch, is_cpu, vocab_size, settings, last_row):
    model = patch(stock_model(vocab_size=vocab_size), PagedConfig(backend="reference"))
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu, raising=False)  # To run the code that is meant for a GPU.
    request = Request([5, 6, 7], seed=3, do_sample=True, max_new_tokens=5, **settings)
    assert token_ids(model.engine.generate([request]))[-1] == last_row


def test_manual_seed_fixes_a_call_and_identical_rows_differ():
    _, paged = model_pair()

    def sample(seed):
        torch.manual_seed(seed)
        return served(paged, **left_padded(PROMPTS[:1] * 3), do_sample=True, num_return_sequences=2, max_new_tokens=12)

    assert torch.equal(sample(0), sample(0))
    assert not torch.equal(sample(0), sample(1))
    assert len(sample(0).unique(dim=0)) == 6


def test_greedy_decoding_leaves_the_random_state_alone():
    _, paged = model_pair()
    state = torch.get_rng_state()
    served(paged, **left_padded(PROMPTS), max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_repetition_penalty_covers_the_prompt_and_not_its_padding():
    def fixed(module, inputs, logits):
        logits = torch.zeros_like(logits)
        logits[..., 5], logits[..., 6], logits[..., 0] = 2.0, 1.5, 1.2
        return logits

    _, paged = model_pair()
    paged.lm_head.register_forward_hook(fixed)
    output = served(paged, **left_padded([[5], [9, 9, 9]]), repetition_penalty=2.0, max_new_tokens=2)
    assert output[:, 3:].tolist() == [[6, 0], [5, 6]]


def test_a_watermark_equals_stocks():
    stock, paged = model_pair()
    inputs = left_padded(PROMPTS) | {
        "watermarking_config": transformers.WatermarkingConfig(bias=3.0),
        "max_new_tokens": 6,
    }
    assert torch.equal(served(paged, **inputs), stock.generate(**inputs))


def test_details_report_the_prompt_and_the_likeliest_tokens_even_on_a_cache_hit():
    stock, paged = model_pair(block_size=4, max_batch_tokens=8, frozen_weights=True)
    prompt = PROMPTS[1]
    paged.engine.generate([Request(prompt)])
    verdicts = iter([[False], [True]])
    details = Details(top_n=3, prompt_logprobs=True, stop=lambda _: next(verdicts))
    first, second = paged.engine.stream(DetailedRequest(prompt, details, logprobs=True))
    logprobs = stock(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert first.prompt_logprobs == pytest.approx(logprobs[range(20), prompt[1:]].tolist(), abs=1e-4)
    assert [token for token, _ in first.top] == logprobs[-1].topk(3).indices.tolist()
    assert first.top[0] == (first.token_id, pytest.approx(first.logprob, abs=1e-5))
    assert second.finish_reason == "stop_sequence"
