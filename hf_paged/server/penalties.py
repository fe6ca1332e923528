"""The logits processors of the two protocols that transformers has no match for."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SharePenalty:
    """TGI's frequency penalty: in proportion to a token's share of the whole sequence, prompt included."""

    penalty: float

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores - _counts(input_ids, scores) * (self.penalty / input_ids.shape[1])


@dataclass(frozen=True)
class CountPenalty:
    """OpenAI's penalties, which look at the new tokens only."""

    frequency: float
    presence: float
    prompt_length: int

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        counts = _counts(input_ids[:, self.prompt_length :], scores)
        return scores - counts * self.frequency - counts.clamp(max=1) * self.presence


class LogitBias:
    def __init__(self, biases: Mapping[int, float], vocab_size: int) -> None:
        self._biases = torch.zeros(vocab_size)
        self._biases[list(biases)] = torch.tensor(list(biases.values()), dtype=self._biases.dtype)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._biases = self._biases.to(scores.device)
        return scores + self._biases


def _counts(token_ids: Tensor, scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter_add_(1, token_ids, scores.new_ones(token_ids.shape))
