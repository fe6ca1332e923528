"""The repetition penalty and the n-gram ban. Each keeps an index of its rows, where stock's rereads them every step."""

from dataclasses import dataclass
from math import inf

import numpy as np
import torch
from torch import Tensor

from hf_paged.decoding.slices import row_slices
from hf_paged.decoding.step import Process, ProcessRecipe, Step
from hf_paged.ops.transfer import upload

_MIN_SPARE_COLUMNS = 16
_MAX_RECENT_NGRAMS = 16

# For each run of n - 1 tokens, the tokens that have followed it.
_Followers = dict[tuple[int, ...], tuple[int, ...]]


def penalize(scores: Tensor, places: np.ndarray, penalty: float) -> None:
    """Apply the repetition penalty at these places of the flattened `scores`. A place that repeats gets it once."""
    flat = scores.view(-1)
    if flat.is_cpu:  # NumPy does this in a fraction of torch's time.
        values, factor = flat.numpy(), np.float32(penalty)
        seen = values.take(places)
        with np.errstate(all="ignore"):  # Like torch, let a huge score overflow without a warning.
            values[places] = np.where(seen < 0, seen * factor, seen / factor)
    else:
        index = upload(torch.from_numpy(places), flat.device)
        found = flat[index]
        flat[index] = torch.where(found < 0, found * penalty, found / penalty)


@dataclass(frozen=True)
class RepetitionPenalty(ProcessRecipe):
    penalty: float

    def start(self, prompts: list[list[int]], rows_per_prompt: int) -> Process:
        return _SeenTokens(prompts, rows_per_prompt, self.penalty)


@dataclass(frozen=True)
class NGramBan(ProcessRecipe):
    size: int

    def start(self, prompts: list[list[int]], rows_per_prompt: int) -> Process:
        if self.size == 1:
            return _SeenTokens(prompts, rows_per_prompt, None)
        return _SeenNGrams(prompts, rows_per_prompt, self.size)


class _SeenTokens(Process):
    """Penalizes the tokens that each row holds, or with no `penalty` bans them.

    They lie in one table, in which a repeat does no harm. Each step adds a column, and a full table drops its repeats.
    """

    def __init__(self, prompts: list[list[int]], rows_per_prompt: int, penalty: float | None) -> None:
        self._penalty = penalty
        self._highest_id = 0
        self._fill([np.array(prompt, dtype=np.int64) for prompt in prompts])
        self._table: np.ndarray = self._table.repeat(rows_per_prompt, axis=0)

    def apply(self, scores: Tensor) -> None:
        self._highest_id = scores.shape[1] - 1
        first_row = 0
        for rows in row_slices(scores):
            seen = self._table[first_row : first_row + len(rows), : self._width]
            first_row += len(rows)
            if self._penalty is None:
                rows.scatter_(1, upload(torch.from_numpy(seen), rows.device), -inf)
            else:
                penalize(rows, seen + np.arange(0, rows.numel(), rows.shape[1])[:, None], self._penalty)

    def follow(self, step: Step) -> None:
        if step.parents is not None:
            self._table = self._table[step.parents]
        if self._width == self._table.shape[1]:
            self._fill(list(self._table))
        # A finished row's padding need not be a token of the model.
        self._table[:, self._width] = [token if 0 <= token <= self._highest_id else 0 for token in step.token_ids]
        self._width += 1

    def _fill(self, rows: list[np.ndarray]) -> None:
        rows = [np.unique(row) for row in rows]
        self._width = max(map(len, rows))
        self._table = np.empty((len(rows), self._width + max(_MIN_SPARE_COLUMNS, self._width // 4)), dtype=np.int64)
        for target, row in zip(self._table, rows, strict=True):
            target[: len(row)], target[len(row) : self._width] = row, row[:1]


class _NGramIndex:
    """The n-grams of one row. It never changes, so beams that fork share it instead of copying it.

    The n-grams lie in layers, the oldest first. A new one copies only the few `recent` ones, which become a layer
    when they are enough. Layers of like size are merged, which keeps their number logarithmic.
    """

    __slots__ = ("banned", "layers", "recent", "tail")

    def __init__(self, layers: tuple[_Followers, ...], recent: _Followers, tail: tuple[int, ...]) -> None:
        self.layers = layers
        self.recent = recent
        self.tail = tail  # The row's last n - 1 tokens, or all if it has fewer.
        self.banned = recent.get(tail, ())
        for layer in layers:
            if tail in layer:
                self.banned += layer[tail]

    @classmethod
    def of_prompt(cls, prompt: list[int], size: int) -> "_NGramIndex":
        followers: dict[tuple[int, ...], set[int]] = {}
        for end in range(size - 1, len(prompt)):
            followers.setdefault(tuple(prompt[end - size + 1 : end]), set()).add(prompt[end])
        return cls(({tail: tuple(tokens) for tail, tokens in followers.items()},), {}, tuple(prompt[1 - size :]))

    def extended(self, token_id: int, size: int) -> "_NGramIndex":
        layers, recent, tail = self.layers, self.recent, self.tail
        if len(tail) < size - 1:
            return _NGramIndex(layers, recent, (*tail, token_id))
        if token_id not in self.banned:
            recent = recent.copy()
            recent[tail] = (*recent[tail], token_id) if tail in recent else (token_id,)
            if len(recent) == _MAX_RECENT_NGRAMS:
                while layers and len(layers[-1]) <= 2 * len(recent):
                    layers, recent = layers[:-1], _merged(layers[-1], recent)
                layers, recent = (*layers, recent), {}
        return _NGramIndex(layers, recent, (*tail[1:], token_id))


def _merged(older: _Followers, newer: _Followers) -> _Followers:
    return older | newer | {tail: older[tail] + newer[tail] for tail in older.keys() & newer.keys()}


class _SeenNGrams(Process):
    def __init__(self, prompts: list[list[int]], rows_per_prompt: int, size: int) -> None:
        self._size = size
        self._rows = [row for prompt in prompts for row in [_NGramIndex.of_prompt(prompt, size)] * rows_per_prompt]

    def apply(self, scores: Tensor) -> None:
        vocab_size = scores.shape[1]
        places = [
            row * vocab_size + token_id
            for row, index in enumerate(self._rows)
            for token_id in index.banned
            if 0 <= token_id < vocab_size
        ]
        if places:
            index = upload(torch.from_numpy(np.array(places, dtype=np.int64)), scores.device)
            scores.view(-1).index_fill_(0, index, -inf)

    def follow(self, step: Step) -> None:
        pairs = zip(step.inherited(self._rows), step.token_ids, strict=True)
        self._rows = [index.extended(token_id, self._size) for index, token_id in pairs]
