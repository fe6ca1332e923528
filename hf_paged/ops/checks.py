"""What a native backend checks before a pointer crosses. Nothing here reads a tensor's values."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from hf_paged.ops.operands import DTYPES, AttentionBatch, AttentionParams, KVBlocks, Linear, Norm, Rope, StateBatch
from hf_paged.ops.quantized import GROUP_COLUMNS, QuantizedWeight

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def unsupported_cache(
    dtype: torch.dtype, key_dim: int, value_dim: int, block_size: int, max_head_dim: int
) -> str | None:
    """Why the native kernels cannot serve such a layer of a cache, or None if they can."""
    if dtype not in DTYPES:
        return f"the kernels take float32, bfloat16 or float16, not {dtype}"
    for head_dim in (key_dim, value_dim):
        if head_dim % 8 or not 8 <= head_dim <= max_head_dim:
            return f"the head size must be a multiple of 8 up to {max_head_dim}, not {head_dim}"
    if block_size & (block_size - 1) or not 1 <= block_size <= 256:
        return f"the block size must be a power of two up to 256, not {block_size}"
    return None


def check_tensor(
    name: str, tensor: Tensor, device: torch.device, dtype: torch.dtype, shape: Sequence[int | None],
    contiguous: bool = True,
) -> None:  # fmt: skip
    """Raise ValueError unless the tensor is as described. None in `shape` stands for any size."""
    if tensor.device != device or tensor.dtype != dtype:
        raise ValueError(f"{name} must be {dtype} on {device}, not {tensor.dtype} on {tensor.device}")
    sizes = tensor.shape
    if len(sizes) != len(shape) or any(want not in (None, size) for want, size in zip(shape, sizes, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(sizes)}")
    if contiguous and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"{name} has no memory of its own: it is a {type(tensor).__name__}")


def check_layer(blocks: KVBlocks, layer: int, device_type: str, max_head_dim: int) -> None:
    cache, dtype = blocks.layers[layer], blocks.dtype_of(layer)
    if cache.device.type != device_type:
        raise ValueError(f"the cache must be on {device_type}, not on {cache.device}")
    check_tensor("the cache", cache, cache.device, torch.int8 if cache.dtype == torch.int8 else dtype, (None,) * 4)
    _, num_kv_heads, block_size, _ = cache.shape
    if not num_kv_heads:
        raise ValueError("the cache has no heads")
    if reason := unsupported_cache(dtype, blocks.key_dims[layer], blocks.value_dim(layer), block_size, max_head_dim):
        raise ValueError(reason)


def check_layer_query(query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch) -> None:
    cache, shape = blocks.layers[layer], (batch.slots.shape[0], None, blocks.key_dims[layer])
    check_tensor("query", query, cache.device, blocks.dtype_of(layer), shape, contiguous=False)
    if not query.shape[1] or query.shape[1] % cache.shape[1]:
        raise ValueError(f"{query.shape[1]} query heads do not divide among {cache.shape[1]} key heads")


def check_layer_key_value(key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch) -> None:
    cache, dtype = blocks.layers[layer], blocks.dtype_of(layer)
    heads = batch.slots.shape[0], cache.shape[1]
    check_tensor("key", key, cache.device, dtype, (*heads, blocks.key_dims[layer]), contiguous=False)
    check_tensor("value", value, cache.device, dtype, (*heads, blocks.value_dim(layer)), contiguous=False)


def check_batch(batch: AttentionBatch, device: torch.device) -> None:
    for name in ("slots", "context_lens", "block_tables"):
        check_tensor(name, getattr(batch, name), device, torch.int32, (None,))
    num_seqs = batch.context_lens.shape[0]
    check_tensor("query_starts", batch.query_starts, device, torch.int32, (num_seqs + 1,))
    check_tensor("table_starts", batch.table_starts, device, torch.int32, (num_seqs,))


def checked_rope(rope: Rope, cache: Tensor, key_dim: int, batch: AttentionBatch) -> Rope:
    """The same rotation, contiguous."""
    rope = Rope(rope.cos.contiguous(), rope.sin.contiguous())
    check_tensor("rope.cos", rope.cos, cache.device, torch.float32, (batch.slots.shape[0], None))
    check_tensor("rope.sin", rope.sin, cache.device, torch.float32, rope.cos.shape)
    if 2 * rope.cos.shape[1] > key_dim:
        raise ValueError(f"rope.cos must have at most {key_dim // 2} angles a token, not {rope.cos.shape[1]}")
    return rope


def check_params(params: AttentionParams, num_heads: int, device: torch.device) -> None:
    for name in ("window", "chunk", "soft_cap"):
        if not 0 <= getattr(params, name) < 2**31:
            raise ValueError(f"{name} must be at least 0 and below 2**31, not {getattr(params, name)}")
    for name in ("sinks", "alibi_slopes"):
        if (per_head := getattr(params, name)) is not None:
            check_tensor(name, per_head, device, torch.float32, (num_heads,))


def check_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, batch: StateBatch
) -> None:
    """The arguments of `Ops.gated_delta_rule`, with the three activations in one dtype."""
    device = states.device
    check_tensor("states", states, device, torch.float32, (None, None, None, None))
    _, num_heads, key_dim, value_dim = states.shape
    check_tensor("value", value, device, value.dtype, (None, num_heads, value_dim), contiguous=False)
    check_tensor("query", query, device, value.dtype, (len(value), None, key_dim), contiguous=False)
    check_tensor("key", key, device, value.dtype, query.shape, contiguous=False)
    if not key.shape[1] or num_heads % key.shape[1]:
        raise ValueError(f"{num_heads} value heads do not divide among {key.shape[1]} key heads")
    check_tensor("log_decay", log_decay, device, torch.float32, value.shape[:2], contiguous=False)
    check_tensor("beta", beta, device, torch.float32, value.shape[:2], contiguous=False)
    check_tensor("slots", batch.slots, device, torch.int32, (None,))
    check_tensor("query_starts", batch.query_starts, device, torch.int32, (len(batch.slots) + 1,))


def as_rows(tensor: Tensor, width: int) -> Tensor:
    """The tensor as `[rows, width]` with each row dense: a view if there is one, else a copy."""
    rows = tensor.reshape(-1, width)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def is_plain_activation(tensor: Tensor, device_type: str) -> bool:
    """Whether a kernel may stand in for torch on this input: it is ordinary memory, and wants no gradient."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.device.type == device_type
        and tensor.dtype in DTYPES
        and tensor.layout == torch.strided
        and tensor.dim() > 0
        and tensor.numel() > 0
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def is_cast_by_autocast(tensor: Tensor) -> bool:
    """Whether torch would now multiply it in another dtype than its own."""
    kind = tensor.device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != tensor.dtype


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def is_alike(tensor: Tensor, like: Tensor) -> bool:
    """Whether `tensor` is a plain activation of the same device, dtype and shape."""
    same = tensor.device == like.device and tensor.dtype == like.dtype and tensor.shape == like.shape
    return same and is_plain_activation(tensor, like.device.type)


def is_plain_weight(weight: Tensor | None, like: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `weight` is absent, or contiguous ordinary memory of this shape with the device and dtype of `like`."""
    return weight is None or (_is_ordinary(weight, like, shape) and weight.is_contiguous())


def is_plain_norm(norm: Norm, like: Tensor, width: int) -> bool:
    return is_plain_weight(norm.weight, like, (width,)) and is_plain_weight(norm.bias, like, (width,))


def is_plain_linear(linear: Linear, like: Tensor, *shape: int) -> bool:
    """Whether the weight has this shape and one of its last two dimensions is dense, as the bias's last one is."""
    weight, bias, _ = linear
    is_plain = isinstance(weight, Tensor) and _is_ordinary(weight, like, shape) and 1 in weight.stride()[-2:]
    return is_plain and _is_plain_bias(bias, like, shape)


def is_plain_quantized(linear: Linear, like: Tensor, *shape: int) -> bool:
    """Whether the weight is quantized, has this shape and dense rows, and is in whole groups of `GROUP_COLUMNS`."""
    weight, bias, _ = linear
    if not (isinstance(weight, QuantizedWeight) and weight.dtype == like.dtype):
        return False
    codes, scales, zeros = weight.codes, weight.scales, weight.zeros
    num_groups = scales.shape[-1] if scales.dim() else 0
    return (
        (weight.bits, codes.dtype) in ((8, torch.int8), (8, torch.uint8), (4, torch.uint8))
        and scales.dtype in DTYPES
        and num_groups > 0
        and shape[-1] % (num_groups * GROUP_COLUMNS) == 0
        and _is_ordinary(codes, like, (*shape[:-1], shape[-1] * weight.bits // 8), codes.dtype)
        and _is_ordinary(scales, like, (*shape[:-1], num_groups), scales.dtype)
        and (zeros is None or _is_ordinary(zeros, like, scales.shape, torch.int8))
        and all(part.stride(-1) == 1 or part.shape[-1] == 1 for part in weight.tensors)
        and _is_plain_bias(bias, like, shape)
    )


def _is_plain_bias(bias: Tensor | None, like: Tensor, shape: tuple[int, ...]) -> bool:
    return bias is None or (_is_ordinary(bias, like, shape[:-1]) and bias.stride(-1) == 1)


def _is_ordinary(weight: Tensor, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> bool:
    return (
        type(weight) in _PLAIN_TYPES
        and weight.dtype == (dtype or like.dtype)
        and weight.device == like.device
        and weight.shape == shape
        and weight.layout == torch.strided
        and weight.data_ptr() != 0
    )
