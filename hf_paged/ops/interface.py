"""What the engine asks of a backend. No operation changes its inputs, except for the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class KVBlocks:
    """One contiguous `[num_blocks, 2, num_kv_heads, block_size, head_dim]` tensor a layer: keys, then values.

    The order of the elements inside a `[block_size, head_dim]` tile is the backend's own. Unwritten slots hold
    anything, NaN included. Layers may lie on different devices.
    """

    def __init__(self, layers: Sequence[Tensor]) -> None:
        self.layers = list(layers)
        self._addresses: dict[torch.device, Tensor] = {}

    def replace(self, layer: int, tensor: Tensor) -> None:
        self.layers[layer] = tensor
        if tensor.device in self._addresses:
            self._addresses[tensor.device][layer] = tensor.data_ptr()

    def addresses(self, device: torch.device) -> Tensor:
        """Each layer's address, or 0 if it lies elsewhere, as int64 on `device`.

        The table itself never moves, so a captured graph that reads it survives a new pool.
        """
        if device not in self._addresses:
            pointers = [layer.data_ptr() if layer.device == device else 0 for layer in self.layers]
            with torch.inference_mode(False):
                self._addresses[device] = torch.tensor(pointers, dtype=torch.int64, device=device)
        return self._addresses[device]


@dataclass
class AttentionBatch:
    """Where a step's packed tokens belong. All tensors are contiguous int32.

    Sequence `s` owns tokens `query_starts[s]:query_starts[s + 1]`, the last of its `context_lens[s]`. Its blocks are
    `block_tables[table_starts[s]:]`. It may read blocks that another sequence writes in the same step. A padding
    sequence has one token, slot -1 and context length 0: it writes nothing and attends to zeros.
    """

    slots: Tensor  # [num_tokens]: block * block_size + offset
    query_starts: Tensor  # [num_seqs + 1]
    context_lens: Tensor  # [num_seqs]
    table_starts: Tensor  # [num_seqs]
    block_tables: Tensor  # All tables, end to end.
    max_query_len: int
    plan: Any = None  # What the backend worked out at the first layer, for the others.


class Rope(NamedTuple):
    """Each token's rotation, float32 `[num_tokens, head_dim / 2]`. Feature `i` pairs with `i + head_dim / 2`."""

    cos: Tensor
    sin: Tensor


class Linear(NamedTuple):
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None


class Norm(NamedTuple):
    """LayerNorm if `centered`, else RMSNorm."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class LayerWeights:
    """A decoder layer of plain modules. Its MLP is `down(silu(gate(x)) * up(x))`, or `down(relu(up(x)))`."""

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    scale: float
    norm_first: bool  # False: each norm follows its residual sum, as in OPT-350m.


class TopK(NamedTuple):
    values: Tensor  # float32 [rows, k], best first; among equals, the lowest id first
    token_ids: Tensor  # int64 [rows, k]
    logsumexp: Tensor | None  # float32 [rows], over the whole row


# (hidden [num_tokens, hidden_size], blocks, batch, rope, rows: int32, ascending) -> the last layer's output at `rows`.
LayerStack = Callable[[Tensor, KVBlocks, AttentionBatch, Rope | None, Tensor], Tensor]


class Ops(ABC):
    """A backend. The defaults are plain torch; a native backend overrides those that it does better.

    Activations may have any strides and come in one of `DTYPES`.
    """

    name: str

    def unsupported(self, dtype: torch.dtype, head_dim: int, block_size: int) -> str | None:
        """Why this backend cannot serve such a cache, or None if it can."""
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

        All three are `[num_tokens, heads, head_dim]`, in the cache's dtype.
        """

    @abstractmethod
    def attention(self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, scale: float) -> Tensor:
        """Causal attention of `[num_tokens, num_heads, head_dim]` queries over the cache, in the same shape."""

    def copy_blocks(self, blocks: KVBlocks, pairs: Tensor) -> None:
        """Copy in every layer. `pairs` is int32 `[n, 2]`, source then target; no target is also a source."""
        for layer in blocks.layers:
            sources, targets = pairs.to(layer.device).long().unbind(1)
            layer[targets] = layer[sources]

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        """Normalize the last dimension."""
        if norm.centered:
            return functional.layer_norm(hidden, hidden.shape[-1:], norm.weight, norm.bias, norm.eps)
        wide = hidden.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + norm.eps)).to(hidden.dtype)
        return normed if norm.weight is None else norm.weight * normed

    def add_norm(self, hidden: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The norm of `hidden + residual`, and that sum."""
        total = hidden + residual
        return self.norm(total, norm), total

    def silu_mul(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def linear(self, hidden: Tensor, linear: Linear) -> Tensor:
        return functional.linear(hidden, linear.weight, linear.bias)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """`linear` with a float32 result, which the caller may change and keep."""
        return self.linear(hidden, head).float()

    def top_k(self, logits: Tensor, k: int, with_logsumexp: bool) -> TopK:
        """The best `k` of each float32 row. NaN ranks first. Torch orders equals its own way when `k` exceeds 1."""
        values, token_ids = logits.max(-1, keepdim=True) if k == 1 else logits.topk(k)
        return TopK(values, token_ids, logits.logsumexp(-1) if with_logsumexp else None)

    def torch_multiplies_faster(self, hidden: Tensor) -> bool:
        """Whether `linear` hands this input to torch, which a layer stack cannot."""
        return False

    def layer_stack(self, layers: Sequence[LayerWeights], head_dim: int) -> LayerStack | None:
        """One call that runs all these layers on the weights where they lie, or None if the backend has none."""
        return None
