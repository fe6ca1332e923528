"""What requests ask for, and when they arrive."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import NamedTuple

MIN_TOKENS = 4  # Latency is divided by the output length, so one-token outputs would swamp its mean.
CHAT_TOKENS = 1024  # The paper cuts the chatbot's history to this, and its reply too.
_CHAT_ROUNDS = 8  # Our own choice. It makes most histories reach the cut, as the paper says its own do.
_STRATA = 32
# The paper's two prefixes differ by 4 examples, and an example is a sentence with its translation.
_SENTENCE_TOKENS = (341 - 80) / 4 / 2


class Exchange(NamedTuple):
    prompt_len: int
    output_len: int
    prompt: Sequence[int] = ()  # Its token ids, if it comes from a real text.


class Arrival(NamedTuple):
    time: float
    prompt: list[int]
    output_len: int


@dataclass(frozen=True)
class Workload:
    mean_prompt: float
    mean_output: float
    prefix_len: int = 0  # Tokens that all prompts start with, not counted in `mean_prompt`.
    is_chat: bool = False  # Whether a prompt starts with the earlier rounds of its conversation.
    width: int = 1
    is_beam_search: bool = False  # Or else the `width` sequences are independent samples.
    recorded: tuple[Exchange, ...] = ()  # Exchanges from a dataset. If there are any, they replace the means.

    def arrivals(self, rate: float | None, duration: float, max_length: int, seed: int) -> Iterator[Arrival]:
        """Poisson arrivals at `rate` a second. With no rate, an endless queue that is there from the start."""
        # The same seed gives the same requests in the same order at every rate.
        exchanges = self._recorded(Random(seed)) if self.recorded else self._synthetic(Random(seed))
        times = (0.0 for _ in count()) if rate is None else poisson_times(rate, duration, Random(f"times {seed}"))
        for index, (time, (prompt_len, output_len, prompt)) in enumerate(zip(times, exchanges, strict=False)):
            if not prompt:
                prompt_len = min(prompt_len, (max_length - self.prefix_len) // 2)
                prompt = _unique_tokens(index, prompt_len)
            room = max_length - self.prefix_len - prompt_len
            yield Arrival(time, [1] * self.prefix_len + list(prompt), min(output_len, room))

    def _recorded(self, rng: Random) -> Iterator[Exchange]:
        while True:
            yield from rng.sample(self.recorded, len(self.recorded))

    def _synthetic(self, rng: Random) -> Iterator[Exchange]:
        rounds = zip(lengths(self.mean_prompt, rng), lengths(self.mean_output, rng), strict=True)
        if not self.is_chat:
            yield from (Exchange(*pair) for pair in rounds)
        while True:
            history, conversation = 0, []
            for _, (prompt_len, output_len) in zip(range(_CHAT_ROUNDS), rounds, strict=False):
                conversation.append(Exchange(min(history + prompt_len, CHAT_TOKENS), min(output_len, CHAT_TOKENS)))
                history += prompt_len + output_len
            yield from rng.sample(conversation, _CHAT_ROUNDS)


WORKLOADS = {
    "sharegpt": Workload(161.31, 337.99),
    "alpaca": Workload(19.31, 58.45),
    "chatbot": Workload(161.31, 337.99, is_chat=True),
    "prefix-80": Workload(_SENTENCE_TOKENS, _SENTENCE_TOKENS, prefix_len=80),
    "prefix-341": Workload(_SENTENCE_TOKENS, _SENTENCE_TOKENS, prefix_len=341),
}


def lengths(mean: float, rng: Random) -> Iterator[int]:
    """Exponential above the minimum: the shape that assumes least given a mean, and leaves nothing to tune.

    Each round of draws takes one from every quantile, so that a short run sees a fair sample too.
    """
    while True:
        for stratum in rng.sample(range(_STRATA), _STRATA):
            yield MIN_TOKENS + round((MIN_TOKENS - mean) * math.log(1 - (stratum + rng.random()) / _STRATA))


def poisson_times(rate: float, duration: float, rng: Random) -> Iterator[float]:
    """Arrival times of a Poisson process. The count is fixed, so that even a short run has exactly its rate."""
    time = 0.0
    for remaining in range(max(1, round(rate * duration)), 0, -1):
        time += (duration - time) * (1 - rng.random() ** (1 / remaining))  # The earliest of those that remain.
        yield time


def _unique_tokens(index: int, num_tokens: int) -> list[int]:
    """Small token ids that encode `index`, so that no two prompts share a prefix by accident."""
    digits = [2 + index // 64**place % 64 for place in range(MIN_TOKENS)]
    return (digits + [2] * num_tokens)[:num_tokens]
