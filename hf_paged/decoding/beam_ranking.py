"""The best continuations of one prompt's beams, found with tensors in time linear in the number of beams."""

from math import inf, isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_paged.decoding.largest import largest_with_places
from hf_paged.decoding.slices import row_slices
from hf_paged.ops.transfer import upload

# Up to this many scores, one selection among them all is the quickest.
_MAX_DIRECT_SCORES = 1 << 13
_VECTOR_WIDTH = 64  # Torch takes the maxima of this many columns at once.


class Ranking(NamedTuple):
    """Candidates, each a beam with one more token, best first. They are columns, since there may be thousands."""

    totals: list[float]
    rows: list[int]  # Of the beams that they continue.
    token_ids: list[int]
    logprobs: list[float]


def rank(
    scores: Tensor,
    totals: list[float],
    first_row: int,
    count: int,
    generator: torch.Generator | None = None,
    keeps_draw_order: bool = False,
) -> Ranking:
    """The best `count` by a beam's total plus a token's score. With a generator they are instead drawn without
    replacement."""
    # A filler beam's total is so low that float32 could not tell its tokens apart.
    beam_totals = np.array(totals, dtype=np.float32 if scores.is_mps else np.float64)
    offsets = upload(torch.from_numpy(beam_totals), scores.device)
    best = _best(scores, offsets, count) if generator is None else _best_with_noise(scores, offsets, count, generator)
    keys, places, logprobs = _on_host(*best, scores.take(best[1]))
    logprobs[keys == -inf] = -inf  # Its place may be one that `_best` has masked.
    rows, token_ids = np.divmod(places, scores.shape[1])
    sums = beam_totals[rows] + logprobs
    order = np.lexsort((places, -keys) if generator is None or keeps_draw_order else (places, -keys, -sums))
    return Ranking(*(column[order].tolist() for column in (sums, rows + first_row, token_ids, logprobs)))


def _on_host(keys: Tensor, places: Tensor, logprobs: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """They leave a card in one transfer, as float64, which holds each of them exactly."""
    if keys.is_cuda:
        together = torch.stack((keys.double(), places.double(), logprobs.double())).cpu()
        keys, places, logprobs = together[0], together[1].long(), together[2]
    return keys.cpu().numpy(), places.cpu().numpy(), logprobs.cpu().numpy()


def _best_with_noise(scores: Tensor, offsets: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """With Gumbel noise added, the best scores are a draw without replacement."""
    found, start = [], 0
    # A CPU's generator gives the same numbers in slices as at once. A GPU's does not, and a seed must keep its tokens.
    for rows in row_slices(scores) if scores.is_cpu else (scores,):
        noisy = torch.empty_like(rows).exponential_(generator=generator).clamp_(min=1e-30).log_()
        torch.sub(rows, noisy, out=noisy)
        if rows is scores:
            return _best(noisy, offsets, count)
        keys, places = _best(noisy, offsets[start : start + len(rows)], count)
        found.append((keys, places + start * scores.shape[1]))
        start += len(rows)
    keys, places = map(torch.cat, zip(*found, strict=True))
    keys, order = largest_with_places(keys, min(count, len(keys)))
    return keys, places[order]


def _best(scores: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest sums of a score and its row's offset, in any order, and their places in the flattened `scores`."""
    vocab_size, count = scores.shape[1], min(count, scores.numel())
    if scores.numel() <= max(_MAX_DIRECT_SCORES, 64 * count):
        return largest_with_places(scores + offsets[:, None], count)
    # Selecting is slow and hungry, and a maximum is neither. So fold each row into columns: the best `count` scores all
    # lie in the `count` columns with the highest maxima.
    width = vocab_size // isqrt(scores.numel() // count)
    width = min((width // _VECTOR_WIDTH + 1) * _VECTOR_WIDTH, vocab_size)
    maxima = scores.unfold(1, width, width).amax(1)
    if leftover := vocab_size % width:
        maxima[:, :leftover] = torch.maximum(maxima[:, :leftover], scores[:, -leftover:])
    _, columns = largest_with_places(maxima + offsets[:, None], min(count, maxima.numel()))
    rows, tops = columns // width, columns % width
    places = (rows * vocab_size + tops)[:, None] + torch.arange(0, vocab_size, width, device=scores.device)
    places.clamp_(max=scores.numel() - 1)
    sums = scores.reshape(-1).index_select(0, places.view(-1)).view_as(places) + offsets[rows, None]
    if leftover:  # The last fold does not reach all columns.
        sums[:, -1].masked_fill_(tops >= leftover, -inf)
    keys, order = largest_with_places(sums, count)
    return keys, places.take(order)
