"""The logits processors of OpenAI's and TGI's protocols that transformers has no match for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_paged.decoding.step import Process, ProcessRecipe, Step
from hf_paged.ops.transfer import upload


@dataclass(frozen=True)
class SharePenalty(ProcessRecipe):
    """TGI's frequency penalty: in proportion to a token's share of the whole sequence, prompt included."""

    penalty: float

    def start(self, prompts: list[list[int]], rows_per_prompt: int) -> Process:
        (prompt,) = prompts
        return _Counts(prompt, self._subtract)

    def _subtract(self, scores: Tensor, counts: Tensor, length: int) -> None:
        scores.sub_(counts * (self.penalty / length))


@dataclass(frozen=True)
class CountPenalty(ProcessRecipe):
    """OpenAI's penalties, which look at the new tokens only. Where it comes last, the batched choice applies it."""

    frequency: float
    presence: float

    def start(self, prompts: list[list[int]], rows_per_prompt: int) -> Process:
        return _Counts([], self._subtract)

    def _subtract(self, scores: Tensor, counts: Tensor, length: int) -> None:
        scores.sub_(counts * self.frequency).sub_(counts.clamp(max=1) * self.presence)


class LogitBias:
    def __init__(self, biases: Mapping[int, float], vocab_size: int) -> None:
        self._biases = torch.zeros(vocab_size)
        self._biases[list(biases)] = torch.tensor(list(biases.values()), dtype=self._biases.dtype)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._biases = self._biases.to(scores.device)
        return scores + self._biases


class _Counts(Process):
    """Counts each row's tokens as they come, after those of `prompt`. `subtract` also gets how many a row has."""

    def __init__(self, prompt: list[int], subtract: Callable[[Tensor, Tensor, int], None]) -> None:
        self._prompt = prompt
        self._subtract = subtract
        self._length = len(prompt)
        self._counts: Tensor | None = None

    def apply(self, scores: Tensor) -> None:
        if self._counts is None:
            # A tensor made in inference mode could not be written by a later step outside it.
            with torch.inference_mode(False):
                counts = torch.tensor(self._prompt, dtype=torch.long, device="cpu").bincount(minlength=scores.shape[1])
                self._counts = upload(counts.to(scores.dtype), scores.device).repeat(len(scores), 1)
        self._subtract(scores, self._counts, self._length)

    def follow(self, step: Step) -> None:
        assert self._counts is not None
        if step.parents is not None:
            self._counts.copy_(self._counts[step.parents])
        newest = upload(torch.tensor(step.token_ids, device="cpu"), self._counts.device)[:, None]
        self._counts.scatter_add_(1, newest, self._counts.new_ones(newest.shape))
        self._length += 1
