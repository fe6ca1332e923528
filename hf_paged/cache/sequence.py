"""A sequence's tokens and block table, with the paper's fork and free."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from hf_paged.cache.block_pool import BlockPool


class Sequence:
    """The first `num_computed` tokens have their keys and values in `blocks`; the rest are the work it is owed.

    Sequences share blocks by content only under the same `namespace`, which stands for everything besides the
    tokens that the contents depend on.
    """

    __slots__ = ("_keys", "blocks", "namespace", "num_computed", "prompt_index", "tokens")

    def __init__(self, tokens: Iterable[int], namespace: bytes, prompt_index: int = 0) -> None:
        self.tokens = array("i", tokens)
        self.namespace = namespace
        self.prompt_index = prompt_index
        self.blocks = array("i")
        self.num_computed = 0
        self._keys: list[bytes] = []

    def block_key(self, index: int, block_size: int) -> bytes:
        """A digest of the namespace and every token up to the end of a full block."""
        keys = self._keys
        while len(keys) <= index:
            start = len(keys) * block_size
            parent = keys[-1] if keys else sha256(self.namespace).digest()
            keys.append(sha256(parent + self.tokens[start : start + block_size].tobytes()).digest())
        return keys[index]

    def fork(self, pool: BlockPool) -> "Sequence":
        child = Sequence(self.tokens, self.namespace, self.prompt_index)
        child.blocks, child.num_computed, child._keys = self.blocks[:], self.num_computed, self._keys[:]
        pool.share(self.blocks)
        return child

    def free(self, pool: BlockPool) -> None:
        # Last block first: a prefix is of no use without its start, so the start is evicted last.
        pool.release(reversed(self.blocks))
        self.forget_blocks()

    def extend_namespace(self, suffix: bytes) -> None:
        self.namespace += suffix
        self._keys = []

    def forget_blocks(self) -> None:
        self.blocks = array("i")
        self.num_computed = 0
