"""Checks the tensors and hands their addresses to `hf_paged._cuda`.

The kernels' calls neither wait for the device nor copy to it, so that a CUDA graph can capture them. The values inside
a batch's tensors therefore go unchecked.
"""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.ops import checks
from hf_paged.ops.cuda import pick_table, structs
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import (
    DTYPES,
    SCALE_BYTES,
    Activation,
    AttentionBatch,
    AttentionParams,
    KVBlocks,
    Linear,
    Norm,
    Rope,
    StateBatch,
)
from hf_paged.ops.quantized import QuantizedWeight

_MAX_HEAD_DIM = 256
_MAX_EXPANDED_WEIGHTS = 1 << 24  # At a time, so that a quantized head never stands whole in floats.
_ACTIVATIONS = get_args(Activation)
# Our grouped matmul reads an expert's weights once for this many rows. With more on average, tensor cores should win.
_FEW_ROWS_PER_EXPERT = 4
# Our quantized matmul reads the rows again for every 16 outputs. With more, that moves more bytes than expanding the
# weights does.
_FEW_QUANTIZED_ROWS = 32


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
        checks.check_layer_key_value(key, value, blocks, layer, batch)
        key, value = structs.aligned(key), structs.aligned(value)
        rotated, cos, sin, num_angles = query, None, None, 0
        if rope is not None:
            cos, sin = checks.checked_rope(rope, cache, key_dim, batch)
            num_angles = cos.shape[1]
            if num_angles % 4 == 0:  # Otherwise the kernel reads them one by one.
                cos, sin = structs.aligned(cos), structs.aligned(sin)
        if num_angles:
            query, rotated = structs.aligned(query), self._empty(query.shape, query.dtype, query.device)
        with self._guard(cache.device):
            self._native.write_kv(
                self._stream(cache.device), *map(structs.heads, (query, key, value)), structs.cache(blocks, layer),
                structs.batch(batch), structs.address(cos), structs.address(sin), num_angles, rotated.data_ptr(),
            )  # fmt: skip
        return rotated

    def read_kv(self, blocks: KVBlocks, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        cache, key_dim = self._checked_layer(blocks, layer), blocks.key_dims[layer]
        block_size = cache.shape[2]
        tokens = slots // block_size, slice(None), slots % block_size
        if cache.dtype != torch.int8:
            both = cache[tokens]
            return both[..., :key_dim], both[..., key_dim:]
        # See `CachedHead` in csrc/cuda/kernels/layout.cuh.
        parts = cache.flatten(2).tensor_split([-block_size * SCALE_BYTES], dim=2)
        codes, scale_bytes = (part.unflatten(2, (block_size, part.shape[2] // block_size))[tokens] for part in parts)
        scales, dtype = scale_bytes.contiguous().view(torch.bfloat16).float(), blocks.dtype_of(layer)
        return (codes[..., :key_dim] * scales[..., :1]).to(dtype), (codes[..., key_dim:] * scales[..., 1:]).to(dtype)

    def attention(
        self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, params: AttentionParams
    ) -> Tensor:
        cache = self._checked_step(query, blocks, layer, batch)
        device, value_dim = cache.device, blocks.value_dim(layer)
        checks.check_params(params, query.shape[1], device)
        query, output = structs.aligned(query), self._empty((*query.shape[:2], value_dim), query.dtype, device)
        inputs = structs.heads(query), structs.cache(blocks, layer), structs.batch(batch), structs.scoring(params)
        with self._guard(device):
            stream = self._stream(device)
            num_floats = self._native.attention_workspace_floats(stream[0], *inputs)
            # Freed on return, which is safe: torch hands it out again only to later work on this same stream.
            workspace = self._empty((num_floats,), torch.float32, device) if num_floats else None
            self._native.attention(stream, *inputs, output.data_ptr(), structs.address(workspace))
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
                self._stream(rows.device), structs.row_shape(rows), structs.rows(rows), structs.rows(factors),
                _ACTIVATIONS.index(activation), output.data_ptr(),
            )  # fmt: skip
        return output

    def linear(self, hidden: Tensor, linear: Linear) -> Tensor:
        output = self._quantized_linear(hidden, linear, wants_float32=False)
        return super().linear(hidden, linear) if output is None else output

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        output = self._quantized_linear(hidden, head, wants_float32=True)
        return super().logits(hidden, head) if output is None else output.float()

    def grouped_linear(self, hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
        if isinstance(experts.weight, QuantizedWeight):
            return self._quantized_experts(hidden, group_starts, experts.weight, experts.bias)
        num_experts, out_features, _ = experts.weight.shape
        plain = checks.is_plain_activation(hidden, self._device_type) and hidden.dim() == 2
        if not (plain and checks.is_plain_linear(experts, hidden, num_experts, out_features, hidden.shape[1])):
            return super().grouped_linear(hidden, group_starts, experts)
        checks.check_tensor("group_starts", group_starts, hidden.device, torch.int32, (num_experts + 1,))
        if len(hidden) > _FEW_ROWS_PER_EXPERT * num_experts:
            if self._torch_has_grouped_kernel(experts.weight):
                return _torch_grouped_linear(hidden, group_starts, experts.weight, experts.bias)
            if not self._is_capturing(hidden.device):  # A matmul for each expert needs the groups on the host.
                return super().grouped_linear(hidden, group_starts, experts)
        rows = checks.as_rows(hidden, hidden.shape[1])
        output = self._empty((len(rows), out_features), rows.dtype, rows.device)
        weights = experts.weight.data_ptr(), num_experts, out_features, *experts.weight.stride()
        with self._guard(rows.device):
            self._native.grouped_linear(
                self._stream(rows.device), structs.row_shape(rows), structs.rows(rows), group_starts.data_ptr(),
                weights, structs.rows(experts.bias), output.data_ptr(),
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
                self._stream(states.device), DTYPES.index(value.dtype), *map(structs.heads, inputs), *states.shape[2:],
                *map(structs.address, (*gates, states, batch.query_starts, batch.slots)),
                len(batch.slots), output.data_ptr(),
            )  # fmt: skip
        return output

    def pick(self, logits: Tensor, table: Tensor, newest: Tensor | None) -> Tensor:
        """See `pick` in hf_paged/decoding/device_choice.py."""
        device, (num_rows, vocab_size) = logits.device, logits.shape
        if device.type != self._device_type or not 0 < vocab_size <= pick_table.MAX_VOCAB_SIZE:
            raise ValueError(f"cannot pick among {vocab_size} tokens on {device}")
        checks.check_tensor("logits", logits, device, torch.float32, (None, None), contiguous=False)
        checks.check_tensor("table", table, device, torch.int32, (None,))
        if len(table) < num_rows * pick_table.ROW_WORDS or not structs.is_aligned(table):
            raise ValueError(f"table must describe {num_rows} rows, and start on a {structs.ALIGNMENT}-byte boundary")
        if newest is not None:
            checks.check_tensor("newest", newest, device, torch.int32, (None,), contiguous=False)
        logits, picks = logits.contiguous(), self._empty((num_rows, 2), torch.float32, device)
        with self._guard(device):
            self._native.pick(
                self._stream(device), logits.data_ptr(), num_rows, vocab_size, table.data_ptr(), structs.rows(newest),
                picks.data_ptr(),
            )  # fmt: skip
        return picks.view(torch.int32)

    def _checked_layer(self, blocks: KVBlocks, layer: int) -> Tensor:
        if not 0 <= layer < len(blocks.layers):
            raise ValueError(f"there is no layer {layer} in a cache of {len(blocks.layers)}")
        cache = blocks.layers[layer]
        checks.check_layer(blocks, layer, self._device_type, _MAX_HEAD_DIM)
        if cache.data_ptr() % structs.ALIGNMENT:
            raise ValueError(f"the cache must start on a {structs.ALIGNMENT}-byte boundary")
        return cache

    def _checked_step(self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch) -> Tensor:
        cache = self._checked_layer(blocks, layer)
        checks.check_batch(batch, cache.device)
        checks.check_layer_query(query, blocks, layer, batch)
        return cache

    def _quantized_linear(self, hidden: Tensor, linear: Linear, wants_float32: bool) -> Tensor | None:
        """None if the kernels do not take these operands."""
        weight, bias, _ = linear
        if not isinstance(weight, QuantizedWeight):
            return None
        if torch.is_autocast_enabled(hidden.device.type):
            dtype = torch.get_autocast_dtype(hidden.device.type)
            hidden, weight = hidden.to(dtype), replace(weight, activation_dtype=dtype)
            bias = None if bias is None else bias.to(dtype)
        if not self._takes_quantized(hidden, weight, bias, len(weight)):
            return None
        rows = checks.as_rows(hidden, hidden.shape[-1])
        if len(rows) <= _FEW_QUANTIZED_ROWS:
            output = self._launch_quantized(rows, None, weight, bias, torch.float32 if wants_float32 else rows.dtype)
        else:
            output = self._multiply_expanded(rows, weight, bias)
        return output.view(*hidden.shape[:-1], len(weight))

    def _quantized_experts(
        self, hidden: Tensor, group_starts: Tensor, weight: QuantizedWeight, bias: Tensor | None
    ) -> Tensor:
        if hidden.dim() == 2 and self._takes_quantized(hidden, weight, bias, *weight.shape[:2]):
            checks.check_tensor("group_starts", group_starts, hidden.device, torch.int32, (len(weight) + 1,))
            if len(hidden) <= _FEW_QUANTIZED_ROWS * len(weight) or self._is_capturing(hidden.device):
                return self._launch_quantized(hidden, group_starts, weight, bias, hidden.dtype)
        return super().grouped_linear(hidden, group_starts, Linear(weight, bias))

    def _takes_quantized(self, hidden: Tensor, weight: QuantizedWeight, bias: Tensor | None, *outputs: int) -> bool:
        """A bias or scales that are being trained need torch's gradients."""
        activations = (hidden, weight.scales) if bias is None else (hidden, weight.scales, bias)
        return (
            all(checks.is_plain_activation(tensor, self._device_type) for tensor in activations)
            and checks.is_plain_quantized(Linear(weight, bias), hidden, *outputs, hidden.shape[-1])
            and structs.is_aligned(weight.codes, *weight.codes.stride()[:-1])
        )

    def _launch_quantized(
        self, rows: Tensor, group_starts: Tensor | None, weight: QuantizedWeight, bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        rows, output = structs.aligned(rows), self._empty((len(rows), weight.shape[-2]), dtype, rows.device)
        with self._guard(rows.device):
            self._native.quantized_linear(
                self._stream(rows.device), DTYPES.index(rows.dtype), structs.rows(rows), len(rows),
                structs.address(group_starts), len(weight), structs.quantized_weights(weight), structs.rows(bias),
                output.data_ptr(), dtype == torch.float32,
            )  # fmt: skip
        return output

    def _multiply_expanded(self, rows: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        (out_features, in_features), dtype, device = weight.shape, rows.dtype, rows.device
        # Whole multiples of 64 outputs keep each part of the result aligned for cuBLAS.
        step = min(max(_MAX_EXPANDED_WEIGHTS // in_features // 64, 1) * 64, out_features)
        expanded = self._empty((step, in_features), dtype, device)
        output = self._empty((len(rows), out_features), dtype, device)
        for start in range(0, out_features, step):
            outputs = slice(start, start + step)
            part = weight[outputs]
            with self._guard(device):
                self._native.dequantize(
                    self._stream(device), DTYPES.index(dtype), structs.quantized_weights(part), expanded.data_ptr()
                )
            if bias is None:
                torch.mm(rows, expanded[: len(part)].T, out=output[:, outputs])
            else:
                torch.addmm(bias[outputs], rows, expanded[: len(part)].T, out=output[:, outputs])
        return output

    def _torch_has_grouped_kernel(self, weight: Tensor) -> bool:
        """Elsewhere torch's grouped matmul refuses, or waits for the device and loops over the experts."""
        return (
            weight.dtype == torch.bfloat16
            and self._capability(weight.device)[0] in (9, 10)
            and len(weight) < 1024
            and structs.is_aligned(weight, *weight.shape[1:], weight.stride(0), max(weight.stride()[1:]))
        )

    def _fuses_norm(self, hidden: Tensor, norm: Norm) -> bool:
        plain = checks.is_plain_activation(hidden, self._device_type)
        return plain and checks.is_plain_norm(norm, hidden, hidden.shape[-1])

    def _launch_norm(self, hidden: Tensor, residual_rows: Tensor | None, total: Tensor | None, norm: Norm) -> Tensor:
        rows, output = checks.as_rows(hidden, hidden.shape[-1]), self._empty(hidden.shape, hidden.dtype, hidden.device)
        with self._guard(rows.device):
            self._native.norm(
                self._stream(rows.device), structs.row_shape(rows), structs.rows(rows), structs.rows(residual_rows),
                structs.address(norm.weight), structs.address(norm.bias), norm.weight_offset, norm.eps, norm.centered,
                output.data_ptr(), structs.address(total),
            )  # fmt: skip
        return output


def _torch_grouped_linear(hidden: Tensor, group_starts: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = functional.grouped_mm(structs.aligned(hidden.contiguous()), weight.mT, offs=group_starts[1:])
    if bias is not None:
        rows = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)
        output += bias[torch.searchsorted(group_starts[1:-1], rows, right=True)]
    return output
