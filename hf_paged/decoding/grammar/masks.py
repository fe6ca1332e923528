"""Token masks, which have a bit for each token, and applying those of many rows at once."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from math import inf

import numpy as np
import torch
from torch import Tensor

from hf_paged.decoding.slices import rows_per_slice
from hf_paged.ops.transfer import upload


def allows(mask: bytes, token_id: int) -> bool:
    return 0 <= token_id < 8 * len(mask) and bool(mask[token_id >> 3] >> (token_id & 7) & 1)


def apply_masks(scores: Tensor, masks: Sequence[bytes | None]) -> None:
    """Ban in each row of `scores` what its mask forbids."""
    if not any(masks):
        return
    if scores.is_cpu and scores.dtype == torch.float32:
        _apply_by_index(scores.detach().numpy(), masks)
    else:
        _apply_as_bits(scores, masks)


def _apply_by_index(scores: np.ndarray, masks: Sequence[bytes | None]) -> None:
    """A mask allows few tokens or bans few, and many rows have the same. So listing those few beats a pass over all."""
    rows_by_mask: dict[bytes, list[np.ndarray]] = {}
    for row, mask in zip(scores, masks, strict=True):
        if mask:
            rows_by_mask.setdefault(mask, []).append(row)
    for mask, rows in rows_by_mask.items():
        is_allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=scores.shape[1], bitorder="little").view(bool)
        allows_few = 2 * np.count_nonzero(is_allowed) < len(is_allowed)
        few = np.flatnonzero(is_allowed if allows_few else ~is_allowed)
        for row in rows:
            if allows_few:
                kept = row[few]
                row.fill(-inf)
                row[few] = kept
            else:
                row[few] = -inf


def _apply_as_bits(scores: Tensor, masks: Sequence[bytes | None]) -> None:
    """The masks reach the device in one copy, and are unpacked there."""
    vocab_size = scores.shape[1]
    width = -(-vocab_size // 8)
    joined = bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks if mask)
    packed = upload(torch.frombuffer(joined, dtype=torch.uint8).view(-1, width), scores.device)
    table, size, row, num_done = _ceilings(scores.device, scores.dtype), rows_per_slice(scores), 0, 0
    for is_masked, run in groupby(masks, bool):
        num_rows = len(list(run))
        for rows in scores[row : row + num_rows].split(size) if is_masked else ():
            ceilings = table.index_select(0, packed[num_done : num_done + len(rows)].flatten().int())
            rows.clamp_(max=ceilings.view(len(rows), -1)[:, :vocab_size])
            num_done += len(rows)
        row += num_rows


@cache
def _ceilings(device: torch.device, dtype: torch.dtype) -> Tensor:
    """For each value of a mask's byte, the highest score that its eight tokens may have."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy(np.where(bits, inf, -inf)).to(device, dtype)
