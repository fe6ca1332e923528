"""Telling a lack of memory from other errors."""

import torch

# Only torch's own CUDA allocator has an exception for it. These are in the messages of its CPU allocator, of cuBLAS
# and cuDNN, and of CUDA itself, which a launch, a graph or pinned memory can meet.
_SIGNS = ("DefaultCPUAllocator", "_STATUS_ALLOC_FAILED", ": out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    is_reported = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_reported or isinstance(error, torch.OutOfMemoryError | MemoryError)
