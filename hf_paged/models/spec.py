"""What a model's layers need of the cache."""

from dataclasses import dataclass

import torch

from hf_paged.ops.selfcheck import HeadShape


@dataclass(frozen=True)
class CacheLayout:
    devices: tuple[torch.device, ...]  # One a layer.
    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_size: int

    @property
    def head_shape(self) -> HeadShape:
        return HeadShape(self.dtype, self.num_heads, self.num_kv_heads, self.head_dim, self.block_size)

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        return 2, self.num_kv_heads, self.block_size, self.head_dim

    @property
    def layer_block_bytes(self) -> int:
        return 2 * self.num_kv_heads * self.block_size * self.head_dim * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.layer_block_bytes * len(self.devices)
