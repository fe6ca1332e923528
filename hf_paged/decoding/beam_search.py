"""Beam search and beam sampling, by stock's rules."""

from array import array
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.decoding.choice import Candidates, TokenQuery, random_bits
from hf_paged.decoding.sampling_params import FinishReason, SamplingParams
from hf_paged.decoding.strategy import Continuation, DecodingStrategy, OutputRow, Prompt

# Stock adds this to the score of a beam that only fills a place. It is finite, so it still beats a banned token.
_FILLER = -1e9


@dataclass(frozen=True)
class BeamParams:
    num_beams: int
    num_candidates: int
    length_penalty: float
    early_stopping: bool | str
    sort_draws: bool  # Whether sampled candidates rank by score, or in the order drawn.


class _Link(NamedTuple):
    """One step of a beam, linked to the step before, so that beams share the record of their common past."""

    logprob: float
    parent_row: int
    previous: "_Link | None"


class _Beam(NamedTuple):
    total: float
    tokens: "array[int]"  # The prompt's, then the new ones.
    last: _Link | None = None

    def extended(self, token_id: int, logprob: float, own_row: int) -> "_Beam":
        return _Beam(self.total + logprob, self.tokens + array("i", [token_id]), _Link(logprob, own_row, self.last))

    def links(self) -> list[_Link]:
        link, links = self.last, []
        while link is not None:
            links.append(link)
            link = link.previous
        return links[::-1]


class _Finished(NamedTuple):
    score: float
    beam: _Beam
    reason: FinishReason


class BeamSearch(DecodingStrategy):
    """In lockstep, a prompt that is done keeps its beams going until all are, since callbacks expect its rows."""

    def __init__(self, prompts: list[Prompt], params: SamplingParams, beam_params: BeamParams) -> None:
        super().__init__(prompts, params, beam_params.num_beams)
        self._rules = beam_params
        self._beams = [
            _Beam(_FILLER if beam else 0.0, prompt.tokens)
            for prompt in prompts
            for beam in range(beam_params.num_beams)
        ]
        self._finished: list[list[_Finished]] = [[] for _ in prompts]
        self._done = [False] * len(prompts)
        # Whether the picks can come straight from the logits, with no pass of our own over the vocabulary.
        self._is_raw = not (params.process or params.keep_scores or params.keep_logits) and params.seed is None
        self._noiseless: Tensor | None = None

    def query(self, logits: Tensor, first_row: int) -> list[TokenQuery]:
        params, num_rows = self.params, len(self._beams)
        if self._is_raw:
            # A ban comes after the softmax here, so banned tokens stay in the logits and are skipped among the picks.
            return [
                TokenQuery(self._rules.num_candidates + len(self.params.banned_at(self.num_steps)), normalized=True)
            ] * num_rows
        own_logits = logits[first_row : first_row + num_rows]
        if params.keep_logits:
            self._keep(self.logits, own_logits)
        scores = own_logits.log_softmax(-1)
        if params.process:
            scores = params.process(self._histories(self._beams), scores)
        if params.keep_scores:
            self._keep(self.scores, scores)
        own_logits.copy_(scores)
        if params.seed is not None:
            self._noiseless = scores
            self._add_gumbel_noise(own_logits, params.seed)
        return [TokenQuery(self._rules.num_candidates + len(self.params.banned_at(self.num_steps)))] * num_rows

    def _add_gumbel_noise(self, scores: Tensor, seed: int) -> None:
        """The best noisy scores are then a draw without replacement."""
        for prompt, rows in zip(self.prompts, scores.split(self._rules.num_beams), strict=True):
            generator = torch.Generator(rows.device).manual_seed(random_bits(seed, prompt.index, self.num_steps))
            rows.sub_(torch.empty_like(rows).exponential_(generator=generator).clamp_(min=1e-30).log_())

    def advance(self, picks: list[Candidates]) -> list[Continuation]:
        per_prompt = [self._candidates(index, picks) for index in range(len(self.prompts))]
        self.num_steps += 1
        candidates = [beam for beams in per_prompt for beam in beams]
        reasons = iter(
            self._finish_reasons([beam.tokens[-1] for beam in candidates], lambda: self._histories(candidates))
        )
        self._beams = []
        for index, beams in enumerate(per_prompt):
            self._beams += self._select(index, [(beam, next(reasons)) for beam in beams])
        if all(self._done):
            self.outputs = [row for index in range(len(self.prompts)) for row in self._best_rows(index)]
            return []
        continuations = [(self.sources[beam.last.parent_row], beam.tokens) for beam in self._beams if beam.last]
        self.sources = list(range(len(continuations)))
        return continuations

    def _candidates(self, index: int, picks: list[Candidates]) -> list[_Beam]:
        rules, banned = self._rules, self.params.banned_at(self.num_steps)
        ranked = []  # (cost, row, token, log-probability)
        for row in range(index * rules.num_beams, (index + 1) * rules.num_beams):
            token_ids, scores, logsumexp = picks[row]
            total = self._beams[row].total
            for token_id, score in zip(token_ids[: rules.num_candidates + len(banned)], scores, strict=False):
                logprob = -inf if token_id in banned else score - (logsumexp if self._is_raw else 0.0)
                ranked.append((-(total + logprob), row, token_id, logprob))
        ranked.sort()
        _, rows, best_ids, logprobs = map(list, zip(*ranked[: rules.num_candidates], strict=True))
        if self._noiseless is not None:
            logprobs = self._noiseless[rows, best_ids].tolist()
        candidates = [
            self._beams[row].extended(token_id, logprob, row)
            for row, token_id, logprob in zip(rows, best_ids, logprobs, strict=True)
        ]
        if self._noiseless is not None and rules.sort_draws:
            candidates.sort(key=attrgetter("total"), reverse=True)
        return candidates

    def _select(self, index: int, candidates: list[tuple[_Beam, FinishReason | None]]) -> list[_Beam]:
        """Retire the candidates that stopped, and return those that run on."""
        rules = self._rules
        running = [beam._replace(total=beam.total + _FILLER) if reason else beam for beam, reason in candidates]
        running = sorted(running, key=attrgetter("total"), reverse=True)[: rules.num_beams]
        if not self._done[index]:
            finished = self._finished[index]
            for beam, reason in candidates[: rules.num_beams]:
                if reason:
                    finished.append(_Finished(beam.total / self.num_steps**rules.length_penalty, beam, reason))
            finished.sort(key=attrgetter("score"), reverse=True)
            del finished[rules.num_beams :]
            if all(reason for _, reason in candidates) or not self._may_improve(finished, running[0]):
                self._done[index] = True
                # Constraints can leave fewer hypotheses than were asked for.
                finished += [_Finished(_FILLER, beam, "length") for beam in running]
        return running

    def _may_improve(self, finished: list[_Finished], best_running: _Beam) -> bool:
        rules = self._rules
        is_full = len(finished) == rules.num_beams and finished[-1].score > _FILLER
        if is_full and rules.early_stopping is True:
            return False
        hopes_for_length = rules.early_stopping == "never" and rules.length_penalty > 0
        length = self.params.max_new_tokens if hopes_for_length else self.num_steps
        return bool(best_running.total / length**rules.length_penalty > (finished[-1].score if is_full else _FILLER))

    def _best_rows(self, index: int) -> list[OutputRow]:
        first_row = (self.prompts[index].index - index) * self._rules.num_beams
        rows = []
        for score, beam, reason in self._finished[index][: self.params.num_returned]:
            links = beam.links()
            logprobs, parents = [link.logprob for link in links], [first_row + link.parent_row for link in links]
            rows.append(OutputRow(beam.tokens, len(self.prompts[index]), logprobs, reason, score, parents))
        return rows

    def _histories(self, beams: list[_Beam]) -> list[list[int]]:
        return [beam.tokens[len(beam.tokens) - self.num_steps :].tolist() for beam in beams]
