"""Costs that must not grow faster than the work. These count lines, elements and bytes, and never time."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hf_paged
from benchmarks.costs import byte_level_tokenizer, peak_bytes, tiny_model
from hf_paged.decoding.choice import TokenQuery, choose
from hf_paged.decoding.penalties import CountPenalty, SharePenalty
from hf_paged.decoding.prompt_lookup import PromptLookup
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.decoding.step import Step
from hf_paged.ops.reference import ReferenceOps
from hf_paged.patching.requests import RequestTranslator
from hf_paged.server.stops import BeamStopTest
from hf_paged.server.vocabulary import Vocabulary

PACKAGE = str(Path(hf_paged.__file__).parent)
PROMPT = [10, 11, 12, 13]


class Work(TorchDispatchMode):
    """Counts the package's lines that run, and the elements that torch makes or reads in doing so."""

    def __init__(self):
        super().__init__()
        self.lines = self.elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view or operation is torch.ops.aten.lift_fresh.default:
            self.elements += sum(leaf.numel() for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf))
        return result

    def _trace(self, frame, event, _):
        self.lines += event == "line"
        return self._trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    def of(self, work):
        previous = sys.gettrace()
        sys.settrace(self._trace)
        try:
            with self:
                work()
        finally:
            sys.settrace(previous)
        return self


class Decoding:
    """One request's strategy, stepped on random logits with no model behind it."""

    def __init__(self, vocab_size, **settings):
        model = hf_paged.patch(tiny_model(vocab_size))
        request = hf_paged.Request(PROMPT, seed=0, **{"max_new_tokens": 2000} | settings)
        self.state = RequestTranslator(model.engine.snapshot())(request)
        self.logits = torch.empty(len(self.state.strategy.sources), vocab_size)
        self._generator = torch.Generator().manual_seed(0)

    def run(self, num_steps):
        strategy = self.state.strategy
        for _ in range(num_steps):
            self.logits.normal_(generator=self._generator)
            (_, tokens), *_ = strategy.advance(choose(ReferenceOps(), self.logits, strategy.query(self.logits, 0)))
            if isinstance(self.state.drafter, PromptLookup):
                self.state.drafter.draft(tokens, 5)


@pytest.mark.parametrize(
    "settings", [{}, {"do_sample": True}, {"no_repeat_ngram_size": 2}, {"eos_token_id": [1, 2, 3]}]
)
def test_the_work_of_beams_is_linear_in_their_number(settings):
    narrow, wide = (Work().of(partial(Decoding(1000, num_beams=n, **settings).run, 3)) for n in (50, 400))
    assert wide.lines <= 10 * narrow.lines  # Linear is 8, and quadratic 64.
    assert wide.elements <= 10 * narrow.elements


def test_the_work_of_samples_is_linear_in_their_number():
    settings = {"do_sample": True, "repetition_penalty": 1.2, "max_new_tokens": 5}
    few, many = (Work().of(partial(Decoding(300, num_return_sequences=n, **settings).run, 3)) for n in (100, 800))
    assert many.lines <= 10 * few.lines
    assert many.elements <= 10 * few.elements


BUILT_IN = {
    "repetition": {"repetition_penalty": 1.3},
    "repetition among others": {"repetition_penalty": 1.3, "suppress_tokens": [5]},
    "n-grams": {"no_repeat_ngram_size": 3},
    "stop strings": {"stop_strings": ["never said"], "max_time": 1e6},
    "the server's penalties": {"logits_processor": [SharePenalty(0.1), CountPenalty(0.01, 0.1)]},
    "words": {"bad_words_ids": [[5, 6]], "sequence_bias": [[[7, 8], 1.0]], "encoder_no_repeat_ngram_size": 2},
    "lengths": {"min_length": 1500, "eos_token_id": 1, "forced_eos_token_id": 1, "encoder_repetition_penalty": 1.2},
    "first tokens": {"begin_suppress_tokens": [6], "forced_bos_token_id": 7},
}
# Prompt lookup takes no beams, and a caller's processor is owed a whole copy of their ids.
ONE_ROW = {
    "a caller's": {"logits_processor": lambda ids, scores: scores},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
}
MODES = {"greedy": {}, "sampled": {"do_sample": True}, "beams": {"num_beams": 3}}


@pytest.mark.parametrize(
    ("name", "mode"),
    [*((name, mode) for name in BUILT_IN for mode in MODES), *((name, "greedy") for name in ONE_ROW)],
)
def test_a_late_token_takes_the_work_of_an_early_one(name, mode):
    decoding = Decoding(24, tokenizer=byte_level_tokenizer(256), **(BUILT_IN | ONE_ROW)[name], **MODES[mode])
    decoding.run(100)
    early = Work().of(partial(decoding.run, 20))
    decoding.run(800)
    late = Work().of(partial(decoding.run, 20))
    assert late.lines <= 1.25 * early.lines
    # A late token has more tokens banned, but never more than the vocabulary. Rereading would add 800 a step.
    assert late.elements - early.elements <= 20 * 4 * decoding.logits.numel()


def test_the_servers_beams_decode_only_their_newest_tokens():
    vocabulary, lengths = Vocabulary(byte_level_tokenizer(300)), []
    decode, stop = vocabulary.decode, vocabulary.encode("stop", False)
    vocabulary.decode = lambda token_ids, **options: lengths.append(len(token_ids)) or decode(token_ids, **options)
    test = BeamStopTest(["stop"], vocabulary)
    for step in range(100):  # The rows trade places at every step, and one of them ends by spelling the string.
        own = stop[step - 96] if step >= 96 else 70
        assert test(Step([own, 71] if step % 2 else [71, own], [1, 0])) == [step == 99, False]
    assert max(lengths) <= 2


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "top_k": 0, "top_p": 0.9},
        {"do_sample": True, "top_k": 0, "min_p": 0.1, "repetition_penalty": 1.2},
        {"do_sample": True, "top_k": 5000},
        {"do_sample": True, "top_k": 0, "typical_p": 0.9, "bad_words_ids": [[5]], "no_repeat_ngram_size": 2},
        {"num_beams": 64},
        {"num_beams": 64, "repetition_penalty": 1.2},
        {"num_beams": 64, "do_sample": True, "top_p": 0.9},
    ],
)
def test_choosing_takes_less_memory_than_the_logits_again(monkeypatch, settings):
    monkeypatch.setattr("hf_paged.decoding.slices._MIN_CPU_ELEMENTS", 1)  # So that small logits stand for large ones.
    decoding = Decoding(20_000, num_return_sequences=64, max_new_tokens=4, **settings)
    assert peak_bytes(partial(decoding.run, 2)) < decoding.logits.nbytes


@pytest.mark.parametrize("query", [TokenQuery(normalized=True), TokenQuery(sampling=SamplingParams(min_p=0.1))])
def test_that_holds_at_full_size(query):
    logits = torch.zeros(256, 150_000)
    assert peak_bytes(partial(choose, ReferenceOps(), logits, [query] * 256)) < logits.nbytes
