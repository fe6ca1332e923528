"""What the operations take: the cache's blocks, a step's indices, and descriptions of modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from hf_paged.ops.quantized import Weight

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SCALE_BYTES = 4  # Of one token and head in an int8 cache.

Activation = Literal["silu", "relu", "gelu", "gelu_tanh"]


class KVBlocks:
    """One contiguous `[num_blocks, num_kv_heads, block_size, key_dim + value_dim]` tensor a layer.

    The order of the elements inside a block is the backend's own, so only its `write_kv` and `read_kv` can address a
    token. Unwritten slots hold anything, NaN included. Layers may differ in their heads, widths and devices.

    An int8 layer is `SCALE_BYTES` wider. It stands for keys and values of `dtype`: each head of a token's key, and of
    its value, is the nearest multiples of a bfloat16 scale, the least that is at least its largest magnitude / 127.
    """

    def __init__(self, layers: Sequence[Tensor], key_dims: Sequence[int], dtype: torch.dtype | None = None) -> None:
        self.layers = list(layers)
        self.key_dims = list(key_dims)
        self._dtype = dtype
        self.checked: dict[int, Any] = {}  # What a backend has found out about a layer's tensor, until it is replaced.
        self._addresses: dict[torch.device, Tensor] = {}

    def dtype_of(self, layer: int) -> torch.dtype:
        """Of the queries, keys and values that go in and come out."""
        return self._dtype or self.layers[layer].dtype

    def value_dim(self, layer: int) -> int:
        cache = self.layers[layer]
        return cache.shape[-1] - self.key_dims[layer] - (SCALE_BYTES if cache.dtype == torch.int8 else 0)

    def addresses(self, device: torch.device) -> Tensor:
        """Each layer's address, or 0 if it lies elsewhere, as int64 on `device`.

        The table itself never moves, so a captured graph that reads it survives a new pool.
        """
        if device not in self._addresses:
            with torch.inference_mode(False):
                self._addresses[device] = torch.tensor(self._pointers(device), dtype=torch.int64, device=device)
        return self._addresses[device]

    def update_addresses(self) -> None:
        """After layers have been replaced. It does not wait for the device."""
        for device, table in self._addresses.items():
            host = torch.tensor(self._pointers(device), dtype=torch.int64, device="cpu", pin_memory=table.is_cuda)
            table.copy_(host, non_blocking=True)

    def _pointers(self, device: torch.device) -> list[int]:
        return [layer.data_ptr() if layer.device == device else 0 for layer in self.layers]


@dataclass
class AttentionBatch:
    """Where a step's packed tokens belong. All tensors are contiguous int32.

    Sequence `s` owns tokens `query_starts[s]:query_starts[s + 1]`, the last of its `context_lens[s]`. Its blocks are
    `block_tables[table_starts[s]:]`. It may read blocks that another sequence writes in the same step. A padding
    sequence has one token, slot -1 and context length 0: it writes nothing and attends to zeros. On CUDA, padding may
    also be sequences with no tokens, and tokens of slot -1 past the last sequence, whose results are undefined.

    A block that lies wholly before the window or chunk of all of a sequence's queries may have been freed. Its entry
    in the table is then still a valid index, but the block may hold anything.
    """

    slots: Tensor  # [num_tokens]: block * block_size + offset
    query_starts: Tensor  # [num_seqs + 1]
    context_lens: Tensor  # [num_seqs]
    table_starts: Tensor  # [num_seqs]
    block_tables: Tensor  # All tables, end to end.
    max_query_len: int
    plan: Any = None  # What the backend worked out at the first layer, for the others.
    # Empty, or else every chunk that `Ops.is_long_chunk`: its first token, queries, context length and table start.
    long_chunks: tuple[tuple[int, int, int, int], ...] = ()


class AttentionParams(NamedTuple):
    """How a layer attends. A score is `cap(scale * query . key) + alibi_slope * (key_position - query_position)`."""

    scale: float
    window: int = 0  # If set, a query sees only this many positions, its own included.
    chunk: int = 0  # If set, a query sees only the positions with its own `position // chunk`.
    soft_cap: float = 0.0  # If set, `cap(x)` is `soft_cap * tanh(x / soft_cap)`.
    sinks: Tensor | None = None  # float32 [num_heads]: one more score in each softmax, with a value of zero.
    alibi_slopes: Tensor | None = None  # float32 [num_heads]

    def first_visible(self, position: int) -> int:
        """The earliest position that the query at `position` sees."""
        in_window = position + 1 - self.window if self.window else 0
        return max(in_window, position - position % self.chunk if self.chunk else 0)


class Rope(NamedTuple):
    """Each token's rotation of the first `rotary_dim` features of a head, as float32 `[num_tokens, rotary_dim / 2]`.

    Feature `i` pairs with `i + rotary_dim / 2`.
    """

    cos: Tensor
    sin: Tensor


@dataclass
class StateBatch:
    """Which state each sequence of a step carries on. Both tensors are contiguous int32, and no slot comes twice."""

    query_starts: Tensor  # [num_seqs + 1], as in `AttentionBatch`.
    slots: Tensor  # [num_seqs]


class Linear(NamedTuple):
    """Either dimension of `weight` may be the dense one, and the other may have any stride: GPT-2 stores its weights
    transposed, and a part of a merged projection is a slice."""

    weight: Weight  # [out_features, in_features]; for experts [num_experts, out_features, in_features]
    bias: Tensor | None  # [out_features]; for experts [num_experts, out_features]
    adapters: "Adapters | None" = None  # Only a layer stack and `add_adapters` apply them, and experts have none.


class LowRank(NamedTuple):
    """`scale * b(a(x))`. Its dtype may differ from that of the linear to which it is added."""

    a: Linear
    b: Linear
    scale: float


class Adapters(dict[str | None, tuple[LowRank, ...]]):
    """What each LoRA adapter adds to one linear's product, by name. None stands for the active ones."""

    checked: Any = None  # What a backend has found out about them.


@dataclass
class AdapterBatch:
    """Each token's adapter. A name that a linear does not have adds nothing to it."""

    names: Sequence[str | None] = (None,)
    choices: Tensor | None = None  # int32 [num_tokens]: places in `names`. None if all have the first.
    plans: dict[torch.device, Tensor] = field(default_factory=dict)  # What the backend worked out at the first layer.
    _rows: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict)

    def at(self, rows: Tensor) -> "AdapterBatch":
        """Of these tokens alone."""
        if self.choices is None:
            return self
        return AdapterBatch(self.names, self.choices.index_select(0, rows.flatten().to(self.choices.device)))

    def rows_of(self, index: int, device: torch.device) -> Tensor | None:
        """The tokens that have `names[index]`, or None for all of them."""
        if self.choices is None:
            return None
        if (index, device) not in self._rows:
            self._rows[index, device] = (self.choices == index).nonzero().flatten().to(device)
        return self._rows[index, device]


class Norm(NamedTuple):
    """LayerNorm if `centered`, else RMSNorm."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool
    weight_offset: float = 0.0  # Gemma multiplies by `1 + weight`.


class MLP(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation


class Experts(NamedTuple):
    """A token's result is the sum over its `top_k` likeliest experts, weighted by the router's softmax."""

    router: Linear
    mlps: MLP  # Its linears have one more dimension, for the expert.
    top_k: int
    renormalize: bool  # Whether the chosen experts' weights are scaled to add up to 1.


class SelfAttention(NamedTuple):
    """The widths of its heads and the number of key heads are those of the cache's layer."""

    # Side by side, their outputs are all queries, all keys and all values; or, if `interleaved`, the query, key and
    # value of the first head, then those of the second, as in GPT-NeoX.
    projections: tuple[Linear, ...]
    output: Linear
    params: AttentionParams
    cache_layer: int
    interleaved: bool = False
    query_norm: Norm | None = None  # Over each head, before the rotation.
    key_norm: Norm | None = None


class SublayerNorms(NamedTuple):
    """The residual stream `x` becomes `after_sum(x + residual_scale * after(sublayer(before(x))))`."""

    before: Norm | None = None
    after: Norm | None = None
    after_sum: Norm | None = None


class Layer(NamedTuple):
    """A decoder layer as data. Its tensors are the model's own, and all have one dtype, but for `AttentionParams`'
    and the adapters'."""

    attention: SelfAttention
    attention_norms: SublayerNorms
    mlp: MLP | Experts
    mlp_norms: SublayerNorms
    residual_scale: float = 1.0
    is_parallel: bool = False  # Whether the MLP reads the layer's input, and not the sum with attention's result.
    # For a shard of a layer: adds up the ranks' results of each sublayer, and may overwrite its argument.
    all_reduce: Callable[[Tensor], Tensor] | None = None


class TopK(NamedTuple):
    values: Tensor  # float32 [rows, k], best first; among equals, the lowest id first
    token_ids: Tensor  # int64 [rows, k]
    logsumexp: Tensor | None  # float32 [rows], over the whole row


class LayerStack(Protocol):
    def __call__(
        self, hidden: Tensor, blocks: KVBlocks, batch: AttentionBatch, ropes: Sequence[Rope | None],
        rows: Tensor | None, adapters: AdapterBatch | None = None,
    ) -> Tensor:  # fmt: skip
        """Runs some consecutive layers, each with its rope, on `[num_tokens, hidden_size]`. Returns the last one's
        output at `rows`, which are int32 and ascending, or at all tokens. Without `adapters`, the active ones apply."""
