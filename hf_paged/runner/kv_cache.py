"""The tensors behind the block pool."""

import torch
from torch import Tensor

from hf_paged.models.spec import CacheLayer, CacheLayout
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import KVBlocks


class PagedKVCache(KVBlocks):
    """The keys and values of every layer, in blocks. It starts empty and grows with the work."""

    def __init__(self, layout: CacheLayout, ops: Ops) -> None:
        self.layout = layout
        self._ops = ops
        self._swapped: dict[int, list[Tensor]] = {}
        super().__init__([self._empty(0, layer) for layer in layout.layers], [x.shape.key_dim for x in layout.layers])

    @property
    def num_blocks(self) -> int:
        return self.layers[-1].shape[0]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @property
    def has_swapped(self) -> bool:
        return bool(self._swapped)

    def grow(self, num_blocks: int) -> None:
        # A layer at a time, so that only one is ever held twice.
        for index, old in enumerate(self.layers):
            new = self._empty(num_blocks, self.layout.layers[index])
            new[: len(old)] = old
            self.replace(index, new)

    def release(self) -> None:
        """Give all memory back."""
        self.drop_all_swapped()
        for index, layer in enumerate(self.layout.layers):
            self.replace(index, self._empty(0, layer))

    def swap_out(self, ticket: int, blocks: list[int]) -> None:
        """Keep a copy of `blocks` in host memory: one gather and one transfer a layer."""
        indices = self._indices(blocks)
        saved = self._swapped[ticket] = []
        for layer in self.layers:
            gathered = layer[indices[layer.device]]
            if layer.is_cuda:
                pinned = torch.empty(gathered.shape, dtype=gathered.dtype, device="cpu", pin_memory=True)
                saved.append(pinned.copy_(gathered, non_blocking=True))
            else:
                saved.append(gathered.cpu())

    def swap_in(self, ticket: int, positions: list[int], blocks: list[int]) -> None:
        """Fill `blocks` from these positions of the list that was swapped out, and drop the copy."""
        sources, targets = self._indices(positions), self._indices(blocks)
        for layer, saved in zip(self.layers, self._swapped.pop(ticket), strict=True):
            returned = saved.to(layer.device, non_blocking=layer.is_cuda)
            layer[targets[layer.device]] = returned[sources[layer.device]]

    def drop_swapped(self, ticket: int) -> None:
        self._swapped.pop(ticket, None)

    def drop_all_swapped(self) -> None:
        self._swapped.clear()

    def _indices(self, blocks: list[int]) -> dict[torch.device, Tensor]:
        return {device: torch.tensor(blocks, dtype=torch.int64, device=device) for device in self.layout.devices}

    def _empty(self, num_blocks: int, layer: CacheLayer) -> Tensor:
        # A tensor made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False):
            return self._ops.empty_blocks(
                (num_blocks, *self.layout.block_shape(layer)), self.layout.dtype, layer.device
            )
