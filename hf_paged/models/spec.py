"""What a model's layers need of the cache."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from hf_paged.ops.operands import SCALE_BYTES, AttentionParams
from hf_paged.ops.selfcheck import HeadShape


class CacheLayer(NamedTuple):
    shape: HeadShape
    device: torch.device


class AttentionCall(NamedTuple):
    """One call of the attention function during a forward."""

    module_name: str
    cache_layer: int
    writes: bool  # False if it reads the keys of an earlier call, as the last layers of Gemma 3n do.
    params: AttentionParams  # Without its tensors, which are read from the model at each step.


class StateSpec(NamedTuple):
    """One tensor that each sequence carries from step to step, in place of keys and values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class MixerCall(NamedTuple):
    """One call of a recurrent or convolutional module during a forward."""

    stock_layers: dict[int, Any]  # The layers of stock's cache that it uses, by index, without their tensors.
    # For each of its tensors: the layer's index, its attribute there, its key in that, and its index in `states`.
    states: tuple[tuple[int, str, int, int], ...]


@dataclass(frozen=True)
class ModelSpec:
    calls: tuple[AttentionCall, ...]
    layers: tuple[CacheLayer, ...]
    dtype: torch.dtype
    num_logits: int
    # If stock's own cache forgets keys that attention would still see, stock's answers differ past this length.
    stock_window: int | None
    # For each of `layers`, the layer of stock's cache that holds the very same keys and values. None if stock's holds
    # anything else, such as latents or states.
    stock_layers: tuple[int, ...] | None
    mixer_calls: tuple[MixerCall, ...]
    states: tuple[StateSpec, ...]
    keeps_rows: bool  # Whether the forward takes a tensor of rows as `logits_to_keep`.

    @property
    def window(self) -> int:
        """No layer sees further back than this. It is 0 if some layer sees everything."""
        reaches = [call.params.window or call.params.chunk for call in self.calls]
        return max(reaches, default=1) if all(reaches) else 0


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[CacheLayer, ...]
    dtype: torch.dtype
    block_size: int
    window: int
    states: tuple[StateSpec, ...]
    is_int8: bool = False  # Whether keys and values are stored in 8 bits. States never are.

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.int8 if self.is_int8 else self.dtype

    @property
    def devices(self) -> set[torch.device]:
        return {part.device for part in self.layers + self.states}

    def block_shape(self, layer: CacheLayer) -> tuple[int, int, int]:
        width = layer.shape.key_dim + layer.shape.value_dim + (SCALE_BYTES if self.is_int8 else 0)
        return layer.shape.num_kv_heads, self.block_size, width

    def block_bytes_on(self, device: torch.device) -> int:
        shapes = (self.block_shape(layer) for layer in self.layers if layer.device == device)
        return sum(heads * tokens * width for heads, tokens, width in shapes) * self.stored_dtype.itemsize

    def state_bytes_on(self, device: torch.device) -> int:
        return sum(prod(state.shape) * state.dtype.itemsize for state in self.states if state.device == device)

    @property
    def block_bytes(self) -> int:
        return sum(map(self.block_bytes_on, self.devices))
