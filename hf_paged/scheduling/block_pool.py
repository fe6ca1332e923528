"""The one owner of block ids, their reference counts and the prefix index."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any


class BlockPool:
    """Hands out the ids below `num_blocks`, reusing freed ones first so that memory follows the work.

    A block published under a key keeps its contents once nobody holds it, until it is evicted, least recently used
    first. `num_retained` such blocks may take memory of their own; past that, new work evicts them.
    """

    def __init__(self, num_blocks: int, num_retained: int = 0) -> None:
        self.num_blocks = num_blocks
        self.num_retained = num_retained
        self.num_used = 0
        self.ref_counts: list[int] = []  # One for every id handed out so far.
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self._notes: dict[bytes, Any] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    @property
    def num_touched(self) -> int:
        """How many blocks need memory behind them."""
        return len(self.ref_counts)

    @property
    def num_cached(self) -> int:
        """How many blocks nobody holds, but a later prompt can still find."""
        return len(self._evictable)

    def is_cached(self, block: int) -> bool:
        return block in self._evictable

    def allocate(self) -> int:
        assert self.num_free > 0
        if self._free:
            block = self._free.pop()
        elif self.num_touched < self.num_blocks and len(self._evictable) <= self.num_retained:
            block = self.num_touched
            self.ref_counts.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            key = self._key_by_block.pop(block)
            del self._block_by_key[key]
            self._notes.pop(key, None)
        self.ref_counts[block] = 1
        self.num_used += 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        ref_counts = self.ref_counts
        for block in blocks:
            if not ref_counts[block]:
                del self._evictable[block]
                self.num_used += 1
            ref_counts[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        ref_counts = self.ref_counts
        for block in blocks:
            ref_counts[block] -= 1
            if not ref_counts[block]:
                self.num_used -= 1
                if block in self._key_by_block:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block for reuse. Its contents must be there before the next attention reads them."""
        if key not in self._block_by_key and block not in self._key_by_block:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def find(self, key: bytes) -> int | None:
        return self._block_by_key.get(key)

    def attach_note(self, key: bytes, note: Any) -> None:
        """Keep something for as long as a block is published under this key."""
        if key in self._block_by_key:
            self._notes[key] = note

    def find_note(self, key: bytes) -> Any:
        return self._notes.get(key)
