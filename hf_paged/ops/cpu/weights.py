"""Which described modules the kernels can read where they lie, and how to keep their memory alive.

`like` is a tensor with the device and dtype that all the weights must have.
"""

from typing import Any

from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cpu.structs import MAX_PROJECTIONS, is_transposed
from hf_paged.ops.operands import DTYPES, MLP, Experts, Layer, Linear, SelfAttention
from hf_paged.ops.quantized import QuantizedWeight


def is_native(like: Tensor) -> bool:
    return isinstance(like, Tensor) and like.is_cpu and like.dtype in DTYPES


def can_read_linear(linear: Linear, like: Tensor, num_dims: int = 2) -> bool:
    shape = linear.weight.shape
    return len(shape) == num_dims and 0 not in shape and checks.is_plain_linear(linear, like, *shape)


def can_read_mlp(mlp: MLP, like: Tensor, num_dims: int = 2) -> bool:
    gate, up, down, _ = mlp
    if not (can_read_linear(up, like, num_dims) and can_read_linear(down, like, num_dims)):
        return False
    if down.weight.shape[:-2] + down.weight.shape[-1:] != up.weight.shape[:-1]:
        return False
    # One task computes the same features of the gate and of `up`, and the two layouts are cut up differently.
    return gate is None or (
        checks.is_plain_linear(gate, like, *up.weight.shape) and is_transposed(gate.weight) == is_transposed(up.weight)
    )


def can_read_layer(layer: Layer, like: Tensor, width: int) -> bool:
    """All but the sizes that depend on the cache's heads."""
    norms = (*layer.attention_norms, *layer.mlp_norms)
    mlp = layer.mlp.mlps if isinstance(layer.mlp, Experts) else layer.mlp
    return (
        layer.all_reduce is None
        and all(norm is None or checks.is_plain_norm(norm, like, width) for norm in norms)
        and _can_read_attention(layer.attention, like, width)
        and (_can_read_experts(layer.mlp, like) if isinstance(layer.mlp, Experts) else can_read_mlp(mlp, like))
        and mlp.up.weight.shape[-1] == mlp.down.weight.shape[-2] == width
    )


def aliased(description: Any) -> Any:
    """The same nested tuples, with a new tensor on the memory of each.

    Whoever keeps addresses must hold these and not the parameters: assigning to a parameter's `data` frees its memory.
    """
    if isinstance(description, Tensor | QuantizedWeight):
        return description.detach()
    if not isinstance(description, tuple | list):
        return description
    return getattr(description, "_make", tuple)(map(aliased, description))


def _can_read_attention(attention: SelfAttention, like: Tensor, width: int) -> bool:
    return (
        1 <= len(attention.projections) <= MAX_PROJECTIONS
        and all(can_read_linear(part, like) and part.weight.shape[1] == width for part in attention.projections)
        and can_read_linear(attention.output, like)
        and attention.output.weight.shape[0] == width
    )


def _can_read_experts(experts: Experts, like: Tensor) -> bool:
    if not can_read_mlp(experts.mlps, like, num_dims=3):
        return False
    num_experts, _, width = experts.mlps.up.weight.shape
    return checks.is_plain_linear(experts.router, like, num_experts, width) and 1 <= experts.top_k <= num_experts
