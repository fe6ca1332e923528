"""Working through a step's logits a few rows at a time, so that the temporaries stay smaller than the logits."""

from torch import Tensor

# The hungriest pass, top-p with a sort, holds about ten times its slice.
_NUM_SLICES = 16
# Smaller slices would save little memory and cost time, above all in a GPU's kernel launches.
_MIN_CPU_ELEMENTS, _MIN_GPU_ELEMENTS = 1 << 19, 1 << 21


def rows_per_slice(logits: Tensor) -> int:
    num_rows, vocab_size = logits.shape
    min_elements = _MIN_CPU_ELEMENTS if logits.is_cpu else _MIN_GPU_ELEMENTS
    return max(1, num_rows // _NUM_SLICES, min_elements // vocab_size)


def row_slices(logits: Tensor) -> tuple[Tensor, ...]:
    """Views of consecutive rows, which together are all of `logits`."""
    size = rows_per_slice(logits)
    return (logits,) if size >= logits.shape[0] else logits.split(size)
