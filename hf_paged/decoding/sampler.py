"""Greedy decoding and sampling: every row goes its own way."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from math import inf, isnan

import torch
from torch import Tensor

from hf_paged.decoding.choice import Candidates, TokenQuery
from hf_paged.decoding.grammar.masks import allows, apply_masks
from hf_paged.decoding.grammar.matching import Positions, dead_end
from hf_paged.decoding.random_numbers import RandomStream
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.decoding.seen_tokens import SeenTokens
from hf_paged.decoding.slices import row_slices
from hf_paged.decoding.step import Step
from hf_paged.decoding.strategy import Continuation, DecodingStrategy, OutputRow, Prompt


class Sampler(DecodingStrategy):
    def __init__(
        self, prompts: list[Prompt], params: SamplingParams, on_step: Callable[[list[int]], None] | None = None
    ) -> None:
        super().__init__(prompts, params, params.num_returned)
        self.outputs = [OutputRow(prompts[source].tokens, len(prompts[source])) for source in self.sources]
        self.on_step = on_step
        self._live = list(range(len(self.outputs)))
        sampling = None if params.seed is None else params
        self._queries = [TokenQuery(1, params.logprobs, sampling) for _ in self.sources]
        self._live_queries = self._queries
        self._is_penalized = bool(params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty)
        # These two are made at the first step, so that a request which waits holds none.
        self._streams: list[RandomStream] = []
        self._seen: list[SeenTokens] = []
        self._is_processed = bool(params.process or params.top_n or params.keep_scores or params.keep_logits)
        self.reads_logits = self._is_processed or self.positions is not None
        # Most requests are one row that no processor or criterion follows. A large batch's step is mostly these.
        self._is_lone = len(self.outputs) == 1 and not (self._is_processed or params.stop)
        self.is_plain = self._is_lone and not self.positions
        if self.is_plain and not (sampling or params.min_new_tokens or self._is_penalized):
            self.fixed_queries = self._queries

    def query(self, logits: Tensor, first_row: int) -> list[TokenQuery]:
        if self._is_processed:
            self._process(logits[first_row : first_row + len(self._live)])
        elif self.positions:
            for query, mask in zip(self._queries, self.positions.masks(), strict=True):
                query.mask = mask
        return self.query_early(is_ahead=False)

    def query_early(self, is_ahead: bool) -> list[TokenQuery]:
        params, step = self.params, self.num_steps + is_ahead
        if self._is_penalized:
            self._seen = self._seen or self._list_prompts()
            for query in self._live_queries:
                query.newest_row = -1
        if params.min_new_tokens:
            for query in self._live_queries:
                query.banned = params.banned_at(step)
        if params.seed is not None:
            streams = self._streams or self._open_streams(params.seed)
            for row in self._live:
                self._queries[row].uniform = streams[row].uniform(step)
        return self._live_queries

    def query_ahead(self, num_ahead: int) -> TokenQuery:
        """For an assistant: what a lone row will ask that many steps after the next. With the same random number, a
        like distribution tends to give the same token."""
        params, row, step = self.params, self._live[0], self.num_steps + num_ahead
        uniform = 0.0 if params.seed is None else (self._streams or self._open_streams(params.seed))[row].uniform(step)
        mask = self.positions.masks()[row] if self.positions and not num_ahead else None
        return replace(self._queries[row], normalized=True, uniform=uniform, banned=params.banned_at(step), mask=mask)

    def _open_streams(self, seed: int) -> list[RandomStream]:
        count = self.rows_per_prompt
        self._streams = [RandomStream(seed, prompt.index * count + n) for prompt in self.prompts for n in range(count)]
        return self._streams

    def _list_prompts(self) -> list[SeenTokens]:
        in_prompts = [set(prompt.token_ids) for prompt in self.prompts]
        listings = [array("q", sorted(token_ids)) for token_ids in in_prompts]
        rows = zip(self._queries, self.sources, strict=True)
        return [SeenTokens(query, self.params, in_prompts[source], listings[source]) for query, source in rows]

    def _process(self, live_logits: Tensor) -> None:
        """Processors see every row, as in stock. Finished rows have no logits, so theirs are zeros."""
        params, scores = self.params, live_logits
        if len(self._live) < len(self.outputs):
            scores = live_logits.new_zeros(len(self.outputs), live_logits.shape[1])
            scores[self._live] = live_logits
        if params.keep_logits:
            self._keep(self.logits, scores)
        if self.positions:  # It comes first, so that top-k and its like choose among the tokens that are allowed.
            apply_masks(scores, self.positions.masks())
        if params.process:
            params.process.apply(scores)
        if scores is not live_logits:
            torch.index_select(scores, 0, torch.tensor(self._live, device=scores.device), out=live_logits)
        if params.keep_scores:
            self._keep(self.scores, scores)
        if params.top_n:
            self._report_likeliest(live_logits)

    def _report_likeliest(self, live_logits: Tensor) -> None:
        rows = iter(self._live)
        for logits in row_slices(live_logits):
            best = logits.log_softmax(-1).topk(min(self.params.top_n, logits.shape[1]))
            for token_ids, logprobs in zip(best.indices.tolist(), best.values.tolist(), strict=True):
                possible = [pair for pair in zip(token_ids, logprobs, strict=True) if pair[1] > -inf]
                self.outputs[next(rows)].top[self.num_steps :] = [possible]

    def append(self, token_id: int, logprob: float) -> bool:
        if token_id in self.params.eos_ids or isnan(logprob):
            return False
        output = self.outputs[0]
        output.logprobs.append(logprob)
        output.tokens.append(token_id)
        self.num_steps += 1
        if self._seen:
            self._seen[0].add(token_id)
        if self.on_step:
            self.on_step([token_id])
        return True

    def advance(self, picks: list[Candidates]) -> list[Continuation]:
        if self.positions:
            self._check_allowed(self.positions, picks)
        if self._is_lone and self.num_steps + 1 < self.params.max_new_tokens:
            token_ids, scores, logsumexp = picks[0]
            if self.append(token_ids[0], scores[0] - logsumexp):
                if self.positions:
                    self.positions.follow([token_ids[0]])
                return [(0, self.outputs[0].tokens)]
        pad_id = self.params.pad_id
        if not self.num_steps:  # A prompt's samples part here, so all but the first need an array of their own.
            for row, output in enumerate(self.outputs):
                if row % self.rows_per_prompt:
                    output.tokens = output.tokens[:]
        newest = [pad_id or 0] * len(self.outputs)
        for row, pick in zip(self._live, picks, strict=True):
            token_id, logprob = pick.token_ids[0], pick.scores[0] - pick.logsumexp
            if self.params.seed is not None and isnan(logprob):
                raise RuntimeError(
                    "cannot sample: the scores contain `nan` or `inf`, or every token is banned. Check the model's "
                    "dtype and the logits processors, or pass remove_invalid_values=True"
                )
            newest[row] = token_id
            self.outputs[row].logprobs.append(logprob)
            self.outputs[row].tokens.append(token_id)
            if self._seen:
                self._seen[row].add(token_id)
        self.num_steps += 1

        step = Step(newest)
        reasons = self._finish_reasons(step)
        if self.on_step:
            self.on_step(newest)
        going, continuations = [], []
        for row, source in zip(self._live, self.sources, strict=True):
            output = self.outputs[row]
            if output.finish_reason is None and (reason := reasons[row]):
                output.finish_reason = self._judge_end(row, reason)
            if output.finish_reason is None or pad_id is None:
                going.append(row)
                continuations.append((source, output.tokens))
        if pad_id is None and all(output.finish_reason for output in self.outputs):
            return []
        if going and self.params.process:
            self.params.process.follow(step)
        if going and self.positions:
            self.positions.follow([None if reason else token for token, reason in zip(newest, reasons, strict=True)])
        self._live, self.sources = going, list(range(len(going)))
        self._live_queries = [self._queries[row] for row in going]
        return continuations

    def _check_allowed(self, positions: Positions, picks: list[Candidates]) -> None:
        """A row whose tokens are all banned still gets one. A processor may force one too, but only an EOS."""
        for row, ((token_id, *_), (score, *_), _) in zip(self._live, picks, strict=True):
            if position := positions.rows[row]:
                is_welcome = allows(position.mask, token_id) or token_id in self.params.eos_ids
                if not (is_welcome and score > -inf):
                    raise dead_end()
