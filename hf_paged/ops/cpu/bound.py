"""A kernel whose weights have been checked, as a call that spends as little time as it can in Python."""

from collections.abc import Callable

import torch
from torch import Tensor, empty_like, get_num_threads, is_autocast_enabled, is_grad_enabled

from hf_paged.ops.cpu.weights import aliased

# (input address, number of rows, output address, number of threads)
Kernel = Callable[[int, int, int, int], None]


def bind(
    kernel: Kernel, module: object, dtype: torch.dtype, in_features: int, out_features: int, max_rows: float,
    unbound: Callable[[Tensor], Tensor], new_output: Callable[[list[int]], Tensor] | None = None,
) -> Callable[[Tensor], Tensor]:  # fmt: skip
    """`kernel` reads the weights of `module`. It gets contiguous inputs up to `max_rows`, and `unbound` all others."""
    is_square = in_features == out_features

    def call(hidden: Tensor) -> Tensor:
        if type(hidden) is Tensor and hidden.dtype is dtype and hidden.is_cpu and hidden.is_contiguous():
            shape, address, num_rows = [*hidden.shape], hidden.data_ptr(), hidden.numel() // in_features
            if (
                address
                and 0 < num_rows <= max_rows
                and shape
                and shape[-1] == in_features
                and not (hidden.requires_grad and is_grad_enabled())
                and not is_autocast_enabled("cpu")
            ):
                shape[-1] = out_features
                if new_output:
                    output = new_output(shape)
                else:
                    output = empty_like(hidden) if is_square else hidden.new_empty(*shape)
                kernel(address, num_rows, output.data_ptr(), get_num_threads())
                return output
        return unbound(hidden)

    vars(call)["weights"] = aliased(module)
    return call
