"""The engine's settings."""

import re
from dataclasses import dataclass
from typing import Literal

_UNITS = {"": 1} | {f"{letter}{i}": base**power for i, base in (("", 1000), ("i", 1024))
                    for power, letter in enumerate("kmgt", start=1)}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class PagedConfig:
    """How the cache is sized and the work is batched. The defaults need no tuning; see docs/configuration.md."""

    block_size: int = 16
    cache_memory: str | float | None = None
    num_blocks: int | None = None
    max_batch_tokens: int | None = None
    max_sequences: int = 256
    preemption: Literal["auto", "swap", "recompute"] = "auto"
    swap_blocks: int | None = None
    prefix_caching: bool = True
    frozen_weights: bool = False
    backend: Literal["auto", "cpu", "cuda", "reference"] = "auto"
    speculation: Literal["auto", "off"] = "auto"
    cuda_graphs: bool = True
    kv_cache_dtype: Literal["int8"] | None = None

    def __post_init__(self) -> None:
        if type(self.block_size) is not int or self.block_size not in [2**power for power in range(9)]:
            raise ValueError(f"block_size must be a power of two from 1 to 256, not {self.block_size!r}")
        for name, least in (("num_blocks", 1), ("max_batch_tokens", 1), ("max_sequences", 1), ("swap_blocks", 0)):
            value = getattr(self, name)
            if (value is not None or name == "max_sequences") and (type(value) is not int or value < least):
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        for name, choices in (
            ("preemption", ("auto", "swap", "recompute")),
            ("backend", ("auto", "cpu", "cuda", "reference")),
            ("speculation", ("auto", "off")),
            ("prefix_caching", (True, False)),
            ("frozen_weights", (True, False)),
            ("cuda_graphs", (True, False)),
            ("kv_cache_dtype", (None, "int8")),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.cache_memory is not None:
            if self.num_blocks is not None:
                raise ValueError("cache_memory and num_blocks both size the cache; give only one")
            cache_bytes(self.cache_memory, free_bytes=0)

    @property
    def _is_sized(self) -> bool:
        """Whether the user chose the pool's cap."""
        return self.num_blocks is not None or self.cache_memory is not None


def cache_bytes(cache_memory: str | float, free_bytes: int) -> int:
    if isinstance(cache_memory, str):
        size = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?|)b", cache_memory.strip().lower())
        if size and float(size[1]) > 0:
            return int(float(size[1]) * _UNITS[size[2]])
    elif type(cache_memory) in (int, float) and 0 < cache_memory <= 1:
        return int(cache_memory * free_bytes)
    raise ValueError(
        f"cache_memory must be a size such as '2GiB' or a fraction of free memory such as 0.5, not {cache_memory!r}"
    )
