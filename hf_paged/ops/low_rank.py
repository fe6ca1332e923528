"""Applying LoRA adapters one operation at a time. This defines what they mean, for every backend."""

from collections.abc import Callable

from torch import Tensor

from hf_paged.ops.checks import without_autocast
from hf_paged.ops.operands import AdapterBatch, Linear

Multiply = Callable[[Tensor, Linear], Tensor]


def add_adapters(multiply: Multiply, output: Tensor, hidden: Tensor, linear: Linear, batch: AdapterBatch) -> Tensor:
    """Adds each row's own adapter to `output`, the plain product of the `[rows, features]` in `hidden`, in place."""
    if not linear.adapters:
        return output
    with without_autocast(hidden.device):  # It would copy the adapters' weights into its own dtype.
        for index, name in enumerate(batch.names):
            if not (terms := linear.adapters.get(name)):
                continue
            rows = batch.rows_of(index, hidden.device)
            inputs, total = (hidden, output) if rows is None else (hidden[rows], output[rows])
            for a, b, scale in terms if len(inputs) else ():
                total = total + multiply(multiply(inputs.to(a.weight.dtype), a), b) * scale
            output[slice(None) if rows is None else rows] = total.to(output.dtype)
    return output
