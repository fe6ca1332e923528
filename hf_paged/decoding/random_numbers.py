"""Random numbers that depend only on a seed, a stream and a position, so that no batch or preemption disturbs them."""

from hashlib import blake2b
from struct import Struct

_unpack = Struct("<Q").unpack


class RandomStream:
    __slots__ = ("_prefix",)

    def __init__(self, seed: int, stream: int) -> None:
        self._prefix = blake2b(f"{seed:x}/{stream}/".encode(), digest_size=8)

    def uniform(self, position: int) -> float:
        """53 random bits, as a number in [0, 1)."""
        digest = self._prefix.copy()
        digest.update(b"%d" % position)
        bits: int = _unpack(digest.digest())[0]
        return (bits >> 11) * 2.0**-53

    def bits(self, position: int) -> int:
        return int(self.uniform(position) * 2**53)
