"""Running described layers one operation at a time. This defines what a description means, for every backend."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hf_paged.ops.checks import without_autocast
from hf_paged.ops.low_rank import Multiply, add_adapters
from hf_paged.ops.operands import (
    MLP,
    AdapterBatch,
    AttentionBatch,
    Experts,
    KVBlocks,
    Layer,
    Linear,
    Norm,
    Rope,
    SelfAttention,
    SublayerNorms,
)

if TYPE_CHECKING:
    from hf_paged.ops.interface import Ops


def run_layers(
    ops: "Ops", layers: Sequence[Layer], hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch,
    ropes: Sequence[Rope | None], rows: Tensor | None, adapters: AdapterBatch | None = None,
) -> Tensor:  # fmt: skip
    def multiply(inputs: Tensor, linear: Linear) -> Tensor:
        return add_adapters(ops.linear, ops.linear(inputs, linear), inputs, linear, chosen)

    chosen = adapters or AdapterBatch()
    with without_autocast(hidden.device):  # It would round what the operations keep in float32.
        for layer, rope in zip(layers, ropes, strict=True):
            normed = _norm(ops, hidden, layer.attention_norms.before)
            attended = _attend(ops, multiply, layer.attention, normed, blocks, batch, rope)
            total = _add_to_residual(ops, layer, layer.attention_norms, attended, hidden)
            normed = _norm(ops, hidden if layer.is_parallel else total, layer.mlp_norms.before)
            if isinstance(layer.mlp, Experts):
                mixed = _run_experts(ops, layer.mlp, normed)
            else:
                mixed = run_mlp(ops, layer.mlp, normed, multiply)
            hidden = _add_to_residual(ops, layer, layer.mlp_norms, mixed, total)
    return hidden if rows is None else hidden.index_select(0, rows)


def run_mlp(ops: "Ops", mlp: MLP, hidden: Tensor, multiply: Multiply | None = None) -> Tensor:
    multiply = multiply or ops.linear
    up = multiply(hidden, mlp.up)
    if mlp.gate is None:
        return multiply(ops.activate(up, mlp.activation), mlp.down)
    return multiply(ops.activate(multiply(hidden, mlp.gate), mlp.activation, up), mlp.down)


def mix_experts(
    ops: "Ops", hidden: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int,
    expert_mlp: Callable[[Tensor, Multiply], Tensor],
) -> Tensor:  # fmt: skip
    """Each token's weighted sum over its experts. `expert_ids` and `weights` are `[num_tokens, top_k]`.

    `expert_mlp` gets the rows sorted by expert, and a matmul that gives each row its own expert's weights.
    """
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    starts = torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=order.device), out_int32=True)
    results = expert_mlp(hidden[order // expert_ids.shape[1]], lambda x, linear: ops.grouped_linear(x, starts, linear))
    by_token = torch.empty_like(results).index_copy_(0, order, results).view(*expert_ids.shape, results.shape[1])
    return (by_token * weights[:, :, None]).sum(1).to(hidden.dtype)


def _run_experts(ops: "Ops", experts: Experts, hidden: Tensor) -> Tensor:
    weights, expert_ids = ops.logits(hidden, experts.router).softmax(-1).topk(experts.top_k)
    if experts.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return mix_experts(
        ops, hidden, expert_ids, weights, len(experts.router.weight), partial(run_mlp, ops, experts.mlps)
    )


def _attend(
    ops: "Ops", multiply: Multiply, attention: SelfAttention, hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch,
    rope: Rope | None,
) -> Tensor:  # fmt: skip
    layer = attention.cache_layer
    key_dim, num_kv_heads = blocks.key_dims[layer], blocks.layers[layer].shape[1]
    width = key_dim + blocks.value_dim(layer)
    parts: Sequence[Tensor] = [multiply(hidden, projection) for projection in attention.projections]
    if len(parts) != 3 or attention.interleaved:
        merged = parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)
        if attention.interleaved:
            parts = merged.unflatten(1, (num_kv_heads, -1)).split([key_dim, key_dim, width - key_dim], dim=2)
        else:
            key_width, both = num_kv_heads * key_dim, num_kv_heads * width
            parts = merged.split([merged.shape[1] - both, key_width, both - key_width], dim=1)
    dims = key_dim, key_dim, width - key_dim
    query, key, value = (part.reshape(len(hidden), -1, dim) for part, dim in zip(parts, dims, strict=True))
    query, key = _norm(ops, query, attention.query_norm), _norm(ops, key, attention.key_norm)
    query = ops.write_kv(query, key, value, blocks, layer, batch, rope)
    return multiply(ops.attention(query, blocks, layer, batch, attention.params).flatten(1), attention.output)


def _add_to_residual(ops: "Ops", layer: Layer, norms: SublayerNorms, result: Tensor, residual: Tensor) -> Tensor:
    result = _norm(ops, layer.all_reduce(result) if layer.all_reduce else result, norms.after)
    return _norm(ops, residual.add(result, alpha=layer.residual_scale), norms.after_sum)


def _norm(ops: "Ops", hidden: Tensor, norm: Norm | None) -> Tensor:
    return hidden if norm is None else ops.norm(hidden, norm)
