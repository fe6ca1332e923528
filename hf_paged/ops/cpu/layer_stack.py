"""Consecutive described layers in one native call."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cpu import step, structs, weights
from hf_paged.ops.operands import AttentionBatch, KVBlocks, Layer, LayerStack, Rope, SelfAttention


def can_stack(layers: Sequence[Layer]) -> bool:
    """Whether the layers are all of one width and dtype, and lie in ordinary CPU memory."""
    if not layers:
        return False
    like = layers[0].attention.output.weight
    return weights.is_native(like) and all(weights.can_read_layer(layer, like, len(like)) for layer in layers)


class CpuLayerStack:
    """A `LayerStack` over layers that `can_stack` accepts. Its working memory goes back to the system with it.

    `op_by_op` runs the steps of more than `max_rows` tokens, and all steps if the heads' norms cannot be read.
    """

    def __init__(
        self, native: ModuleType, build: Any, layers: Sequence[Layer], max_rows: float, op_by_op: LayerStack
    ) -> None:
        self._native, self._max_rows, self._op_by_op = native, max_rows, op_by_op
        like = layers[0].attention.output.weight
        self._like, self._width = like.new_empty(0), len(like)
        self._layers: tuple[Layer, ...] = weights.aliased(tuple(layers))
        self._stack = native.LayerStack(build, [structs.layer(layer, like.dtype) for layer in layers])
        self._cache_layers = [layer.attention.cache_layer for layer in layers]
        self._last_fit: tuple[list[step.CacheLayer], bool] = [], False

    def __call__(
        self, hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch, ropes: Sequence[Rope | None], rows: Tensor | None
    ) -> Tensor:
        layouts = [step.checked_cache(blocks, layer) for layer in self._cache_layers]
        if not self._fits(layouts) or len(hidden) > self._max_rows:
            return self._op_by_op(hidden, blocks, batch, ropes, rows)
        indices = step.checked_batch(self._native, batch, layouts[0].block_size)
        shape = (batch.slots.shape[0], self._width)
        checks.check_tensor("hidden", hidden, structs.CPU, self._like.dtype, shape, contiguous=False)
        hidden = checks.as_rows(hidden, self._width)
        if rows is not None:
            rows = rows.contiguous()
            checks.check_tensor("rows", rows, structs.CPU, torch.int32, (None,))
        # Most layers share their rope. The checked one may be a copy, which must live until the stack has run.
        checked: dict[tuple[int, int], tuple[Rope | None, structs.Struct]] = {}
        described = []
        for rope, layer in zip(ropes, self._cache_layers, strict=True):
            if (id(rope), key_dim := blocks.key_dims[layer]) not in checked:
                dense = rope and step.checked_rope(rope, blocks.layers[layer], key_dim, batch)
                checked[id(rope), key_dim] = dense, structs.rope(dense)
            described.append(checked[id(rope), key_dim][1])
        output = hidden.new_empty(len(hidden if rows is None else rows), self._width)
        self._stack.run(
            structs.rows(hidden), layouts, described, indices, None if rows is None else structs.indices(rows),
            structs.rows(output), torch.get_num_threads(),
        )  # fmt: skip
        return output

    def _fits(self, layouts: list[step.CacheLayer]) -> bool:
        """Whether the native stack can run on these caches. They seldom change, so the last answer is kept."""
        last_layouts, fits = self._last_fit
        if layouts != last_layouts:
            pairs = [(layer.attention, layout) for layer, layout in zip(self._layers, layouts, strict=True)]
            for attention, layout in pairs:
                _check_heads(attention, layout, self._like.dtype)
            fits = all(
                norm is None or checks.is_plain_norm(norm, self._like, layout.key_dim)
                for attention, layout in pairs
                for norm in (attention.query_norm, attention.key_norm)
            )
            self._last_fit = layouts, fits
        return fits


def _check_heads(attention: SelfAttention, cache: step.CacheLayer, dtype: torch.dtype) -> None:
    if cache.dtype_code != structs.DTYPE_CODES[dtype]:
        raise ValueError(f"layer {attention.cache_layer} of the cache must be {dtype}, as the weights are")
    projected, attended = sum(len(part.weight) for part in attention.projections), attention.output.weight.shape[1]
    num_heads = cache.num_kv_heads if attention.interleaved else attended // cache.value_dim
    expected = num_heads * cache.key_dim + cache.num_kv_heads * (cache.key_dim + cache.value_dim)
    if num_heads % cache.num_kv_heads or attended != num_heads * cache.value_dim or projected != expected:
        raise ValueError(
            f"attention that projects to {projected} features and back from {attended} does not fit layer "
            f"{attention.cache_layer} of the cache, which has {cache.num_kv_heads} heads with keys of {cache.key_dim} "
            f"and values of {cache.value_dim}"
        )
    checks.check_params(attention.params, num_heads, structs.CPU)
