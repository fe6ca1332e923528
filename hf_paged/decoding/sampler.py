"""Greedy decoding and sampling: every row goes its own way."""

from array import array
from collections.abc import Callable
from math import inf, isnan

from torch import Tensor

from hf_paged.decoding.choice import Ask, Pick, random_bits
from hf_paged.decoding.decoder import Decoder, Prompt, Row, Settings


class Sampler(Decoder):
    def __init__(
        self, prompts: list[Prompt], settings: Settings, on_step: Callable[[list[int]], None] | None = None
    ) -> None:
        super().__init__(prompts, settings, settings.num_returned)
        self.outputs = [Row() for _ in self.sources]
        self.on_step = on_step
        self._live = list(range(len(self.outputs)))
        self._streams = [
            prompt.index * self.rows_per_prompt + n for prompt in prompts for n in range(self.rows_per_prompt)
        ]
        shaping = settings.shaping
        self._asks = [
            Ask(
                normalized=settings.logprobs,
                warp=None if settings.seed is None else shaping.warp,
                repetition_penalty=shaping.repetition_penalty,
                penalized=None if shaping.repetition_penalty == 1 else array("q", set(prompts[source].token_ids)),
            )
            for source in self.sources
        ]

    def ask(self, logits: Tensor, first_row: int) -> list[Ask]:
        settings, shaping = self.settings, self.settings.shaping
        if settings.process or settings.top_n or settings.keep_scores or settings.keep_logits:
            self._process(logits[first_row : first_row + len(self._live)])
        asks = []
        for row in self._live:
            ask = self._asks[row]
            ask.banned = shaping.banned_until_min if self.num_steps < shaping.min_new_tokens else ()
            if settings.seed is not None:
                ask.uniform = random_bits(settings.seed, self._streams[row], self.num_steps) / 2**53
            asks.append(ask)
        return asks

    def _process(self, live_logits: Tensor) -> None:
        """Processors see every row, as in stock. Finished rows have no logits, so theirs are zeros."""
        scores = live_logits.new_zeros(len(self.outputs), live_logits.shape[1])
        scores[self._live] = live_logits
        if self.settings.keep_logits:
            self._keep(self.logits, scores)
        if self.settings.process:
            scores = self.settings.process(self._histories(), scores)
            live_logits.copy_(scores[self._live])
        if self.settings.keep_scores:
            self._keep(self.scores, scores)
        if self.settings.top_n:
            best = live_logits.log_softmax(-1).topk(min(self.settings.top_n, live_logits.shape[1]))
            for row, token_ids, logprobs in zip(self._live, best.indices.tolist(), best.values.tolist(), strict=True):
                possible = [pair for pair in zip(token_ids, logprobs, strict=True) if pair[1] > -inf]
                self.outputs[row].top[self.num_steps :] = [possible]

    def advance(self, picks: list[Pick]) -> list[tuple[int, int]]:
        pad_id = self.settings.pad_id
        newest = [pad_id or 0] * len(self.outputs)
        for row, pick in zip(self._live, picks, strict=True):
            token_id, logprob = pick.token_ids[0], pick.scores[0] - pick.logsumexp
            if self.settings.seed is not None and isnan(logprob):
                raise RuntimeError(
                    "cannot sample: the scores contain `nan` or `inf`, or every token is banned. Check the model's "
                    "dtype and the logits processors, or pass remove_invalid_values=True"
                )
            newest[row] = token_id
            self.outputs[row].logprobs.append(logprob)
            self.outputs[row].token_ids.append(token_id)
            if (penalized := self._asks[row].penalized) is not None:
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
                continuations.append((source, newest[row]))
        if pad_id is None and all(output.finish_reason for output in self.outputs):
            return []
        self._live, self.sources = going, list(range(len(going)))
        return continuations

    def _histories(self) -> list[list[int]]:
        pad = [self.settings.pad_id or 0]
        return [row.token_ids + pad * (self.num_steps - len(row.token_ids)) for row in self.outputs]
