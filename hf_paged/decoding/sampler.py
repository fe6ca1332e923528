"""Greedy decoding and sampling: every row goes its own way."""

from array import array
from collections.abc import Callable
from math import inf, isnan

from torch import Tensor

from hf_paged.decoding.choice import Candidates, TokenQuery, random_bits
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.decoding.strategy import Continuation, DecodingStrategy, OutputRow, Prompt


class Sampler(DecodingStrategy):
    def __init__(
        self, prompts: list[Prompt], params: SamplingParams, on_step: Callable[[list[int]], None] | None = None
    ) -> None:
        super().__init__(prompts, params, params.num_returned)
        self.outputs = [OutputRow(prompts[source].tokens, len(prompts[source])) for source in self.sources]
        self.on_step = on_step
        self._live = list(range(len(self.outputs)))
        self._streams = [
            prompt.index * self.rows_per_prompt + n for prompt in prompts for n in range(self.rows_per_prompt)
        ]
        self._queries = [
            TokenQuery(
                normalized=params.logprobs,
                sampling=None if params.seed is None else params,
                repetition_penalty=params.repetition_penalty,
                penalized=None if params.repetition_penalty == 1 else array("q", set(prompts[source].token_ids)),
            )
            for source in self.sources
        ]

    def query(self, logits: Tensor, first_row: int) -> list[TokenQuery]:
        params = self.params
        if params.process or params.top_n or params.keep_scores or params.keep_logits:
            self._process(logits[first_row : first_row + len(self._live)])
        queries = []
        for row in self._live:
            query = self._queries[row]
            query.banned = params.banned_at(self.num_steps)
            if params.seed is not None:
                query.uniform = random_bits(params.seed, self._streams[row], self.num_steps) / 2**53
            queries.append(query)
        return queries

    def _process(self, live_logits: Tensor) -> None:
        """Processors see every row, as in stock. Finished rows have no logits, so theirs are zeros."""
        scores = live_logits.new_zeros(len(self.outputs), live_logits.shape[1])
        scores[self._live] = live_logits
        if self.params.keep_logits:
            self._keep(self.logits, scores)
        if self.params.process:
            scores = self.params.process(self._histories(), scores)
            live_logits.copy_(scores[self._live])
        if self.params.keep_scores:
            self._keep(self.scores, scores)
        if self.params.top_n:
            best = live_logits.log_softmax(-1).topk(min(self.params.top_n, live_logits.shape[1]))
            for row, token_ids, logprobs in zip(self._live, best.indices.tolist(), best.values.tolist(), strict=True):
                possible = [pair for pair in zip(token_ids, logprobs, strict=True) if pair[1] > -inf]
                self.outputs[row].top[self.num_steps :] = [possible]

    def advance(self, picks: list[Candidates]) -> list[Continuation]:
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
            if (penalized := self._queries[row].penalized) is not None:
                penalized.append(token_id)
        self.num_steps += 1

        reasons = self._finish_reasons(newest, self._histories)
        if self.on_step:
            self.on_step(newest)
        going, continuations = [], []
        for row, source in zip(self._live, self.sources, strict=True):
            output = self.outputs[row]
            output.finish_reason = output.finish_reason or reasons[row]
            if output.finish_reason is None or pad_id is None:
                going.append(row)
                continuations.append((source, output.tokens))
        if pad_id is None and all(output.finish_reason for output in self.outputs):
            return []
        self._live, self.sources = going, list(range(len(going)))
        return continuations

    def _histories(self) -> list[list[int]]:
        pad = [self.params.pad_id or 0]
        return [row.new_tokens() + pad * (self.num_steps - row.num_new_tokens) for row in self.outputs]
