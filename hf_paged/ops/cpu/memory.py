"""Large tensors in mappings of their own."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20


def empty_in_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, but quicker to touch first and to read at random, and sure to go back to the system when freed."""
    count = math.prod(shape)
    num_bytes = count * dtype.itemsize
    if num_bytes < _HUGE_PAGE_BYTES // 2:
        return torch.empty(shape, dtype=dtype, device="cpu")
    try:
        # With room to start and end on a huge page. What is never touched takes no memory.
        memory = mmap.mmap(-1, num_bytes + 2 * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"no room for a tensor of {num_bytes} bytes") from error
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE_BYTES
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(tuple(shape))


class RecycledFloats:
    """Hands out the same memory again once no tensor uses it. The system would fill fresh pages with zeros first."""

    def __init__(self) -> None:
        self._memory = np.empty(0, dtype=np.float32)
        self._in_use: Callable[[], np.ndarray | None] = lambda: None

    def empty(self, shape: Sequence[int]) -> Tensor:
        count = math.prod(shape)
        if count > self._memory.size or self._in_use() is not None:
            self._memory = empty_in_huge_pages((count,), torch.float32).numpy()
        view = self._memory[:count].reshape(shape)
        self._in_use = weakref.ref(view)  # The tensor's storage holds the view, for as long as anything shares it.
        return torch.from_numpy(view)
