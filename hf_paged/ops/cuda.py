"""The CUDA backend: checks the tensors and hands their addresses to `hf_paged._cuda`.

The kernels' calls neither wait for the device nor copy to it, so that a CUDA graph can capture them. The values inside
a batch's tensors therefore go unchecked.
"""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.ops import checks
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import (
    DTYPES,
    Activation,
    AttentionBatch,
    AttentionParams,
    KVBlocks,
    Linear,
    Norm,
    Rope,
    StateBatch,
)

_ALIGNMENT = 16  # Bytes: the kernels' widest access.
_MAX_HEAD_DIM = 256
_NO_LIMIT = 2**31 - 1  # As a window or a chunk.
_ACTIVATIONS = get_args(Activation)
# Our grouped matmul reads an expert's weights once for this many rows. With more on average, tensor cores should win.
_FEW_ROWS_PER_EXPERT = 4

# A struct of csrc/cuda/api.h, field by field.
_Fields = tuple[float, ...]


class CudaOps(Ops):
    """Raises ImportError if the extension was not built. A failure that CUDA reports raises RuntimeError."""

    name = "cuda"
    _device_type = "cuda"

    def __init__(self) -> None:
        self._native = self._import_native()

    def _import_native(self) -> Any:
        return importlib.import_module("hf_paged._cuda")

    def _guard(self, device: torch.device) -> AbstractContextManager[Any]:
        """Makes the device current. The extension's runtime and torch's share that setting through the driver."""
        return torch.cuda.device(device.index)

    def _stream(self, device: torch.device) -> tuple[int, int]:
        """The device's index, and the handle of torch's current stream on it."""
        return device.index, torch.cuda.current_stream(device.index).cuda_stream

    def _is_capturing(self, device: torch.device) -> bool:
        with self._guard(device):
            return torch.cuda.is_current_stream_capturing()

    def _capability(self, device: torch.device) -> tuple[int, int]:
        return torch.cuda.get_device_capability(device)

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Contiguous memory for a kernel to fill."""
        return torch.empty(shape, dtype=dtype, device=device)

    def unsupported(self, dtype: torch.dtype, key_dim: int, value_dim: int, block_size: int) -> str | None:
        return checks.unsupported_cache(dtype, key_dim, value_dim, block_size, _MAX_HEAD_DIM)

    def write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None,
    ) -> Tensor:  # fmt: skip
        cache, key_dim = self._checked_step(query, blocks, layer, batch), blocks.key_dims[layer]
        checks.check_key_value(key, value, cache, key_dim, batch)
        key, value = _aligned(key), _aligned(value)
        rotated, cos, sin, num_angles = query, None, None, 0
        if rope is not None:
            cos, sin = checks.checked_rope(rope, cache, key_dim, batch)
            num_angles = cos.shape[1]
            if num_angles % 4 == 0:  # Otherwise the kernel reads them one by one.
                cos, sin = _aligned(cos), _aligned(sin)
        if num_angles:
            query, rotated = _aligned(query), self._empty(query.shape, query.dtype, query.device)
        with self._guard(cache.device):
            self._native.write_kv(
                self._stream(cache.device), _heads(query), _heads(key), _heads(value), _cache(blocks, layer),
                _batch(batch), _address(cos), _address(sin), num_angles, rotated.data_ptr(),
            )  # fmt: skip
        return rotated

    def read_kv(self, blocks: KVBlocks, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        # The kernels keep a block in the order of its shape, so torch's gather can read it.
        cache, key_dim = self._checked_layer(blocks, layer), blocks.key_dims[layer]
        both = cache[slots // cache.shape[2], :, slots % cache.shape[2]]
        return both[..., :key_dim], both[..., key_dim:]

    def attention(
        self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, params: AttentionParams
    ) -> Tensor:
        cache = self._checked_step(query, blocks, layer, batch)
        device, value_dim = cache.device, cache.shape[3] - blocks.key_dims[layer]
        checks.check_params(params, query.shape[1], device)
        query, output = _aligned(query), self._empty((*query.shape[:2], value_dim), query.dtype, device)
        inputs = _heads(query), _cache(blocks, layer), _batch(batch), _scoring(params)
        with self._guard(device):
            stream = self._stream(device)
            num_floats = self._native.attention_workspace_floats(stream[0], *inputs)
            # Freed on return, which is safe: torch hands it out again only to later work on this same stream.
            workspace = self._empty((num_floats,), torch.float32, device) if num_floats else None
            self._native.attention(stream, *inputs, output.data_ptr(), _address(workspace))
        return output

    def copy_blocks(self, blocks: KVBlocks, pairs: Tensor) -> None:
        checks.check_tensor("pairs", pairs, pairs.device, torch.int32, (None, 2), contiguous=False)
        layers = [self._checked_layer(blocks, layer) for layer in range(len(blocks.layers))]
        if len(nums_blocks := {len(layer) for layer in layers}) > 1:
            raise ValueError(f"every layer must have the same number of blocks, not {sorted(nums_blocks)}")
        block_bytes = [layer.shape[1:].numel() * layer.element_size() for layer in layers]
        for device in {layer.device for layer in layers}:
            local_pairs = pairs.to(device).contiguous()
            with self._guard(device):
                self._native.copy_blocks(
                    self._stream(device), blocks.addresses(device).data_ptr(), block_bytes, local_pairs.data_ptr(),
                    len(local_pairs),
                )  # fmt: skip

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        if not self._fuses_norm(hidden, norm):
            return super().norm(hidden, norm)
        return self._launch_norm(hidden, None, None, norm)

    def add_norm(self, hidden: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        if not (self._fuses_norm(hidden, norm) and checks.is_alike(residual, hidden)):
            return super().add_norm(hidden, residual, norm)
        total = self._empty(hidden.shape, hidden.dtype, hidden.device)
        return self._launch_norm(hidden, checks.as_rows(residual, hidden.shape[-1]), total, norm), total

    def activate(self, hidden: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        plain = checks.is_plain_activation(hidden, self._device_type)
        if not (plain and (factor is None or checks.is_alike(factor, hidden))):
            return super().activate(hidden, activation, factor)
        rows, output = checks.as_rows(hidden, hidden.shape[-1]), self._empty(hidden.shape, hidden.dtype, hidden.device)
        factors = None if factor is None else checks.as_rows(factor, hidden.shape[-1])
        with self._guard(rows.device):
            self._native.activate(
                self._stream(rows.device), _row_shape(rows), _rows(rows), _rows(factors),
                _ACTIVATIONS.index(activation), output.data_ptr(),
            )  # fmt: skip
        return output

    def grouped_linear(self, hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
        num_experts, out_features, _ = experts.weight.shape
        plain = checks.is_plain_activation(hidden, self._device_type) and hidden.dim() == 2
        if not (plain and checks.is_plain_linear(experts, hidden, num_experts, out_features, hidden.shape[1])):
            return super().grouped_linear(hidden, group_starts, experts)
        checks.check_tensor("group_starts", group_starts, hidden.device, torch.int32, (num_experts + 1,))
        if len(hidden) > _FEW_ROWS_PER_EXPERT * num_experts:
            if self._torch_has_grouped_kernel(experts.weight):
                return _torch_grouped_linear(hidden, group_starts, experts)
            if not self._is_capturing(hidden.device):  # A matmul for each expert needs the groups on the host.
                return super().grouped_linear(hidden, group_starts, experts)
        rows = checks.as_rows(hidden, hidden.shape[1])
        output = self._empty((len(rows), out_features), rows.dtype, rows.device)
        weights = experts.weight.data_ptr(), num_experts, out_features, *experts.weight.stride()
        with self._guard(rows.device):
            self._native.grouped_linear(
                self._stream(rows.device), _row_shape(rows), _rows(rows), group_starts.data_ptr(), weights,
                _rows(experts.bias), output.data_ptr(),
            )  # fmt: skip
        return output

    def gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor,
        batch: StateBatch,
    ) -> Tensor:  # fmt: skip
        plain = all(checks.is_plain_activation(heads, self._device_type) for heads in (query, key, value))
        if not (plain and query.dtype == key.dtype == value.dtype and key.shape[-1] <= _MAX_HEAD_DIM):
            return super().gated_delta_rule(query, key, value, log_decay, beta, states, batch)
        checks.check_delta_rule(query, key, value, log_decay, beta, states, batch)
        inputs = [heads if heads.stride(2) == 1 else heads.contiguous() for heads in (query, key, value)]
        gates, output = (log_decay.contiguous(), beta.contiguous()), self._empty(value.shape, value.dtype, value.device)
        with self._guard(states.device):
            self._native.gated_delta_rule(
                self._stream(states.device), DTYPES.index(value.dtype), *map(_heads, inputs), *states.shape[2:],
                *map(_address, (*gates, states, batch.query_starts, batch.slots)), len(batch.slots), output.data_ptr(),
            )  # fmt: skip
        return output

    def _checked_layer(self, blocks: KVBlocks, layer: int) -> Tensor:
        if not 0 <= layer < len(blocks.layers):
            raise ValueError(f"there is no layer {layer} in a cache of {len(blocks.layers)}")
        cache = blocks.layers[layer]
        checks.check_cache(cache, blocks.key_dims[layer], self._device_type, _MAX_HEAD_DIM)
        if cache.data_ptr() % _ALIGNMENT:
            raise ValueError(f"the cache must start on a {_ALIGNMENT}-byte boundary")
        return cache

    def _checked_step(self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch) -> Tensor:
        cache = self._checked_layer(blocks, layer)
        checks.check_batch(batch, cache.device)
        checks.check_query(query, cache, blocks.key_dims[layer], batch)
        return cache

    def _torch_has_grouped_kernel(self, weight: Tensor) -> bool:
        """Elsewhere torch's grouped matmul refuses, or waits for the device and loops over the experts."""
        return (
            weight.dtype == torch.bfloat16
            and self._capability(weight.device)[0] in (9, 10)
            and len(weight) < 1024
            and _is_aligned(weight, *weight.shape[1:], weight.stride(0), max(weight.stride()[1:]))
        )

    def _fuses_norm(self, hidden: Tensor, norm: Norm) -> bool:
        plain = checks.is_plain_activation(hidden, self._device_type)
        return plain and checks.is_plain_norm(norm, hidden, hidden.shape[-1])

    def _launch_norm(self, hidden: Tensor, residual_rows: Tensor | None, total: Tensor | None, norm: Norm) -> Tensor:
        rows, output = checks.as_rows(hidden, hidden.shape[-1]), self._empty(hidden.shape, hidden.dtype, hidden.device)
        with self._guard(rows.device):
            self._native.norm(
                self._stream(rows.device), _row_shape(rows), _rows(rows), _rows(residual_rows), _address(norm.weight),
                _address(norm.bias), norm.weight_offset, norm.eps, norm.centered, output.data_ptr(), _address(total),
            )  # fmt: skip
        return output


def _torch_grouped_linear(hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
    output = functional.grouped_mm(_aligned(hidden.contiguous()), experts.weight.mT, offs=group_starts[1:])
    if experts.bias is not None:
        rows = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)
        output += experts.bias[torch.searchsorted(group_starts[1:-1], rows, right=True)]
    return output


def _is_aligned(tensor: Tensor, *steps: int) -> bool:
    """Whether the tensor starts on a boundary, and each of these numbers of elements leads to another."""
    return not tensor.data_ptr() % _ALIGNMENT and not any(step * tensor.element_size() % _ALIGNMENT for step in steps)


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its last dimension is not dense, or if any run of it starts off a boundary."""
    *outer_strides, last_stride = tensor.stride()
    if last_stride == 1 and _is_aligned(tensor, *outer_strides):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _heads(heads: Tensor) -> _Fields:
    return heads.data_ptr(), heads.shape[1], heads.stride(0), heads.stride(1)


def _cache(blocks: KVBlocks, layer: int) -> _Fields:
    cache, key_dim = blocks.layers[layer], blocks.key_dims[layer]
    _, num_kv_heads, block_size, width = cache.shape
    addresses = blocks.addresses(cache.device)
    entry = addresses.data_ptr() + layer * addresses.element_size()
    return entry, DTYPES.index(cache.dtype), num_kv_heads, block_size.bit_length() - 1, key_dim, width - key_dim


def _batch(batch: AttentionBatch) -> _Fields:
    tensors = batch.slots, batch.query_starts, batch.context_lens, batch.table_starts, batch.block_tables
    sizes = batch.slots.shape[0], batch.context_lens.shape[0], batch.max_query_len
    return *(tensor.data_ptr() for tensor in tensors), *sizes


def _scoring(params: AttentionParams) -> _Fields:
    limits = params.window or _NO_LIMIT, params.chunk or _NO_LIMIT
    return params.scale, *limits, params.soft_cap, _address(params.sinks), _address(params.alibi_slopes)


def _rows(rows: Tensor | None) -> _Fields:
    return (0, 0) if rows is None else (rows.data_ptr(), rows.stride(0))


def _row_shape(rows: Tensor) -> _Fields:
    return DTYPES.index(rows.dtype), *rows.shape
