"""The CUDA backend: checks the tensors and hands their addresses to `hf_paged._cuda`.

Apart from `copy_blocks`, nothing here waits for the device or copies to it, so a CUDA graph can capture the calls.
The values inside a batch's tensors therefore go unchecked.
"""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.interface import DTYPES, AttentionBatch, KVBlocks, Norm, Ops, Rope

_ALIGNMENT = 16  # Bytes: the kernels' widest access.

# A struct of csrc/cuda/api.h, field by field.
_Fields = tuple[int, ...]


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

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Contiguous memory for a kernel to fill."""
        return torch.empty(shape, dtype=dtype, device=device)

    def unsupported(self, dtype: torch.dtype, head_dim: int, block_size: int) -> str | None:
        return checks.unsupported_cache(dtype, head_dim, block_size)

    def write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None,
    ) -> Tensor:  # fmt: skip
        cache = self._checked_cache(query, blocks, layer, batch)
        checks.check_key_value(key, value, cache, batch)
        key, value = _aligned(key), _aligned(value)
        rotated, cos, sin = query, None, None
        if rope is not None:
            query, rotated = _aligned(query), self._empty(query.shape, query.dtype, query.device)
            cos, sin = map(_aligned, checks.checked_rope(rope, cache, batch))
        with self._guard(cache.device):
            self._native.write_kv(
                self._stream(cache.device), _heads(query), _heads(key), _heads(value), _cache(blocks, layer),
                _batch(batch), _address(cos), _address(sin), rotated.data_ptr(),
            )  # fmt: skip
        return rotated

    def attention(self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, scale: float) -> Tensor:
        device = self._checked_cache(query, blocks, layer, batch).device
        query, output = _aligned(query), self._empty(query.shape, query.dtype, query.device)
        inputs = _heads(query), _cache(blocks, layer), _batch(batch)
        with self._guard(device):
            stream = self._stream(device)
            num_floats = self._native.attention_workspace_floats(stream[0], *inputs)
            # Freed on return, which is safe: torch hands it out again only to later work on this same stream.
            workspace = self._empty((num_floats,), torch.float32, device) if num_floats else None
            self._native.attention(stream, *inputs, scale, output.data_ptr(), _address(workspace))
        return output

    def copy_blocks(self, blocks: KVBlocks, pairs: Tensor) -> None:
        checks.check_tensor("pairs", pairs, pairs.device, torch.int32, (None, 2), contiguous=False)
        first_layers: dict[torch.device, Tensor] = {}
        for layer in blocks.layers:
            self._check_layer(layer)
            first = first_layers.setdefault(layer.device, layer)
            checks.check_tensor("every layer on a device", layer, first.device, first.dtype, first.shape)
        for device, first in first_layers.items():
            local_pairs = pairs.to(device).contiguous()
            with self._guard(device):
                self._native.copy_blocks(
                    self._stream(device), blocks.addresses(device).data_ptr(), len(blocks.layers),
                    local_pairs.data_ptr(), len(local_pairs), first.shape[1:].numel() * first.element_size(),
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

    def silu_mul(self, gate: Tensor, up: Tensor) -> Tensor:
        if not (checks.is_plain_activation(gate, self._device_type) and checks.is_alike(up, gate)):
            return super().silu_mul(gate, up)
        output = self._empty(gate.shape, gate.dtype, gate.device)
        gate, up = checks.as_rows(gate, gate.shape[-1]), checks.as_rows(up, gate.shape[-1])
        with self._guard(gate.device):
            self._native.silu_mul(
                self._stream(gate.device), _row_shape(gate), _rows(gate), _rows(up), output.data_ptr()
            )
        return output

    def _check_layer(self, cache: Tensor) -> None:
        checks.check_cache(cache, self._device_type)
        if cache.data_ptr() % _ALIGNMENT:
            raise ValueError(f"the cache must start on a {_ALIGNMENT}-byte boundary")

    def _checked_cache(self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch) -> Tensor:
        if not 0 <= layer < len(blocks.layers):
            raise ValueError(f"there is no layer {layer} in a cache of {len(blocks.layers)}")
        cache = blocks.layers[layer]
        self._check_layer(cache)
        checks.check_batch(batch, cache.device)
        checks.check_query(query, cache, batch)
        return cache

    def _fuses_norm(self, hidden: Tensor, norm: Norm) -> bool:
        plain = checks.is_plain_activation(hidden, self._device_type)
        return plain and checks.is_plain_norm(norm, hidden, hidden.shape[-1])

    def _launch_norm(self, hidden: Tensor, residual_rows: Tensor | None, total: Tensor | None, norm: Norm) -> Tensor:
        rows, output = checks.as_rows(hidden, hidden.shape[-1]), self._empty(hidden.shape, hidden.dtype, hidden.device)
        bias = norm.bias if norm.centered else None
        with self._guard(rows.device):
            self._native.norm(
                self._stream(rows.device), _row_shape(rows), _rows(rows), _rows(residual_rows), _address(norm.weight),
                _address(bias), norm.eps, norm.centered, output.data_ptr(), _address(total),
            )  # fmt: skip
        return output


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its last dimension is not dense, or if any run of it starts off a boundary."""
    *outer_strides, last_stride = tensor.stride()
    starts = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer_strides))
    if last_stride == 1 and not any(start % _ALIGNMENT for start in starts):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _heads(heads: Tensor) -> _Fields:
    return heads.data_ptr(), heads.shape[1], heads.stride(0), heads.stride(1)


def _cache(blocks: KVBlocks, layer: int) -> _Fields:
    cache = blocks.layers[layer]
    _, _, num_kv_heads, block_size, head_dim = cache.shape
    addresses = blocks.addresses(cache.device)
    entry = addresses.data_ptr() + layer * addresses.element_size()
    return entry, DTYPES.index(cache.dtype), num_kv_heads, block_size.bit_length() - 1, head_dim


def _batch(batch: AttentionBatch) -> _Fields:
    tensors = batch.slots, batch.query_starts, batch.context_lens, batch.table_starts, batch.block_tables
    sizes = batch.slots.shape[0], batch.context_lens.shape[0], batch.max_query_len
    return *(tensor.data_ptr() for tensor in tensors), *sizes


def _rows(rows: Tensor | None) -> _Fields:
    return (0, 0) if rows is None else (rows.data_ptr(), rows.stride(0))


def _row_shape(rows: Tensor) -> _Fields:
    return DTYPES.index(rows.dtype), *rows.shape
