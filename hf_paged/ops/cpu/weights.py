"""Which described modules the kernels can read where they lie, and how to keep their memory alive.

`like` is a tensor with the device and dtype that all the weights must have.
"""

from typing import Any

from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cpu.structs import MAX_PROJECTIONS, bits, is_transposed
from hf_paged.ops.operands import DTYPES, MLP, Experts, Layer, Linear, SelfAttention
from hf_paged.ops.quantized import QuantizedWeight, Weight


def like_of(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.codes.new_empty(0, dtype=weight.dtype)


def is_native(like: Tensor) -> bool:
    return like.is_cpu and like.dtype in DTYPES


def can_read_linear(linear: Linear, like: Tensor, num_dims: int = 2) -> bool:
    weight, shape = linear.weight, linear.weight.shape
    if len(shape) != num_dims or 0 in shape:
        return False
    if isinstance(weight, Tensor):
        return checks.is_plain_linear(linear, like, *shape)
    return checks.is_plain_quantized(linear, like, *shape) and (
        weight.zeros is None or weight.zeros.stride()[:-1] == weight.scales.stride()[:-1]
    )


def can_read_mlp(mlp: MLP, like: Tensor, num_dims: int = 2) -> bool:
    gate, up, down, _ = mlp
    if not (can_read_linear(up, like, num_dims) and can_read_linear(down, like, num_dims)):
        return False
    if down.weight.shape[:-2] + down.weight.shape[-1:] != up.weight.shape[:-1]:
        return False
    # Only a quantized `up` is cut into the whole groups that a quantized `down` needs.
    if bits(down.weight) and not bits(up.weight):
        return False
    # One task computes the same features of the gate and of `up`, and each layout is cut up differently.
    return gate is None or (
        can_read_linear(gate, like, num_dims)
        and gate.weight.shape == up.weight.shape
        and (is_transposed(gate.weight), bits(gate.weight)) == (is_transposed(up.weight), bits(up.weight))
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
        and len({bits(part.weight) for part in attention.projections} - {0}) <= 1  # They share their rounded input.
        and can_read_linear(attention.output, like)
        and attention.output.weight.shape[0] == width
    )


def _can_read_experts(experts: Experts, like: Tensor) -> bool:
    if not can_read_mlp(experts.mlps, like, num_dims=3):
        return False
    num_experts, _, width = experts.mlps.up.weight.shape
    router = experts.router
    return (
        can_read_linear(router, like)
        and router.weight.shape == (num_experts, width)
        and 1 <= experts.top_k <= num_experts
    )
