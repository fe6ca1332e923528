"""Running described layers one operation at a time. This defines what a description means, for every backend."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hf_paged.ops.checks import without_autocast
from hf_paged.ops.low_rank import Multiply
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


# Some linears' products with the same rows.
Project = Callable[[Tensor, Sequence[Linear]], Sequence[Tensor]]


def run_layers(
    ops: "Ops", layers: Sequence[Layer], hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch,
    ropes: Sequence[Rope | None], rows: Tensor | None, adapters: AdapterBatch | None = None,
) -> Tensor:  # fmt: skip
    def project(inputs: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
        outputs = ops.linears(inputs, linears)
        ops.add_adapters(outputs, inputs, linears, chosen)
        return outputs

    chosen, residual = adapters or AdapterBatch(), _ResidualStream(ops, hidden)
    with without_autocast(hidden.device):  # It would round what the operations keep in float32.
        for layer, rope in zip(layers, ropes, strict=True):
            mlp, normed = layer.mlp, residual.normed(layer.attention_norms.before)
            attended = _attend(ops, project, layer.attention, normed, blocks, batch, rope)
            if layer.is_parallel:
                normed = residual.normed(layer.mlp_norms.before)
            residual.add(attended, layer, layer.attention_norms)
            if not layer.is_parallel:
                normed = residual.normed(layer.mlp_norms.before)
            if isinstance(mlp, Experts):
                mixed = _run_experts(ops, mlp, normed)
            else:
                is_adapted = any(linear and linear.adapters for linear in (mlp.gate, mlp.up, mlp.down))
                mixed = run_mlp(ops, mlp, normed, project if is_adapted else None)
            residual.add(mixed, layer, layer.mlp_norms)
        hidden = residual.total()
    return hidden if rows is None else hidden.index_select(0, rows)


class _ResidualStream:
    """A sum waits for the norm that follows it, since one kernel does both."""

    def __init__(self, ops: "Ops", hidden: Tensor) -> None:
        self._ops, self._hidden = ops, hidden
        self._addend: Tensor | None = None

    def add(self, result: Tensor, layer: Layer, norms: SublayerNorms) -> None:
        result = _norm(self._ops, layer.all_reduce(result) if layer.all_reduce else result, norms.after)
        if layer.residual_scale == 1:
            self._hidden, self._addend = self.total(), result
        else:
            self._hidden = self.total().add(result, alpha=layer.residual_scale)
        if norms.after_sum:
            self._hidden = self.normed(norms.after_sum)

    def normed(self, norm: Norm | None) -> Tensor:
        if self._addend is None or norm is None:
            return _norm(self._ops, self.total(), norm)
        normed, self._hidden = self._ops.add_norm(self._addend, self._hidden, norm)
        self._addend = None
        return normed

    def total(self) -> Tensor:
        if self._addend is not None:
            self._hidden, self._addend = self._hidden + self._addend, None
        return self._hidden


def run_mlp(ops: "Ops", mlp: MLP, hidden: Tensor, project: Project | None = None) -> Tensor:
    """`project` takes the place of the plain products."""
    multiply = project or ops.linears
    if mlp.gate is None:
        inner = ops.activate(multiply(hidden, [mlp.up])[0], mlp.activation)
    elif project is None:
        inner = ops.gated_linear(hidden, mlp.gate, mlp.up, mlp.activation)
    else:
        gate, up = project(hidden, [mlp.gate, mlp.up])
        inner = ops.activate(gate, mlp.activation, up)
    return multiply(inner, [mlp.down])[0]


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

    def expert_mlp(rows: Tensor, multiply: Multiply) -> Tensor:
        return run_mlp(ops, experts.mlps, rows, lambda inputs, linears: [multiply(inputs, x) for x in linears])

    return mix_experts(ops, hidden, expert_ids, weights, len(experts.router.weight), expert_mlp)


def _attend(
    ops: "Ops", project: Project, attention: SelfAttention, hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch,
    rope: Rope | None,
) -> Tensor:  # fmt: skip
    layer = attention.cache_layer
    key_dim, num_kv_heads = blocks.key_dims[layer], blocks.layers[layer].shape[1]
    width = key_dim + blocks.value_dim(layer)
    parts = project(hidden, attention.projections)
    if len(parts) != 3 or attention.interleaved:
        merged = parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)
        if attention.interleaved:
            parts = merged.unflatten(1, (num_kv_heads, -1)).split([key_dim, key_dim, width - key_dim], dim=2)
        else:
            key_width, both = num_kv_heads * key_dim, num_kv_heads * width
            parts = merged.split([merged.shape[1] - both, key_width, both - key_width], dim=1)
    dims = key_dim, key_dim, width - key_dim
    query, key, value = (part.reshape(len(hidden), -1, dim) for part, dim in zip(parts, dims, strict=True))
    norms = attention.query_norm, attention.key_norm
    query = ops.norm_and_write_kv(query, key, value, blocks, layer, batch, rope, *norms)
    return project(ops.attention(query, blocks, layer, batch, attention.params).flatten(1), [attention.output])[0]


def _norm(ops: "Ops", hidden: Tensor, norm: Norm | None) -> Tensor:
    return hidden if norm is None else ops.norm(hidden, norm)
