"""Large tensors in mappings of their own."""

import contextlib
import math
import mmap
from collections.abc import Sequence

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
