"""The kernel that turns logits into tokens, against `choose` on the CPU."""

from array import array
from dataclasses import replace
from math import inf, isnan, nan

import pytest
import torch

from hf_paged.decoding.beam_ranking import rank
from hf_paged.decoding.choice import TokenQuery, choose
from hf_paged.decoding.device_choice import as_candidates, can_pick, pick, pick_table
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.cuda.pick_check import pick_error
from hf_paged.ops.reference import ReferenceOps

SETTINGS = [
    {},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 20, "top_p": 0.8, "temperature": 0.7},
    {"top_k": 3, "temperature": 1e9},
    {"top_k": 600},
    {"top_k": 1500, "top_p": 0.93, "min_p": 0.01},
    {"top_k": 1 << 40},
    {"top_p": 0.0},
    {"top_p": 0.31},
    {"top_p": 0.951, "temperature": 1.5},
    {"min_p": 0.1},
    {"min_p": 1.0},
]
SHAPES = {
    "peaked": lambda x: 4 * x,
    "flat": lambda x: x / 5,
    "16-bit": lambda x: x.bfloat16().float(),
    "long ties": lambda x: (x - 200).bfloat16().float(),
    "all equal": lambda x: 0 * x,
    "few possible": lambda x: x.masked_fill(x < x.topk(min(5, x.shape[1])).values[:, -1:], -inf),
}


class Picker:
    def __init__(self, ops, device, vocab_sizes):
        self.ops, self.device, self.vocab_sizes = ops, device, vocab_sizes

    def __call__(self, logits, queries, newest=None):
        table = torch.tensor(pick_table(queries, logits.shape[1]), dtype=torch.int32, device=self.device)
        return as_candidates(pick(self.ops, logits.to(self.device, copy=True), table, newest).cpu())


@pytest.fixture
def picker(any_ops):
    ops, device = any_ops
    return Picker(ops, device, (7, 2051, 50257, 151936, 262144) if device.type == "cuda" else (7, 2051))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[-1]))


def drawing(settings):
    uniforms = torch.rand(len(settings), generator=torch.Generator().manual_seed(0), dtype=torch.float64).tolist()
    return [TokenQuery(sampling=SamplingParams(**s), uniform=u) for s, u in zip(settings, uniforms, strict=True)]


def on_cpu(logits, queries):
    return choose(ReferenceOps(), logits.clone(), queries)


def assert_same(got, expected):
    assert [each.token_ids[0] for each in got] == [each.token_ids[0] for each in expected]
    scores = [each.scores[0] - each.logsumexp for each in expected]
    assert [each.scores[0] for each in got] == pytest.approx(scores, abs=2e-5, nan_ok=True)


def near_ties(query):
    """What float32's rounding could have made of it. In a nucleus of 100,000, that is a token or two."""
    top_p = query.sampling.top_p
    for other in (top_p + step * 2e-6 for step in range(-10, 11)) if 0 < top_p < 1 else (top_p,):
        for step in (-1e-6, 0, 1e-6):
            yield replace(query, sampling=replace(query.sampling, top_p=other), uniform=query.uniform + step)


@pytest.mark.parametrize("shape", SHAPES)
def test_draws_are_those_of_the_cpu(picker, shape):
    for vocab_size in picker.vocab_sizes:
        logits, queries = SHAPES[shape](normal(len(SETTINGS), vocab_size)), drawing(SETTINGS)
        # The CPU divides by the temperature first, which far from zero rounds more than the kernel does.
        picks, logits = picker(logits, queries), logits - logits.amax(1, keepdim=True)
        for row, query, got, want in zip(logits, queries, picks, on_cpu(logits, queries), strict=True):
            if vocab_size > 10_000 and got.token_ids[0] != want.token_ids[0]:
                others = (on_cpu(row[None], [other])[0] for other in near_ties(query))
                want = next((other for other in others if other.token_ids[0] == got.token_ids[0]), want)
            assert got.token_ids[0] == want.token_ids[0], (vocab_size, query)
            assert got.scores[0] == pytest.approx(want.scores[0], abs=5e-5), (vocab_size, query)


def test_the_ends_of_a_distribution_are_tokens_that_it_keeps(picker):
    """Top-k keeps a whole tie, and top-p cuts through one from the lowest ids."""
    for vocab_size in picker.vocab_sizes:
        row, tied = torch.zeros(vocab_size), [1, 2, vocab_size // 2 + 1, vocab_size - 2]
        row[tied] = 20.0
        settings = [{"top_k": 2}, {"top_p": 0.6}, {"top_k": 1, "top_p": 0.3}, {"min_p": 0.5}]
        queries = [TokenQuery(sampling=SamplingParams(**s), uniform=u) for s in settings for u in (0.0, 1 - 2**-53)]
        picks = picker(row.repeat(len(queries), 1), queries)
        assert [each.token_ids[0] for each in picks] == [tied[i] for i in (0, 3, 1, 3, 2, 3, 0, 3)]


def test_greedy_takes_the_lowest_id_and_nan_first(picker):
    for vocab_size in (*picker.vocab_sizes, 17000):
        logits, places = normal(6, vocab_size), [vocab_size // 3, vocab_size // 3 + 1, vocab_size - 1]
        logits[1, places], logits[2, places], logits[2, 0], logits[3], logits[4, -1] = 9.0, nan, inf, -inf, 9.0
        logits[5], logits[5, 2] = -0.0, 0.0
        for queries in ([TokenQuery()] * 6, [TokenQuery(normalized=True)] * 6):
            assert_same(picker(logits, queries), on_cpu(logits, queries))


def test_a_row_with_no_distribution_gives_nan_and_a_token(picker):
    logits = normal(3, picker.vocab_sizes[-1])
    logits[0], logits[1, 5], logits[2, -1] = -inf, nan, inf
    for settings in ({}, {"top_k": 5, "top_p": 0.5}):
        for (token_id,), (score,), _ in picker(logits, drawing([settings] * 3)):
            assert isnan(score)
            assert 0 <= token_id < logits.shape[1]


def test_penalties_bans_and_masks(picker):
    for vocab_size in picker.vocab_sizes:
        row = 3 * normal(1, vocab_size)
        best = row[0].topk(vocab_size // 2).indices.tolist()
        mask = bytes((37 * n + 10) % 256 for n in range(vocab_size // 8 + 9))
        counts = {"counted": array("i", best), "counts": array("i", (1 + n % 3 for n in best))}
        edits = [
            {"repetition_penalty": 50.0, "penalized": array("q", best)},
            {"repetition_penalty": 0.2, "penalized": array("q", best[1:]), "banned": (best[1], best[1])},
            {"repetition_penalty": 1.3, "penalized": array("q", best), "presence_penalty": -9.0} | counts,
            {"frequency_penalty": 2.0, "presence_penalty": 0.5} | counts,
            {"banned": tuple(best)},
            {"banned": (best[0],)},
            {"mask": mask},
            {"mask": mask[:1], "banned": (1,)},
            {"mask": mask, "banned": tuple(best)},
        ]
        kinds = TokenQuery(normalized=True), *drawing([{"top_k": 40}])
        queries = [replace(kind, **edit) for kind in kinds for edit in edits]
        logits = torch.cat((row.repeat(len(edits), 1), (row - 20).repeat(len(edits), 1)))
        assert_same(picker(logits, queries), on_cpu(logits, queries))


def test_the_newest_token_is_penalized_once(picker):
    logits = torch.tensor([[1.0, 8.0, 3.0]]).repeat(4, 1)
    newest = torch.tensor([[2, 0], [1, 0]], dtype=torch.int32, device=picker.device)[:, 0]
    cases = (None, 1), (array("q", [1]), 1), (array("q", [0]), 0), (None, -1)
    queries = [TokenQuery(repetition_penalty=2.0, penalized=listed, newest_row=row) for listed, row in cases]
    assert [each.scores[0] for each in picker(logits, queries, newest)] == [4.0, 4.0, 8.0, 8.0]


def test_the_newest_token_is_counted(picker):
    logits = torch.tensor([[1.0, 8.0, 3.0]]).repeat(3, 1)
    newest = torch.tensor([1], dtype=torch.int32, device=picker.device)
    query = TokenQuery(frequency_penalty=1.0, presence_penalty=0.25, newest_row=0)
    queries = [query, *(replace(query, counted=array("i", [0, n]), counts=array("i", [1, 2])) for n in (1, 2))]
    assert [each.scores[0] for each in picker(logits, queries, newest)] == [6.75, 4.75, 6.75]


def test_a_row_has_the_same_bits_wherever_it_lies(picker):
    """With an odd vocabulary, each of four rows is aligned differently."""
    row = normal(1, picker.vocab_sizes[-1] | 1)
    for query in drawing([{}, {"top_p": 0.9}, {"top_k": 30, "top_p": 0.9}]):
        first, *others = picker(row.repeat(4, 1), [query] * 4)
        assert others == [first] * 3


def test_the_first_use_check_notices_a_wrong_token(picker, monkeypatch):
    device, right = picker.device, picker.ops.pick
    assert pick_error(picker.ops, device) < 1e-5
    monkeypatch.setattr(picker.ops, "pick", lambda logits, *rest: right(logits.roll(1, 1), *rest))
    assert pick_error(picker.ops, device) == inf


@pytest.mark.cuda_emulated
def test_choose_takes_one_launch_and_one_wait(card):
    ops, logits, queries = CudaOps(), normal(3, 50), [TokenQuery(banned=(3,)), *drawing([{"top_p": 0.5}, {}])]
    on_card = logits.cuda()
    card.counts.clear()
    picks = choose(ops, on_card, queries)
    assert [card.counts[kind] for kind in ("uploads", "launches", "syncs")] == [1, 1, 1]
    assert_same(picks, on_cpu(logits, queries))
    assert not can_pick(ReferenceOps())


def test_rows_that_want_several_candidates_share_a_step_with_drawn_ones(picker):
    logits, (first, second) = normal(6, picker.vocab_sizes[-1]), drawing([{"top_k": 9}, {"top_k": 5, "top_p": 0.9}])
    several = TokenQuery(4, normalized=True, banned=(int(logits[1].argmax()),))
    queries = [first, several, second, several, TokenQuery(normalized=True), TokenQuery(num_candidates=0)]
    picks, expected = choose(picker.ops, logits.to(picker.device, copy=True), queries), on_cpu(logits, queries)
    for query, got, want in zip(queries[:-1], picks, expected, strict=False):
        assert list(got.token_ids) == list(want.token_ids[: query.num_candidates])
        logprobs = [score - want.logsumexp for score in want.scores[: query.num_candidates]]
        assert [score - got.logsumexp for score in got.scores] == pytest.approx(logprobs, abs=2e-5)


@pytest.mark.cuda_emulated
def test_beams_take_one_wait(card):
    scores, totals = normal(3, 9000), [0.0, -1.0, -1e9]
    on_card = scores.cuda()
    card.counts.clear()
    assert rank(on_card, totals, 0, 6) == rank(scores, totals, 0, 6)
    assert card.counts["syncs"] == 1
    choose(CudaOps(), on_card, [TokenQuery(6, normalized=True)] * 3)
    assert card.counts["syncs"] == 2
