"""Consecutive described layers in one native call."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cpu import adapters as lora
from hf_paged.ops.cpu import step, structs, weights
from hf_paged.ops.operands import AdapterBatch, AttentionBatch, KVBlocks, Layer, LayerStack, Rope, SelfAttention

_UNREADABLE = object()


def can_stack(layers: Sequence[Layer]) -> bool:
    """Whether the layers are all of one width and dtype, and lie in ordinary CPU memory."""
    if not layers:
        return False
    first = layers[0].attention.output.weight
    like = weights.like_of(first)
    return weights.is_native(like) and all(weights.can_read_layer(layer, like, len(first)) for layer in layers)


class CpuLayerStack:
    """A `LayerStack` over layers that `can_stack` accepts. Its working memory goes back to the system with it.

    `op_by_op` runs the steps of more than `max_rows` tokens, those with an adapter that cannot be read, and all steps
    if the heads' norms cannot be read.
    """

    def __init__(
        self, native: ModuleType, build: Any, layers: Sequence[Layer], max_rows: float, op_by_op: LayerStack
    ) -> None:
        self._native, self._max_rows, self._op_by_op = native, max_rows, op_by_op
        first = layers[0].attention.output.weight
        self._like, self._width = weights.like_of(first).new_empty(0), len(first)
        self._layers: tuple[Layer, ...] = weights.aliased(tuple(layers))
        self._stack = native.LayerStack(build, [structs.layer(layer, first.dtype) for layer in layers])
        self._cache_layers = [layer.attention.cache_layer for layer in layers]
        self._last_fit: tuple[list[step.CacheLayer], bool] = [], False
        self._sites = [site for layer in self._layers for site in lora.sites(layer)]
        # By name, as they are first used: the adapter's tensors, and its native form. None adds nothing.
        self._adapters: dict[str | None, tuple[Any, Any]] = {}

    def __call__(
        self, hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch, ropes: Sequence[Rope | None],
        rows: Tensor | None, adapters: AdapterBatch | None = None,
    ) -> Tensor:  # fmt: skip
        adapters = adapters or AdapterBatch()
        chosen = list(map(self._native_adapter, adapters.names))
        layouts = [step.checked_cache(blocks, layer) for layer in self._cache_layers]
        if not self._fits(layouts) or len(hidden) > self._max_rows or _UNREADABLE in chosen:
            return self._op_by_op(hidden, blocks, batch, ropes, rows, adapters)
        indices = step.checked_batch(self._native, batch, layouts[0].block_size)
        shape = (batch.slots.shape[0], self._width)
        checks.check_tensor("hidden", hidden, structs.CPU, self._like.dtype, shape, contiguous=False)
        hidden = checks.as_rows(hidden, self._width)
        if rows is not None:
            rows = rows.contiguous()
            checks.check_tensor("rows", rows, structs.CPU, torch.int32, (None,))
        if (choices := adapters.choices) is not None:
            checks.check_tensor("the adapters' choices", choices, structs.CPU, torch.int32, shape[:1])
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
            chosen if any(chosen) else [], (0, 0) if choices is None or not any(chosen) else structs.indices(choices),
            structs.rows(output), torch.get_num_threads(),
        )  # fmt: skip
        return output

    def _native_adapter(self, name: str | None) -> Any:
        if name not in self._adapters:
            terms = [weights.aliased(own) if (own := lora.terms_at(site, name)) else () for site in self._sites]
            pairs = [(term, site) for own, site in zip(terms, self._sites, strict=True) if site for term in own]
            if all(lora.can_read(*pair) for pair in pairs):
                native = self._native.Adapter([list(map(lora.struct, own)) for own in terms]) if pairs else None
            else:
                native = _UNREADABLE
            self._adapters[name] = terms, native
        return self._adapters[name][1]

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
