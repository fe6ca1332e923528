"""Which heads, MLP features and tokens each rank holds."""

from dataclasses import dataclass
from enum import Enum
from math import gcd

# Tensor cores want widths that are multiples of this.
_ALIGNMENT = 8


class Split(Enum):
    """How a module's weight is divided: by which of a `Partition`'s ranges, along which dimension."""

    QUERY = "query", 0
    KEY_VALUE = "key_value", 0
    ATTENTION_OUTPUT = "query", 1
    MLP_INPUT = "mlp", 0
    MLP_OUTPUT = "mlp", 1
    VOCABULARY = "vocabulary", 0

    @property
    def dim(self) -> int:
        return self.value[1]


@dataclass(frozen=True)
class Widths:
    """Of the whole model."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp: int
    vocabulary: int

    @property
    def max_ranks(self) -> int:
        return min(self.num_heads, self.mlp, self.vocabulary)


class Partition:
    """One rank's share. The ranges count features, not heads."""

    def __init__(self, widths: Widths, rank: int, num_ranks: int) -> None:
        heads, kv_heads = _heads(widths.num_heads, widths.num_kv_heads, num_ranks)[rank]
        self.num_heads, self.num_kv_heads = len(heads), len(kv_heads)
        self.query = _scaled(heads, widths.head_dim)
        self.key_value = _scaled(kv_heads, widths.head_dim)
        self.mlp = aligned_parts(widths.mlp, num_ranks)[rank]
        self.vocabulary = aligned_parts(widths.vocabulary, num_ranks)[rank]

    def index(self, split: Split) -> tuple[slice, ...]:
        """Picks this rank's part out of a whole weight."""
        part = getattr(self, split.value[0])
        return *[slice(None)] * split.dim, slice(part.start, part.stop)


def aligned_parts(width: int, num_parts: int) -> list[range]:
    unit = gcd(width, _ALIGNMENT) if width >= _ALIGNMENT * num_parts else 1
    return [_scaled(part, unit) for part in _even_parts(width // unit, num_parts)]


def _heads(num_heads: int, num_kv_heads: int, num_ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. The kernels need all of a rank's KV heads to serve equally many queries, so
    a rank gets either whole groups or part of one."""
    group = num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        return [(_scaled(kv_heads, group), kv_heads) for kv_heads in _even_parts(num_kv_heads, num_ranks)]
    return [
        (range(kv_head * group + part.start, kv_head * group + part.stop), range(kv_head, kv_head + 1))
        for kv_head, ranks in enumerate(_even_parts(num_ranks, num_kv_heads))
        for part in _even_parts(group, len(ranks))
    ]


def _even_parts(count: int, num_parts: int) -> list[range]:
    """The first is never the larger, since rank 0 also schedules and samples."""
    return [range(count * part // num_parts, count * (part + 1) // num_parts) for part in range(num_parts)]


def _scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)
