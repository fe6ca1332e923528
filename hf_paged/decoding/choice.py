"""From a step's logits to its tokens, for all rows at once, whatever their settings."""

from itertools import repeat
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_paged.decoding.device_choice import choose_on_card
from hf_paged.decoding.grammar.masks import apply_masks
from hf_paged.decoding.largest import kth_largest, largest
from hf_paged.decoding.repetition import penalize
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.decoding.slices import row_slices, rows_per_slice
from hf_paged.decoding.token_query import Candidates as Candidates
from hf_paged.decoding.token_query import TokenQuery as TokenQuery
from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.interface import Ops, TopK
from hf_paged.ops.transfer import upload

# Up to this top-k, a row is sampled among its best candidates and the rest of the vocabulary is never touched again.
_MAX_NARROW_TOP_K = 256
# Unless a CPU has many rows, and they are so short that picking the candidates costs more than passing over them.
_MANY_ROWS, _MIN_TOKENS_PER_CANDIDATE = 64, 32
# Stock's top-k keeps every token that ties with the k-th. A longer tie than this takes the wide path.
_TIE_MARGIN = 8


def choose(ops: Ops, logits: Tensor, queries: list[TokenQuery]) -> list[Candidates]:
    """Answer one query for each row of float32 `logits`, which it overwrites. The answers leave the device together."""
    if isinstance(ops, CudaOps) and any(query.num_candidates for query in queries):
        return choose_on_card(ops, logits, queries)
    _penalize_and_ban(logits, queries)
    vocab_size = logits.shape[1]
    max_narrow = _MAX_NARROW_TOP_K
    if logits.is_cpu and len(queries) >= _MANY_ROWS:
        max_narrow = min(max_narrow, vocab_size // _MIN_TOKENS_PER_CANDIDATE)
    narrow, wide, num_listed, num_best, normalized = [], [], 0, 0, False
    for row, query in enumerate(queries):
        if query.sampling is None:
            if query.num_candidates > num_listed:
                num_listed = query.num_candidates
            normalized |= query.normalized
        elif 0 < (top_k := query.sampling.top_k) <= max_narrow:
            narrow.append(row)
            if top_k + _TIE_MARGIN > num_best:
                num_best = top_k + _TIE_MARGIN
        else:
            wide.append(row)
    num_listed, num_best = min(num_listed, vocab_size), min(max(num_best, num_listed), vocab_size)

    parts: dict[str, Tensor] = {}
    if num_best:
        best = _top_k(ops, logits, num_best, normalized)
        if num_listed:
            listed = best[:2] if num_listed == num_best else (x[:, :num_listed] for x in best[:2])
            parts["scores"], parts["token_ids"] = listed
            if best.logsumexp is not None:
                parts["logsumexps"] = best.logsumexp
        if narrow:
            parts["narrow"] = _draw_narrow(best.values, best.token_ids, _Draws(narrow, queries, logits), vocab_size)
    if wide:
        parts["wide"] = _draw_in_slices(logits, wide, queries)
    answers = _on_host(parts)

    picks = [Candidates([], [], 0.0)] * len(queries)
    if num_listed:
        picks = list(map(Candidates, answers["token_ids"], answers["scores"], answers.get("logsumexps", repeat(0.0))))
    tied = []
    for row, (token_id, logprob) in zip(
        narrow + wide, answers.get("narrow", []) + answers.get("wide", []), strict=True
    ):
        if token_id < 0:
            tied.append(row)
        picks[row] = Candidates((int(token_id),), (logprob,), 0.0)
    if tied:
        for row, (token_id, logprob) in zip(tied, _draw_in_slices(logits, tied, queries).tolist(), strict=True):
            picks[row] = Candidates((int(token_id),), (logprob,), 0.0)
    return picks


def _on_host(parts: dict[str, Tensor]) -> dict[str, Any]:
    """As lists. They leave another device in one transfer, as float32, which holds any token id exactly."""
    if not all(part.is_cpu for part in parts.values()):
        together = torch.cat([part.flatten().float() for part in parts.values()]).cpu()
        pieces = zip(parts.items(), together.split([part.numel() for part in parts.values()]), strict=True)
        parts = {name: piece.view(part.shape).to(part.dtype) for (name, part), piece in pieces}
    return {name: part.tolist() for name, part in parts.items()}


def _top_k(ops: Ops, logits: Tensor, k: int, with_logsumexp: bool) -> TopK:
    # Torch's logsumexp makes a copy of its input. The CPU kernel makes none, and shares the rows among its threads.
    if not with_logsumexp or ops.name.startswith("cpu"):
        return ops.top_k(logits, k, with_logsumexp)
    values, token_ids, _ = ops.top_k(logits, k, False)
    return TopK(values, token_ids, torch.cat([rows.logsumexp(1) for rows in row_slices(logits)]))


def _penalize_and_ban(logits: Tensor, queries: list[TokenQuery]) -> None:
    vocab_size = logits.shape[1]
    listed: dict[float, list[np.ndarray]] = {}
    for row, query in enumerate(queries):
        if query.penalized:
            places = np.frombuffer(query.penalized, dtype=np.int64) + row * vocab_size
            listed.setdefault(query.repetition_penalty, []).append(places)
    for penalty, rows in listed.items():
        penalize(logits, np.concatenate(rows), penalty)
    if counting := [(row, query) for row, query in enumerate(queries) if query.counted]:
        _penalize_counts(logits, counting)
    if banned := [row * vocab_size + token_id for row, query in enumerate(queries) for token_id in query.banned]:
        logits.view(-1).index_fill_(0, upload(torch.tensor(banned, device="cpu"), logits.device), -inf)
    apply_masks(logits, [query.mask for query in queries])


def _penalize_counts(logits: Tensor, rows: list[tuple[int, TokenQuery]]) -> None:
    places = [np.array(query.counted, dtype=np.int64) + row * logits.shape[1] for row, query in rows]
    losses = [np.array(query.counts) * query.frequency_penalty + query.presence_penalty for _, query in rows]
    index, loss = torch.from_numpy(np.concatenate(places)), torch.from_numpy(np.concatenate(losses)).float()
    logits.view(-1).index_add_(0, upload(index, logits.device), upload(loss, logits.device), alpha=-1)


class _Draws:
    """The settings of some sampled rows, as `[rows, 1]` columns."""

    def __init__(self, rows: list[int], queries: list[TokenQuery], logits: Tensor) -> None:
        vocab_size = logits.shape[1]
        # A request's rows share one object, and a request may have thousands.
        shared = {id(queries[row].sampling): queries[row].sampling for row in rows}
        settings = [params or SamplingParams() for params in shared.values()]
        self.max_top_k = max(params.top_k if params.top_k < vocab_size else 0 for params in settings)
        self.has_one_top_k = all(params.top_k == self.max_top_k for params in settings)
        self.has_top_p = any(params.top_p < 1 for params in settings)
        self.has_min_p = any(params.min_p for params in settings)
        distinct = [
            (0, params.temperature, min(params.top_k or vocab_size, vocab_size), params.top_p, params.min_p, 0)
            for params in settings
        ]
        places = {key: place for place, key in enumerate(shared)}
        table = np.array(distinct, dtype=np.float32 if logits.is_mps else np.float64)
        table = table.take([places[id(queries[row].sampling)] for row in rows], axis=0)
        table[:, 0], table[:, -1] = rows, [queries[row].uniform for row in rows]
        columns = upload(torch.from_numpy(table), logits.device).split(1, dim=1)
        self.rows, self.temperature, self.top_k = columns[0].long().squeeze(1), columns[1].float(), columns[2].long()
        self.top_p, self.min_p, self.uniform = columns[3:]


def _draw_narrow(values: Tensor, token_ids: Tensor, draws: _Draws, vocab_size: int) -> Tensor:
    """`[rows, 2]` of token id and log-probability. The id is -1 where a tie runs past the candidates."""
    best, token_ids = values[draws.rows] / draws.temperature, token_ids[draws.rows]
    floor = best.gather(1, draws.top_k - 1)
    is_cut_short = (best[:, -1:] >= floor) & (floor > -inf) & (best.shape[1] < vocab_size)
    best = best.masked_fill(best < floor, -inf)
    # In the order of their ids, the same random number gives the same token as on the wide path, and rounding that
    # swaps two near-equal candidates does not change it.
    token_ids, order = token_ids.sort(dim=1)
    scores = best.gather(1, order)
    if draws.has_top_p:
        _keep_best(scores, best, _nucleus_size(best, best.logsumexp(1, keepdim=True), draws), draws)
    place, logprob = _draw(scores, draws)
    return torch.cat((token_ids.gather(1, place).masked_fill(is_cut_short, -1).float(), logprob), dim=1)


def _draw_in_slices(logits: Tensor, rows: list[int], queries: list[TokenQuery]) -> Tensor:
    size = rows_per_slice(logits)
    slices = (_Draws(rows[start : start + size], queries, logits) for start in range(0, len(rows), size))
    return torch.cat([_draw_wide(logits, draws) for draws in slices])


def _draw_wide(logits: Tensor, draws: _Draws) -> Tensor:
    scores, vocab_size = logits.index_select(0, draws.rows).div_(draws.temperature), logits.shape[1]
    if draws.max_top_k and draws.has_one_top_k:
        keep_top_k(scores, draws.max_top_k)
    elif draws.max_top_k:
        floor = largest(scores, draws.max_top_k).gather(1, draws.top_k.clamp(max=draws.max_top_k) - 1)
        scores.masked_fill_((scores < floor) & (draws.top_k < vocab_size), -inf)
    if draws.has_top_p:
        logsumexp = scores.logsumexp(1, keepdim=True)
        # A nucleus is usually small, and sorting is slow on a CPU. On a GPU, looking would cost more than sorting.
        for num_best in (256, 4096, vocab_size) if scores.is_cpu else (vocab_size,):
            best = largest(scores, min(num_best, vocab_size))
            size = _nucleus_size(best, logsumexp, draws)
            if num_best >= vocab_size or ((size <= num_best) | (draws.top_p >= 1)).all():
                break
        _keep_best(scores, best, size, draws)
    token_id, logprob = _draw(scores, draws)
    return torch.cat((token_id.float(), logprob), dim=1)


def keep_top_k(scores: Tensor, k: int) -> None:
    """Ban all but each row's best `k`, and those that tie with the last of them."""
    if k < scores.shape[1]:
        for rows in row_slices(scores):
            rows.masked_fill_(rows < kth_largest(rows, k), -inf)


def _nucleus_size(best: Tensor, logsumexp: Tensor, draws: _Draws) -> Tensor:
    """How many tokens top-p keeps, given each row's best in order: one more than those if they do not suffice."""
    mass = (best - logsumexp).exp_().cumsum(1, dtype=draws.top_p.dtype)
    return (mass < draws.top_p).sum(1, keepdim=True) + 1


def _keep_best(scores: Tensor, best: Tensor, size: Tensor, draws: _Draws) -> None:
    """Apply top-p. Like stock's, it cuts through a tie, which 16-bit logits often have; the lowest ids go."""
    floor = best.gather(1, size.clamp(max=best.shape[1]) - 1).masked_fill(draws.top_p >= 1, -inf)
    is_cut = scores < floor
    surplus = scores.shape[1] - is_cut.sum(1, keepdim=True) - size
    if not scores.is_cpu or (surplus > 0).any():
        is_tied = scores == floor
        is_cut |= is_tied & (is_tied.cumsum(1, dtype=torch.int32) <= surplus)
    scores.masked_fill_(is_cut, -inf)


def _draw(scores: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """Apply min-p and invert each row's distribution at its random number. A row with no distribution gives NaN."""
    shifted = scores.sub_(scores.amax(1, keepdim=True))
    weights = shifted.exp()
    if draws.has_min_p:
        weights.masked_fill_(weights < draws.min_p.float(), 0)
    mass = weights.cumsum(1, dtype=draws.uniform.dtype)
    total = mass[:, -1:]
    # Rounding must not carry the target to the total, past the last token that has any weight.
    target = draws.uniform.clamp(max=1 - torch.finfo(mass.dtype).eps) * total
    place = torch.searchsorted(mass, target, right=True).clamp_(max=scores.shape[1] - 1)
    return place, shifted.gather(1, place) - total.log().float()
