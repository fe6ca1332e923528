"""All of a plain model's layers in one native call."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cpu import structs
from hf_paged.ops.interface import DTYPES, AttentionBatch, KVBlocks, LayerWeights, Linear, Norm, Rope


def can_stack(layers: Sequence[LayerWeights], head_dim: int) -> bool:
    """Whether the layers are all of one shape and dtype, and lie in ordinary CPU memory."""
    if not layers:
        return False
    like = layers[0].query.weight
    if like.device.type != "cpu" or like.dtype not in DTYPES or like.dim() != 2:
        return False
    query_width, width = like.shape
    key_width, mlp_width = layers[0].key.weight.shape[0], layers[0].up.weight.shape[0]
    if checks.unsupported_cache(like.dtype, head_dim, 1) or not key_width:
        return False
    if key_width % head_dim or query_width % key_width:
        return False
    return all(
        checks.is_plain_norm(layer.attention_norm, like, width)
        and checks.is_plain_linear(layer.query, like, query_width, width)
        and checks.is_plain_linear(layer.key, like, key_width, width)
        and checks.is_plain_linear(layer.value, like, key_width, width)
        and checks.is_plain_linear(layer.output, like, width, query_width)
        and checks.is_plain_norm(layer.mlp_norm, like, width)
        and (layer.gate is None or checks.is_plain_linear(layer.gate, like, mlp_width, width))
        and checks.is_plain_linear(layer.up, like, mlp_width, width)
        and checks.is_plain_linear(layer.down, like, width, mlp_width)
        for layer in layers
    )


class CpuLayerStack:
    """A `LayerStack` over layers that `can_stack` accepts. Its working memory goes back to the system with it."""

    def __init__(self, native: ModuleType, build: Any, layers: Sequence[LayerWeights], head_dim: int) -> None:
        first = layers[0]
        self._native = native
        self._dtype, self._width = first.query.weight.dtype, first.query.weight.shape[1]
        self._num_kv_heads, self._head_dim = first.key.weight.shape[0] // head_dim, head_dim
        # Storages, not parameters: assigning to a parameter's `data` must not free memory that the stack points at.
        self._storages: list[torch.UntypedStorage] = []
        self._stack = native.LayerStack(build, [self._describe(layer) for layer in layers])

    def __call__(
        self, hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch, rope: Rope | None, rows: Tensor
    ) -> Tensor:
        caches = list(blocks.layers)
        described = self._describe_caches(caches)
        indices = structs.checked_batch(self._native, batch, caches[0].shape[3])
        shape = (batch.slots.shape[0], self._width)
        checks.check_tensor("hidden", hidden, structs.CPU, self._dtype, shape, contiguous=False)
        hidden, rows = checks.as_rows(hidden, self._width), rows.contiguous()
        checks.check_tensor("rows", rows, structs.CPU, torch.int32, (None,))
        rope = rope and checks.checked_rope(rope, caches[0], batch)
        output = hidden.new_empty((rows.shape[0], self._width))
        self._stack.run(
            structs.rows(hidden), described, indices, structs.rope(rope), structs.indices(rows),
            structs.rows(output), torch.get_num_threads(),
        )  # fmt: skip
        return output

    def _describe_caches(self, caches: list[Tensor]) -> list[tuple[int, ...]]:
        first = caches[0]
        checks.check_cache(first, "cpu")
        shape = (first.shape[0], 2, self._num_kv_heads, first.shape[3], self._head_dim)
        _, *sizes = structs.cache(first)
        for cache in caches:
            # This runs for every layer of every step, so the full check is only for a layer that fails a quick one.
            quick = cache.shape == shape and cache.dtype == self._dtype and cache.is_cpu and cache.is_contiguous()
            if not (quick and cache.data_ptr()):
                checks.check_tensor("the cache", cache, structs.CPU, self._dtype, shape)
        return [(cache.data_ptr(), *sizes) for cache in caches]

    def _describe(self, layer: LayerWeights) -> tuple[Any, ...]:
        attention = layer.attention_norm, layer.query, layer.key, layer.value, layer.output
        mlp = layer.mlp_norm, layer.gate, layer.up, layer.down
        return *map(self._hold, attention + mlp), layer.scale, layer.norm_first

    def _hold(self, module: Norm | Linear | None) -> tuple[Any, ...]:
        if module is not None:
            self._storages += [part.untyped_storage() for part in (module.weight, module.bias) if part is not None]
        return structs.norm(module, self._dtype) if isinstance(module, Norm) else structs.linear(module)
