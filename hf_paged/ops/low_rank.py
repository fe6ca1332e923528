"""Applying LoRA adapters one operation at a time. This defines what they mean, for every backend."""

from collections.abc import Callable

from torch import Tensor

from hf_paged.ops.checks import is_plain_weight, without_autocast
from hf_paged.ops.operands import AdapterBatch, Linear, LowRank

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


def is_plain_term(term: LowRank, linear: Linear) -> bool:
    """Whether its tensors are contiguous, fit the linear, and have one dtype, which need not be the linear's."""
    (out_features, in_features), a, b = linear.weight.shape, term.a.weight, term.b.weight
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and term.a.bias is None
        and is_plain_weight(a, a, (len(a), in_features))
        and is_plain_weight(b, a, (out_features, len(a)))
        and is_plain_weight(term.b.bias, a, (out_features,))
    )
