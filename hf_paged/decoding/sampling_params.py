"""The settings by which one request's tokens are chosen."""

from dataclasses import dataclass

from hf_paged.decoding.step import FinishReason as FinishReason
from hf_paged.decoding.step import Process, Stop


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int = 1
    num_returned: int = 1
    eos_ids: frozenset[int] = frozenset()
    pad_id: int | None = None  # Without one, rows that have stopped keep going until all have, as in stock.
    seed: int | None = None  # The request samples if it has a seed, and is greedy otherwise.
    process: Process | None = None
    stop: Stop | None = None

    # These are applied to all rows of a step at once, in this order, after `process`.
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_new_tokens: int = 0
    banned_until_min: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    logprobs: bool = False
    # These two report the scores as `process` leaves them, before the batched settings above.
    top_n: int = 0
    keep_scores: bool = False
    keep_logits: bool = False

    def banned_at(self, step: int) -> tuple[int, ...]:
        return self.banned_until_min if step < self.min_new_tokens else ()
