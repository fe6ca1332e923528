"""Beam search and beam sampling, by stock's rules."""

from array import array
from dataclasses import dataclass
from itertools import chain
from math import inf
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.decoding.beam_ranking import Ranking, rank
from hf_paged.decoding.choice import Candidates, TokenQuery
from hf_paged.decoding.grammar.masks import allows, apply_masks
from hf_paged.decoding.grammar.matching import dead_end
from hf_paged.decoding.random_numbers import RandomStream
from hf_paged.decoding.sampling_params import FinishReason, SamplingParams
from hf_paged.decoding.slices import row_slices
from hf_paged.decoding.step import Step
from hf_paged.decoding.strategy import Continuation, DecodingStrategy, OutputRow, Prompt
from hf_paged.ops.transfer import upload

# Stock adds this to the score of a beam that only fills a place. It is finite, so it still beats a banned token.
_FILLER = -1e9
_LOWEST_REAL_TOTAL = _FILLER / 2
# Merging each beam's own best tokens in Python is quadratic in the width. It is the quicker way while they are few in
# all, or on a CPU while each beam's are a small share of the vocabulary, which it saves us from passing over again.
_MAX_MERGED = 256
_MAX_MERGED_SHARE = 1 / 256


@dataclass(frozen=True)
class BeamParams:
    num_beams: int
    num_candidates: int
    length_penalty: float
    early_stopping: bool | str
    sort_draws: bool  # Whether sampled candidates rank by score, or in the order drawn.


class _Finished(NamedTuple):
    score: float
    tokens: "array[int]"
    row: int  # Of the beam that its last token continued.
    logprob: float  # Of its last token.
    reason: FinishReason


class BeamSearch(DecodingStrategy):
    """In lockstep, a prompt that is done keeps its beams going until all are, since callbacks expect its rows."""

    def __init__(self, prompts: list[Prompt], params: SamplingParams, beam_params: BeamParams) -> None:
        super().__init__(prompts, params, beam_params.num_beams)
        self._rules = beam_params
        # By row: each beam's total, its tokens with the prompt's, and its place among the candidates.
        self._totals = [_FILLER if beam else 0.0 for _ in prompts for beam in range(beam_params.num_beams)]
        self._tokens = [prompts[source].tokens for source in self.sources]
        self._places = list(range(len(self.sources)))
        # By step, then by row: the row of the parent, and the log-probability of the token.
        self._past: list[tuple[array[int], array[float]]] = []
        self._finished: list[list[_Finished]] = [[] for _ in prompts]
        self._done = [False] * len(prompts)
        self._is_raw = True  # Whether the picks come straight from the logits, and so are not yet normalized.
        self._ranked: list[Ranking] | None = None  # Each prompt's candidates, if `query` has found them itself.
        self._last: tuple[list[float], list[int]] = [], []  # The totals and rows of the last step's candidates.

    def query(self, logits: Tensor, first_row: int) -> list[TokenQuery]:
        params, rules, num_rows = self.params, self._rules, len(self._totals)
        banned = params.banned_at(self.num_steps)
        merges = params.seed is None and (
            rules.num_beams * rules.num_candidates <= _MAX_MERGED
            or (logits.is_cpu and rules.num_candidates <= logits.shape[1] * _MAX_MERGED_SHARE)
        )
        self._is_raw = merges and not (params.process or self.positions or params.keep_scores or params.keep_logits)
        if not self._is_raw:
            scores = logits[first_row : first_row + num_rows]
            self._process(scores)
        if merges:
            # A ban comes after the softmax here, so banned tokens stay in the logits and are skipped among the picks.
            return [TokenQuery(rules.num_candidates + len(banned), normalized=self._is_raw)] * num_rows
        if banned:
            scores.index_fill_(1, upload(torch.tensor(banned, device="cpu"), scores.device), -inf)
        self._ranked = [self._rank(index, scores) for index in range(len(self.prompts))]
        return [TokenQuery(num_candidates=0)] * num_rows

    def _process(self, scores: Tensor) -> None:
        """Turn logits into processed log-probabilities, in place."""
        params = self.params
        if params.keep_logits:
            self._keep(self.logits, scores)
        for rows in row_slices(scores):
            rows.copy_(rows.log_softmax(-1))
        if self.positions:
            apply_masks(scores, self.positions.masks())
        if params.process:
            params.process.apply(scores)
        if params.keep_scores:
            self._keep(self.scores, scores)

    def _rank(self, index: int, scores: Tensor) -> Ranking:
        rules, seed, generator = self._rules, self.params.seed, None
        if seed is not None:
            bits = RandomStream(seed, self.prompts[index].index).bits(self.num_steps)
            generator = torch.Generator(scores.device).manual_seed(bits)
        own = slice(index * rules.num_beams, (index + 1) * rules.num_beams)
        return rank(scores[own], self._totals[own], own.start, rules.num_candidates, generator, not rules.sort_draws)

    def _merge(self, index: int, picks: list[Candidates]) -> Ranking:
        rules, banned = self._rules, self.params.banned_at(self.num_steps)
        candidates = []
        for row in range(index * rules.num_beams, (index + 1) * rules.num_beams):
            token_ids, scores, logsumexp = picks[row]
            total, shift = self._totals[row], logsumexp if self._is_raw else 0.0
            for token_id, score in zip(token_ids[: rules.num_candidates + len(banned)], scores, strict=False):
                logprob = -inf if token_id in banned else score - shift
                candidates.append((-(total + logprob), row, token_id, logprob))
        candidates.sort()
        costs, rows, best_ids, logprobs = zip(*candidates[: rules.num_candidates], strict=True)
        return Ranking([-cost for cost in costs], list(rows), list(best_ids), list(logprobs))

    def advance(self, picks: list[Candidates]) -> list[Continuation]:
        per_prompt = self._ranked or [self._merge(index, picks) for index in range(len(self.prompts))]
        self._ranked = None
        self.num_steps += 1
        ranking = per_prompt[0]
        if len(per_prompt) > 1:
            ranking = Ranking(*(list(chain(*columns)) for columns in zip(*per_prompt, strict=True)))
        parents = [self._places[row] for row in ranking.rows] if self.params.stop else None
        reasons = self._finish_reasons(Step(ranking.token_ids, parents))
        if self.positions:
            self._strike_forbidden(ranking)
        totals = ranking.totals
        if any(reasons):  # A candidate that stopped runs on only to fill a place.
            totals = [total + _FILLER if reason else total for total, reason in zip(totals, reasons, strict=True)]
        places, size = [], len(totals) // len(self.prompts)
        for index in range(len(self.prompts)):
            own = range(index * size, (index + 1) * size)
            running = sorted(own, key=totals.__getitem__, reverse=True)[: self._rules.num_beams]
            places += running
            if self._done[index]:
                continue
            finished = self._finished[index]
            # Stock's fillers would not fit a grammar, so there they are neither returned nor waited for.
            has_grammar, best_running = self.prompts[index].grammar is not None, totals[running[0]]
            self._retire(finished, ranking, own, reasons, has_grammar)
            is_spent = all(reasons[own.start : own.stop]) or (has_grammar and best_running < _LOWEST_REAL_TOTAL)
            if is_spent or not self._may_improve(finished, best_running):
                self._done[index] = True
                # Bans can leave fewer hypotheses than were asked for.
                num_missing = max(0, self.params.num_returned - len(finished))
                if not has_grammar:
                    finished += [self._finish(ranking, place, _FILLER, "length") for place in running[:num_missing]]
                elif finished:
                    finished += finished[-1:] * num_missing
                else:
                    raise dead_end()
        if all(self._done):
            self.outputs = [row for index in range(len(self.prompts)) for row in self._best_rows(index)]
            self._last = totals, ranking.rows
            return []
        self._places, self._totals = places, [totals[place] for place in places]
        return self._run_on(ranking, places)

    def _strike_forbidden(self, ranking: Ranking) -> None:
        """A processor may have lifted a grammar's ban. That may stand only for an EOS."""
        assert self.positions
        for place, (row, token_id) in enumerate(zip(ranking.rows, ranking.token_ids, strict=True)):
            position = self.positions.rows[row]
            if position and not (allows(position.mask, token_id) or token_id in self.params.eos_ids):
                ranking.totals[place] = -inf

    def last_parents(self) -> Tensor:
        """The rows that would have run on after the end, by which stock reorders its cache once more. In float32 the
        candidates that stopped are tied, so only the same call of `topk` puts them in stock's order."""
        totals, rows = self._last
        table = torch.tensor(totals, dtype=torch.float32, device="cpu").view(len(self.prompts), -1)
        best = table.topk(self._rules.num_beams).indices
        return torch.tensor(rows, device="cpu").view_as(table).gather(1, best).flatten()

    def _run_on(self, ranking: Ranking, places: list[int]) -> list[Continuation]:
        rows, token_ids = [ranking.rows[place] for place in places], [ranking.token_ids[place] for place in places]
        continuations, extended = [], set()
        for row, token_id in zip(rows, token_ids, strict=True):
            source, tokens = self.sources[row], self._tokens[row]
            if source in extended:  # A sequence's first child has grown its array in place.
                tokens = tokens[:-1]
            else:
                extended.add(source)
            tokens.append(token_id)
            continuations.append((source, tokens))
        self._tokens = [tokens for _, tokens in continuations]
        self._past.append((array("i", rows), array("d", [ranking.logprobs[place] for place in places])))
        self.sources = list(range(len(continuations)))
        if self.params.process:
            self.params.process.follow(Step(token_ids, rows))
        if self.positions:
            pairs = zip(token_ids, self._totals, strict=True)
            self.positions.follow([token if total > _LOWEST_REAL_TOTAL else None for token, total in pairs], rows)
        return continuations

    def _retire(
        self,
        finished: list[_Finished],
        ranking: Ranking,
        own: range,
        reasons: list[FinishReason | None],
        skips_fillers: bool,
    ) -> None:
        """Keep the best of those that stopped among a prompt's candidates, which are at the places `own`."""
        rules = self._rules
        for place in own[: rules.num_beams]:
            if (reason := reasons[place]) and not (skips_fillers and ranking.totals[place] < _LOWEST_REAL_TOTAL):
                score = ranking.totals[place] / self.num_steps**rules.length_penalty
                finished.append(self._finish(ranking, place, score, reason))
        finished.sort(key=attrgetter("score"), reverse=True)
        del finished[rules.num_beams :]

    def _finish(self, ranking: Ranking, place: int, score: float, reason: FinishReason) -> _Finished:
        row = ranking.rows[place]
        tokens = self._tokens[row] + array("i", [ranking.token_ids[place]])
        return _Finished(score, tokens, row, ranking.logprobs[place], self._judge_end(row, reason))

    def _may_improve(self, finished: list[_Finished], best_running: float) -> bool:
        rules = self._rules
        is_full = len(finished) == rules.num_beams and finished[-1].score > _FILLER
        if is_full and rules.early_stopping is True:
            return False
        hopes_for_length = rules.early_stopping == "never" and rules.length_penalty > 0
        length = self.params.max_new_tokens if hopes_for_length else self.num_steps
        return bool(best_running / length**rules.length_penalty > (finished[-1].score if is_full else _FILLER))

    def _best_rows(self, index: int) -> list[OutputRow]:
        first_row = (self.prompts[index].index - index) * self._rules.num_beams
        prompt_len, outputs = len(self.prompts[index]), []
        for score, tokens, row, logprob, reason in self._finished[index][: self.params.num_returned]:
            logprobs, parents = [logprob], [first_row + row]
            for past_rows, past_logprobs in reversed(self._past[: len(tokens) - prompt_len - 1]):
                logprobs.append(past_logprobs[row])
                row = past_rows[row]
                parents.append(first_row + row)
            outputs.append(OutputRow(tokens, prompt_len, logprobs[::-1], reason, score, parents[::-1]))
        return outputs
