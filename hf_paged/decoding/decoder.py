"""What every decoding method has in common. A decoder knows tokens and scores, never blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from hf_paged.decoding.choice import Ask, Pick, Warp

FinishReason = Literal["length", "eos_token", "stop_sequence"]

# Both take the new tokens of every row, finished ones padded. `Process` changes the rows' scores; `Stop` also gets the
# scores kept so far, if any, and says which rows end.
Process = Callable[[list[list[int]], Tensor], Tensor]
Stop = Callable[[list[list[int]], tuple[Tensor, ...] | None], list[FinishReason | None]]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]  # Without padding.
    embeddings: Tensor | None = None  # [length, width]. If given, the model reads these instead.
    index: int = 0  # Its place in the call, which picks its random streams.

    def __len__(self) -> int:
        return len(self.token_ids if self.embeddings is None else self.embeddings)


@dataclass(frozen=True)
class Shaping:
    """The processing that is done for a whole step at once, after any `Process`."""

    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    banned_until_min: tuple[int, ...] = ()
    warp: Warp = field(default_factory=Warp)


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    num_returned: int = 1
    eos_ids: frozenset[int] = frozenset()
    pad_id: int | None = None  # With none, rows that have stopped keep going until all have, as in stock.
    seed: int | None = None  # Sample if there is one.
    shaping: Shaping = field(default_factory=Shaping)
    process: Process | None = None
    stop: Stop | None = None
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_n: int = 0  # Like `keep_scores`, it sees what `process` leaves and nothing of `shaping`.
    keep_scores: bool = False
    keep_logits: bool = False


@dataclass
class Row:
    """One continuation of a prompt."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # Meaningful if asked for, sampled or from a beam.
    finish_reason: FinishReason | None = None
    score: float | None = None
    beam_indices: list[int] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)


class Decoder(ABC):
    """Drives the continuations of one prompt, or of several in lockstep. Each step is `ask`, then `advance`."""

    def __init__(self, prompts: list[Prompt], settings: Settings, rows_per_prompt: int) -> None:
        self.prompts = prompts
        self.settings = settings
        self.rows_per_prompt = rows_per_prompt
        self.num_steps = 0
        # For each row that is still going, the live sequence whose logits it reads. Rows start on their prompt's.
        self.sources = [index for index in range(len(prompts)) for _ in range(rows_per_prompt)]
        self.outputs: list[Row] = []  # Tokens are only ever appended.
        self.on_step: Callable[[list[int]], None] | None = None  # Gets each step's tokens, finished rows padded.
        self.scores: list[Tensor] = []
        self.logits: list[Tensor] = []

    @abstractmethod
    def ask(self, logits: Tensor, first_row: int) -> list[Ask]:
        """Say what to pick from the `len(sources)` rows from `first_row` on, which it may rewrite."""

    @abstractmethod
    def advance(self, picks: list[Pick]) -> list[tuple[int, int]]:
        """Take the answers, and return the next live sequences as (parent, token): none once it has finished."""

    def _keep(self, kept: list[Tensor], tensor: Tensor) -> None:
        del kept[self.num_steps :]  # A step that ran out of memory is asked again.
        kept.append(tensor.clone())

    def _finish_reasons(
        self, token_ids: list[int], histories: Callable[[], list[list[int]]]
    ) -> list[FinishReason | None]:
        """Why each of the rows that just got `token_ids` ends, if it does."""
        settings = self.settings
        at_limit: FinishReason | None = "length" if self.num_steps >= settings.max_new_tokens else None
        if settings.stop is None:
            return ["eos_token" if token_id in settings.eos_ids else at_limit for token_id in token_ids]
        stopped = settings.stop(histories(), tuple(self.scores) if settings.keep_scores else None)
        return [
            "eos_token" if token_id in settings.eos_ids else reason or at_limit
            for token_id, reason in zip(token_ids, stopped, strict=True)
        ]
