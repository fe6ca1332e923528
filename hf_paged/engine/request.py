"""What users hand to the engine, and what they get back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_paged.decoding.sampling_params import FinishReason
from hf_paged.decoding.step import Step


class Request:
    """One prompt, as token ids, with its own settings. `fields` are `GenerationConfig`'s, over the model's defaults.

    `seed` fixes its random numbers, whatever shares the batch. `tokenizer` is needed for text and stop strings.
    `logits_processor` is one of transformers' kind, or a list of them, and sees this request's rows alone.
    `adapter` is the name of a loaded LoRA adapter, or "__base__" for none. By default the active ones apply.
    """

    adapter: str | None = None  # For pickles from before it existed.

    def __init__(
        self,
        prompt: Iterable[int],
        *,
        seed: int | None = None,
        tokenizer: Any = None,
        logits_processor: Callable[[Tensor, Tensor], Tensor] | list[Callable[[Tensor, Tensor], Tensor]] | None = None,
        logprobs: bool = False,
        adapter: str | None = None,
        **fields: Any,
    ) -> None:
        self.prompt = prompt
        self.seed = seed
        self.tokenizer = tokenizer
        self.logits_processor = logits_processor
        self.logprobs = logprobs
        self.adapter = adapter
        self.fields = fields

    def __repr__(self) -> str:
        shown = self.fields if self.adapter is None else {"adapter": self.adapter} | self.fields
        return f"Request({self.prompt!r}{''.join(f', {name}={value!r}' for name, value in shown.items())})"


@dataclass(frozen=True)
class Details:
    """What the server asks of a request beyond the public arguments."""

    top_n: int = 0  # How many of the likeliest tokens to report at each step. Not for beams.
    prompt_logprobs: bool = False
    must_fit: bool = False  # Refuse it at once unless the cache could hold it at its full length.
    # Given each row's newest token, or each beam candidate's, says which end there. It runs inside the step.
    stop: Callable[[Step], list[bool]] | None = None
    prompt_top_n: int = 0  # With `prompt_logprobs`: how many of the likeliest tokens to report at each position.


class DetailedRequest(Request):
    def __init__(self, prompt: Iterable[int], details: Details, **arguments: Any) -> None:
        super().__init__(prompt, **arguments)
        self.details = details


@dataclass(frozen=True)
class Output:
    token_ids: list[int]  # The new ones, with the EOS if there was one.
    text: str | None  # None without a tokenizer.
    finish_reason: FinishReason
    score: float | None  # A beam's, as in stock's `sequences_scores`.
    logprobs: list[float] | None  # If asked for: of each token, after all processing.


@dataclass(frozen=True)
class Result:
    outputs: list[Output]


@dataclass(frozen=True)
class Score:
    """How likely the model finds a continuation, given its context."""

    logprob: float  # The sum of `logprobs`.
    logprobs: list[float]  # Of each of its tokens.
    is_greedy: bool  # Whether each of them is the likeliest at its place.


@dataclass(frozen=True)
class Token:
    index: int  # Of the output that it belongs to.
    token_id: int
    text: str | None  # The whole characters that it completes. None without a tokenizer.
    logprob: float | None  # If asked for.
    finish_reason: FinishReason | None  # Set on an output's last token.


@dataclass(frozen=True)
class DetailedToken(Token):
    """What the stream of a `DetailedRequest` yields."""

    top: list[tuple[int, float]]  # Token ids and their log-probabilities after all processing, best first.
    score: float | None  # A beam's, on its last token.
    prompt_logprobs: list[float] | None  # If asked for: of every prompt token but the first.
    prompt_top: list[list[tuple[int, float]]] | None = None  # The likeliest tokens in the place of each of those.
    num_guessed: int = 0  # How many of the request's tokens a draft has had right so far.


@dataclass(frozen=True)
class Stats:
    backend: str
    blocks_total: int
    blocks_used: int
    peak_blocks_used: int
    steps: int
    computed_tokens: int
    prefix_hit_tokens: int
    preemptions: int
    swapped_blocks: int
    fallbacks: int
    running: int = 0  # Requests in the batch.
    waiting: int = 0  # Requests that wait for room in it.
    blocks_wanted: int = 0  # The most that all of those could come to hold.


class BadRequest(ValueError):
    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return f"request {self.index}: {self.reason}"
