"""What a model's layers need of the cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from hf_paged.ops.operands import AttentionParams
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


@dataclass(frozen=True)
class ModelSpec:
    calls: tuple[AttentionCall, ...]
    layers: tuple[CacheLayer, ...]
    dtype: torch.dtype
    num_logits: int
    # If stock's own cache forgets keys that attention would still see, stock's answers differ past this length.
    stock_window: int | None

    @property
    def window(self) -> int:
        """No layer sees further back than this. It is 0 if some layer sees everything."""
        reaches = [call.params.window or call.params.chunk for call in self.calls]
        return max(reaches) if reaches and all(reaches) else 0


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[CacheLayer, ...]
    dtype: torch.dtype
    block_size: int
    window: int

    @property
    def devices(self) -> set[torch.device]:
        return {layer.device for layer in self.layers}

    def block_shape(self, layer: CacheLayer) -> tuple[int, int, int]:
        return layer.shape.num_kv_heads, self.block_size, layer.shape.key_dim + layer.shape.value_dim

    def block_bytes_on(self, device: torch.device) -> int:
        shapes = (self.block_shape(layer) for layer in self.layers if layer.device == device)
        return sum(heads * tokens * width for heads, tokens, width in shapes) * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return sum(map(self.block_bytes_on, self.devices))
