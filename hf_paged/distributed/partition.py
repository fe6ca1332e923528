"""Which heads, MLP features and tokens each rank holds."""

from math import gcd
from typing import NamedTuple

# Tensor cores want widths that are multiples of this.
ALIGNMENT = 8


class Cut(NamedTuple):
    """A rank's part of a tensor: these ranges along `dim`, end to end. Merged projections have several."""

    dim: int
    ranges: tuple[range, ...]

    @property
    def indices(self) -> list[int]:
        return [index for part in self.ranges for index in part]


def aligned_parts(width: int, num_parts: int, alignment: int = ALIGNMENT) -> list[range]:
    unit = gcd(width, alignment) if width >= alignment * num_parts else 1
    return [scaled(part, unit) for part in _even_parts(width // unit, num_parts)]


def head_parts(num_heads: int, num_kv_heads: int, num_ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. The kernels need all of a rank's KV heads to serve equally many queries, so
    a rank gets either whole groups or part of one."""
    group = num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        return [(scaled(kv_heads, group), kv_heads) for kv_heads in _even_parts(num_kv_heads, num_ranks)]
    return [
        (range(kv_head * group + part.start, kv_head * group + part.stop), range(kv_head, kv_head + 1))
        for kv_head, ranks in enumerate(_even_parts(num_ranks, num_kv_heads))
        for part in _even_parts(group, len(ranks))
    ]


def _even_parts(count: int, num_parts: int) -> list[range]:
    """The first is never the larger, since rank 0 also schedules and samples."""
    return [range(count * part // num_parts, count * (part + 1) // num_parts) for part in range(num_parts)]


def scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)


def shifted(part: range, offset: int) -> range:
    return range(part.start + offset, part.stop + offset)
