"""Finding each row's largest values. On a CPU, NumPy selects and sorts with vector code, and torch does not.

NaN counts as the largest, as in `torch.topk`.
"""

import numpy as np
import torch
from torch import Tensor


def kth_largest(scores: Tensor, k: int) -> Tensor:
    """A column with each row's `k`-th largest."""
    if not scores.is_cpu:
        return scores.topk(k).values[:, -1:]
    return torch.from_numpy(np.partition(scores.numpy(), -k, axis=1)[:, -k, None].copy())


def largest(scores: Tensor, k: int) -> Tensor:
    """Each row's `k` largest, in falling order."""
    if not scores.is_cpu:
        return scores.topk(k).values
    values = scores.numpy()
    if k < scores.shape[1]:
        values = np.partition(values, -k, axis=1)[:, -k:]
    return torch.from_numpy(np.sort(values, axis=1)).flip(1)


def largest_with_places(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest of all, in any order, and their places in the flattened `values`."""
    flat = values.reshape(-1)
    if not flat.is_cpu:
        best = flat.topk(k, sorted=False)
        return best.values, best.indices
    places = torch.from_numpy(np.argpartition(flat.numpy(), -k)[-k:].copy())
    return flat.index_select(0, places), places
