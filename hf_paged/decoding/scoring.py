"""The log-probabilities of tokens that are given, not chosen: a prompt's, or those of `engine.score`'s answers."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.decoding.slices import row_slices
from hf_paged.ops.interface import Ops

Top = list[tuple[int, float]]  # Token ids and their log-probabilities, best first.


class Targets(NamedTuple):
    """Tokens to score. The logits at `position` predict the first, and its score goes to `slot`."""

    position: int
    token_ids: "array[int]"
    slot: int

    @property
    def end(self) -> int:
        return self.position + len(self.token_ids)


class TokenScores:
    """What a request wants scored, and the scores so far. A step that is run again writes the same slots again."""

    def __init__(self, num_slots: int, top_n: int, targets: list[list[Targets]]) -> None:
        self.top_n = top_n
        self.targets = targets  # For each of the request's sequences.
        self.logprobs = [0.0] * num_slots
        self.top: list[Top] = [[]] * num_slots

    def between(self, sequence_index: int, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The position, token id and slot of each target that the logits at these positions predict."""
        for first, token_ids, slot in self.targets[sequence_index]:
            for position in range(max(start, first), min(end, first + len(token_ids))):
                yield position, token_ids[position - first], slot + position - first


def score_tokens(
    ops: Ops, logits: Tensor, rows: list[int], token_ids: list[int], top_n: int
) -> tuple[list[float], list[Top]]:
    """Each token's log-probability in its row of float32 `logits`, and that row's likeliest tokens."""
    first, top_n = min(rows), min(top_n, logits.shape[1])
    logits = logits[first : max(rows) + 1]
    places, targets = torch.tensor([rows, token_ids], device=logits.device)
    places = places - first
    # In slices, because torch's logsumexp makes a copy of its input.
    slices = [ops.top_k(part, max(1, top_n), True) for part in row_slices(logits)]
    values, best_ids, logsumexp = (torch.cat(column)[places] for column in zip(*slices, strict=True))
    best = (values[:, :top_n] - logsumexp[:, None]).tolist()
    top = [list(zip(*row, strict=True)) for row in zip(best_ids[:, :top_n].tolist(), best, strict=True)]
    return (logits[places, targets] - logsumexp).tolist(), top
