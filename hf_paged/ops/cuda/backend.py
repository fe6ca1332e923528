"""Checks the tensors and hands their addresses to `hf_paged._cuda`.

The kernels' calls neither wait for the device nor copy to it, so that a CUDA graph can capture them. The values inside
a batch's tensors therefore go unchecked.
"""

import sys

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cuda import long_chunks, pick_table, structs
from hf_paged.ops.cuda.adapters import CudaAdapters
from hf_paged.ops.cuda.matmuls import CudaMatmuls
from hf_paged.ops.operands import (
    DTYPES,
    SCALE_BYTES,
    Activation,
    AttentionBatch,
    AttentionParams,
    KVBlocks,
    Norm,
    Rope,
    StateBatch,
)

_MAX_HEAD_DIM = 256


class CudaOps(CudaMatmuls, CudaAdapters):
    """Raises ImportError if the extension was not built. A failure that CUDA reports raises RuntimeError."""

    def unsupported(self, dtype: torch.dtype, key_dim: int, value_dim: int, block_size: int) -> str | None:
        return checks.unsupported_cache(dtype, key_dim, value_dim, block_size, _MAX_HEAD_DIM)

    def write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None,
    ) -> Tensor:  # fmt: skip
        return self.norm_and_write_kv(query, key, value, blocks, layer, batch, rope, None, None)

    def norm_and_write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None, query_norm: Norm | None, key_norm: Norm | None,
    ) -> Tensor:  # fmt: skip
        if not (self._fuses_head_norm(query, query_norm) and self._fuses_head_norm(key, key_norm)):
            return super().norm_and_write_kv(query, key, value, blocks, layer, batch, rope, query_norm, key_norm)
        cache, key_dim = self._checked_step(query, blocks, layer, batch), blocks.key_dims[layer]
        checks.check_layer_key_value(key, value, blocks, layer, batch)
        key, value = structs.aligned(key), structs.aligned(value)
        rotated, cos, sin, num_angles = None, None, None, 0
        if rope is not None:
            cos, sin = checks.checked_rope(rope, cache, key_dim, batch)
            num_angles = cos.shape[1]
            if num_angles % 4 == 0:  # Otherwise the kernel reads them one by one.
                cos, sin = structs.aligned(cos), structs.aligned(sin)
        if num_angles or query_norm:
            query, rotated = structs.aligned(query), self._empty(query.shape, query.dtype, query.device)
        self._launch(
            "write_kv", cache.device, *map(structs.heads, (query, key, value)), structs.cache(blocks, layer),
            structs.batch(batch), structs.address(cos), structs.address(sin), num_angles,
            *map(structs.head_norm, (query_norm, key_norm)), structs.address(rotated),
        )  # fmt: skip
        return query if rotated is None else rotated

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
        has_torch_part = bool(batch.long_chunks) and long_chunks.torch_serves(query, cache, batch, params)
        max_pairs = long_chunks.MAX_SHORT_PAIRS if has_torch_part else sys.maxsize
        with self._guard(device):
            stream = self._stream(device)
            num_floats = self._native.attention_workspace_floats(stream[0], *inputs)
            # Freed on return, which is safe: torch hands it out again only to later work on this same stream.
            workspace = self._empty((num_floats,), torch.float32, device) if num_floats else None
            self._native.attention(stream, *inputs, max_pairs, output.data_ptr(), structs.address(workspace))
        if has_torch_part:
            long_chunks.attend(query, cache, batch, params.scale, output)
        return output

    def is_long_chunk(self, num_queries: int, context_len: int) -> bool:
        return num_queries > 1 and num_queries * context_len > long_chunks.MAX_SHORT_PAIRS

    def copy_blocks(self, blocks: KVBlocks, pairs: Tensor) -> None:
        checks.check_tensor("pairs", pairs, pairs.device, torch.int32, (None, 2), contiguous=False)
        layers = [self._checked_layer(blocks, layer) for layer in range(len(blocks.layers))]
        if len(nums_blocks := {len(layer) for layer in layers}) > 1:
            raise ValueError(f"every layer must have the same number of blocks, not {sorted(nums_blocks)}")
        block_bytes = [layer.shape[1:].numel() * layer.element_size() for layer in layers]
        for device in {layer.device for layer in layers}:
            local_pairs = pairs.to(device).contiguous()
            self._launch(
                "copy_blocks", device, blocks.addresses(device).data_ptr(), block_bytes, local_pairs.data_ptr(),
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
        self._launch(
            "activate", rows.device, structs.row_shape(rows), structs.rows(rows), structs.rows(factors),
            structs.ACTIVATIONS.index(activation), output.data_ptr(),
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
        self._launch(
            "gated_delta_rule", states.device, DTYPES.index(value.dtype), *map(structs.heads, inputs),
            *states.shape[2:], *map(structs.address, (*gates, states, batch.query_starts, batch.slots)),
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
        self._launch(
            "pick", device, logits.data_ptr(), num_rows, vocab_size, table.data_ptr(), structs.rows(newest),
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

    def _fuses_norm(self, hidden: Tensor, norm: Norm) -> bool:
        plain = checks.is_plain_activation(hidden, self._device_type)
        return plain and checks.is_plain_norm(norm, hidden, hidden.shape[-1])

    def _fuses_head_norm(self, heads: Tensor, norm: Norm | None) -> bool:
        if norm is None:
            return True
        if norm.weight is None or norm.bias is not None or norm.centered:
            return False
        return self._fuses_norm(heads, norm) and structs.is_aligned(norm.weight)

    def _launch_norm(self, hidden: Tensor, residual_rows: Tensor | None, total: Tensor | None, norm: Norm) -> Tensor:
        rows, output = checks.as_rows(hidden, hidden.shape[-1]), self._empty(hidden.shape, hidden.dtype, hidden.device)
        self._launch(
            "norm", rows.device, structs.row_shape(rows), structs.rows(rows), structs.rows(residual_rows),
            structs.address(norm.weight), structs.address(norm.bias), norm.weight_offset, norm.eps, norm.centered,
            output.data_ptr(), structs.address(total),
        )  # fmt: skip
        return output
