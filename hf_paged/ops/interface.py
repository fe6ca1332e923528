"""What the engine asks of a backend. No operation changes its inputs, except for the cache, the states and
the products that adapters are added to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.ops.layers import run_layers, run_mlp
from hf_paged.ops.low_rank import add_adapters
from hf_paged.ops.operands import (
    MLP,
    Activation,
    AdapterBatch,
    AttentionBatch,
    AttentionParams,
    KVBlocks,
    Layer,
    LayerStack,
    Linear,
    Norm,
    Rope,
    StateBatch,
    TopK,
)
from hf_paged.ops.quantized import QuantizedWeight, expanded_linear

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Ops(ABC):
    """A backend. The defaults are plain torch; a native backend overrides those that it does better.

    Activations may have any strides and come in one of `DTYPES`.
    """

    name: str

    def unsupported(self, dtype: torch.dtype, key_dim: int, value_dim: int, block_size: int) -> str | None:
        """Why this backend cannot serve such a layer of a cache, or None if it can."""
        return None

    def empty_blocks(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Uninitialized memory for one layer's blocks."""
        return torch.empty(shape, dtype=dtype, device=device)

    @abstractmethod
    def write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None,
    ) -> Tensor:  # fmt: skip
        """Rotate the key, store key and value in their slots, and return the rotated query.

        All three are `[num_tokens, heads, key_dim or value_dim]`, in `blocks.dtype_of(layer)`.
        """

    def norm_and_write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None, query_norm: Norm | None, key_norm: Norm | None,
    ) -> Tensor:  # fmt: skip
        """`write_kv`, after a norm over each head of the query and of the key."""
        query = query if query_norm is None else self.norm(query, query_norm)
        key = key if key_norm is None else self.norm(key, key_norm)
        return self.write_kv(query, key, value, blocks, layer, batch, rope)

    @abstractmethod
    def read_kv(self, blocks: KVBlocks, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values in these int64 slots, as `[len(slots), num_kv_heads, key_dim or value_dim]`."""

    @abstractmethod
    def attention(
        self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, params: AttentionParams
    ) -> Tensor:
        """Causal attention of `[num_tokens, num_heads, key_dim]` queries: `[num_tokens, num_heads, value_dim]`."""

    def is_long_chunk(self, num_queries: int, context_len: int) -> bool:
        """Whether attention gains more by finding this chunk in `AttentionBatch.long_chunks` than a step by a graph."""
        return False

    def copy_blocks(self, blocks: KVBlocks, pairs: Tensor) -> None:
        """Copy in every layer. `pairs` is int32 `[n, 2]`, source then target; no target is also a source."""
        for layer in blocks.layers:
            sources, targets = pairs.to(layer.device).long().unbind(1)
            layer[targets] = layer[sources]

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        """Normalize the last dimension."""
        wide = hidden.float() if hidden.dtype.itemsize < 4 else hidden
        weight = None if norm.weight is None else norm.weight.to(wide.dtype) + norm.weight_offset
        normalize = functional.layer_norm if norm.centered else functional.rms_norm
        normed = normalize(wide, hidden.shape[-1:], weight, eps=norm.eps)
        return (normed if norm.bias is None else normed + norm.bias).to(hidden.dtype)

    def add_norm(self, hidden: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The norm of `hidden + residual`, and that sum."""
        total = hidden + residual
        return self.norm(total, norm), total

    def activate(self, hidden: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        """`activation(hidden)`, times `factor` if there is one."""
        activated = _ACTIVATIONS[activation](hidden)
        return activated if factor is None else activated * factor

    def linear(self, hidden: Tensor, linear: Linear) -> Tensor:
        """A native backend may round `hidden` to 8 bits for a quantized weight, a row at a time."""
        weight, bias, _ = linear
        if isinstance(weight, QuantizedWeight):
            return expanded_linear(hidden, weight, bias)
        return functional.linear(hidden, weight, bias)

    def linears(self, hidden: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
        """Each one's `linear` of the same input. The results may be slices of one tensor."""
        return [self.linear(hidden, linear) for linear in linears]

    def gated_linear(self, hidden: Tensor, gate: Linear, up: Linear, activation: Activation) -> Tensor:
        gates, factors = self.linears(hidden, (gate, up))
        return self.activate(gates, activation, factors)

    def add_adapters(
        self, outputs: Sequence[Tensor], hidden: Tensor, linears: Sequence[Linear], batch: AdapterBatch
    ) -> None:
        """Add each token's own adapter, in place, to the linears' plain products of the `[rows, features]` `hidden`."""
        for output, linear in zip(outputs, linears, strict=True):
            add_adapters(self.linear, output, hidden, linear, batch)

    def batches_adapters(self, linear: Linear) -> bool:
        """Whether `add_adapters` serves this linear with no loop over the adapters and no wait, as a graph needs."""
        return False

    def max_grouped_rows(self, experts: Linear) -> int:
        """The most rows that `grouped_linear` multiplies without waiting for the device, as a graph needs it to."""
        return 0

    def grouped_linear(self, hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
        """Expert `e` multiplies rows `group_starts[e]:group_starts[e + 1]` of `hidden`. `group_starts` is int32."""
        output = hidden.new_empty((len(hidden), experts.weight.shape[1]))
        for expert, (start, end) in enumerate(pairwise(group_starts.tolist())):
            if start < end:
                bias = None if experts.bias is None else experts.bias[expert]
                output[start:end] = self.linear(hidden[start:end], Linear(experts.weight[expert], bias))
        return output

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """`linear` with a float32 result, which the caller may change and keep."""
        return self.linear(hidden, head).float()

    def top_k(self, logits: Tensor, k: int, with_logsumexp: bool) -> TopK:
        """The best `k` of each float32 row. NaN ranks first. Torch orders equals its own way when `k` exceeds 1."""
        values, token_ids = logits.max(-1, keepdim=True) if k == 1 else logits.topk(k)
        return TopK(values, token_ids, logits.logsumexp(-1) if with_logsumexp else None)

    def gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor,
        batch: StateBatch,
    ) -> Tensor:  # fmt: skip
        """Advance each sequence's state over its tokens, and return the outputs in the shape and dtype of `value`.

        `query` and `key` are `[num_tokens, num_key_heads, key_dim]`, and are scaled to unit length here. `value` is
        `[num_tokens, num_heads, value_dim]`, where consecutive heads share a key head. `log_decay` and `beta` are
        float32 `[num_tokens, num_heads]`, and `states` is contiguous float32 `[slots, num_heads, key_dim, value_dim]`.
        """
        query, key = (_unit_length(x).repeat_interleave(value.shape[1] // x.shape[1], dim=1) for x in (query, key))
        query, output = query * query.shape[2] ** -0.5, value.new_empty(value.shape)
        starts, lengths = batch.query_starts[:-1], batch.query_starts.diff()
        for offset in range(max(lengths.tolist(), default=0)):
            tokens, slots = starts[lengths > offset] + offset, batch.slots[lengths > offset]
            state = states[slots] * log_decay[tokens, :, None, None].exp()
            error = value[tokens] - (state * key[tokens, :, :, None]).sum(2)
            state += key[tokens, :, :, None] * (error * beta[tokens, :, None])[:, :, None]
            output[tokens] = (state * query[tokens, :, :, None]).sum(2).to(output.dtype)
            states[slots] = state
        return output

    # A model's own code calls these hundreds of times a step. A backend can check the weights once, here. The results
    # take any leading dimensions, and keep the weights' memory alive.

    def bind_linear(self, linear: Linear) -> Callable[[Tensor], Tensor]:
        return partial(self.linear, linear=linear)

    def bind_logits(self, head: Linear) -> Callable[[Tensor], Tensor]:
        return partial(self.logits, head=head)

    def bind_norm(self, norm: Norm) -> Callable[[Tensor], Tensor]:
        return partial(self.norm, norm=norm)

    def bind_mlp(self, mlp: MLP) -> Callable[[Tensor], Tensor]:
        return partial(run_mlp, self, mlp)

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """A call that runs all these layers on the weights where they lie."""
        return partial(run_layers, self, tuple(layers))


def _unit_length(heads: Tensor) -> Tensor:
    wide = heads.float()
    return wide * torch.rsqrt(wide.pow(2).sum(-1, keepdim=True) + 1e-6)
