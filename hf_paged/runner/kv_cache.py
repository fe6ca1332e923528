"""The tensors behind the block pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_paged.models.spec import CacheLayer, CacheLayout, StateSpec
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import AttentionBatch, KVBlocks
from hf_paged.ops.transfer import upload

# For each layer, some tokens' keys and values as `[tokens, heads, features]`.
KeysAndValues = list[tuple[Tensor, Tensor]]


class PagedKVCache(KVBlocks):
    """The keys and values of every layer in blocks, and a hybrid's states. It starts empty and grows with the work."""

    def __init__(self, layout: CacheLayout, ops: Ops) -> None:
        self.layout = layout
        self._ops = ops
        self._swapped: dict[int, list[Tensor]] = {}
        self.num_blocks = 0
        self.states = [self._empty_states(0, state) for state in layout.states]  # Each is `[slots, ...]`.
        layers = [self._empty(0, layer) for layer in layout.layers]
        super().__init__(layers, [layer.shape.key_dim for layer in layout.layers], layout.dtype)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers + self.states)

    @property
    def has_swapped(self) -> bool:
        return bool(self._swapped)

    def grow(self, num_blocks: int) -> None:
        # A layer at a time, so that only one is ever held twice.
        self.checked.clear()
        for index, old in enumerate(self.layers):
            new = self._empty(num_blocks, self.layout.layers[index])
            if len(old):
                new[: len(old)] = old
                if old.is_cuda:  # It may have been allocated on another stream, which would reuse it before the copy.
                    old.record_stream(torch.cuda.current_stream(old.device))
            self.layers[index] = new
        self.update_addresses()
        self.num_blocks = num_blocks

    def prepare_states(self, num_slots: int, copies: list[int], new_slots: list[int]) -> None:
        """Make room for `num_slots`, copy the (source, target) pairs, and then start the new slots from zero."""
        if self.states and (copies or new_slots):
            sources, targets, fresh = map(self._indices, (copies[::2], copies[1::2], new_slots))
        for index, states in enumerate(self.states):
            if num_slots > len(states):
                self.states[index] = self._empty_states(num_slots + num_slots // 4, self.layout.states[index])
                self.states[index][: len(states)] = states
            if copies:
                self.states[index][targets[states.device]] = self.states[index][sources[states.device]]
            if new_slots:
                self.states[index].index_fill_(0, fresh[states.device], 0)

    def read(self, blocks: Sequence[int], start: int, end: int) -> KeysAndValues:
        """Copies of a sequence's keys and values at the positions from `start` to `end`."""
        slots = self._slots(blocks, start, end)
        return [self._ops.read_kv(self, index, slots.to(layer.device)) for index, layer in enumerate(self.layers)]

    def write(self, blocks: Sequence[int], layers: KeysAndValues) -> None:
        """Fill a sequence's first positions."""
        count, batches = len(layers[0][0]), {}
        for device in self.layout.devices:
            columns = self._slots(blocks, 0, count), [0, count], [count], [0], blocks
            slots, starts, lengths, table_starts, table = (
                torch.as_tensor(x, dtype=torch.int32, device=device) for x in columns
            )
            batches[device] = AttentionBatch(slots, starts, lengths, table_starts, table, count)
        for index, (layer, pair) in enumerate(zip(self.layers, layers, strict=True)):
            key, value = (x.to(layer.device, self.layout.dtype) for x in pair)
            self._ops.write_kv(key, key, value, self, index, batches[layer.device], None)

    def release(self) -> None:
        """Give all memory back."""
        self.drop_all_swapped()
        self.num_blocks = 0
        self.states = [self._empty_states(0, state) for state in self.layout.states]
        self.checked.clear()
        # The addresses are left to `grow`. A write on this caller's stream could land after that of the next pool.
        self.layers[:] = [self._empty(0, layer) for layer in self.layout.layers]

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
        indices = torch.tensor(blocks, dtype=torch.int64, device="cpu")
        return {device: upload(indices, device) for device in self.layout.devices}

    def _empty(self, num_blocks: int, layer: CacheLayer) -> Tensor:
        # A tensor made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False):
            return self._ops.empty_blocks(
                (num_blocks, *self.layout.block_shape(layer)), self.layout.stored_dtype, layer.device
            )

    def _empty_states(self, num_slots: int, state: StateSpec) -> Tensor:
        with torch.inference_mode(False):
            return self._ops.empty_blocks((num_slots, *state.shape), state.dtype, state.device)

    def _slots(self, blocks: Sequence[int], start: int, end: int) -> Tensor:
        positions, size = torch.arange(start, end, device="cpu"), self.layout.block_size
        return torch.tensor(blocks, device="cpu")[positions // size] * size + positions % size
