"""Turning a `PagedConfig` and the memory that is free now into the scheduler's limits."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from hf_paged.cache.kv_cache import CacheLayout
from hf_paged.engine.config import PagedConfig, cache_bytes
from hf_paged.engine.plan import Limits

_HOST_SHARE = 0.5
_GPU_SHARE = 0.9
_SWAP_BYTES = 4 << 30
# What finished requests may leave in a pool that the user did not size, for later ones to find.
_RETAINED_BYTES = {False: 64 << 20, True: 1 << 30}  # By `frozen_weights`.
# Generous counts of the copies alive at once: of a token's hidden state in a layer, and of a row of logits.
_HIDDEN_COPIES = 24
_LOGIT_COPIES = 6
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def plan_limits(config: PagedConfig, layout: CacheLayout, vocab_size: int, num_local_ranks: int = 1) -> Limits:
    """The ranks on one machine share its host memory."""
    on_cpu = all(device.type == "cpu" for device in layout.devices)
    max_batch_tokens = config.max_batch_tokens or (512 if on_cpu else 4096)
    activation_bytes = max_batch_tokens * layout.num_heads * layout.head_dim * _HIDDEN_COPIES * layout.dtype.itemsize
    activation_bytes += config.max_sequences * vocab_size * _LOGIT_COPIES * 4
    num_blocks = config.num_blocks or _blocks_that_fit(config.cache_memory, layout, activation_bytes, num_local_ranks)
    if num_blocks < 1:
        raise ValueError(
            f"the cache has no room for one block of {layout.block_bytes} bytes; free memory or raise cache_memory"
        )
    num_blocks = min(num_blocks, (2**31 - 1) // layout.block_size)  # Slots are int32.

    # On a CPU a swapped block would take the very memory that the cap is there to save.
    if config.preemption == "recompute" or (config.preemption == "auto" and on_cpu and config.swap_blocks is None):
        swap_blocks = 0
    elif config.swap_blocks is None:
        swap_blocks = min(_SWAP_BYTES, free_host_bytes() // (4 * num_local_ranks)) // layout.block_bytes
    else:
        swap_blocks = config.swap_blocks
    retained = num_blocks if config._is_sized else _RETAINED_BYTES[config.frozen_weights] // layout.block_bytes
    return Limits(
        layout.block_size,
        num_blocks,
        max_batch_tokens,
        config.max_sequences,
        swap_blocks,
        config.prefix_caching,
        retained,
    )


def _blocks_that_fit(
    cache_memory: str | float | None, layout: CacheLayout, activation_bytes: int, num_local_ranks: int
) -> int:
    if isinstance(cache_memory, str):
        return cache_bytes(cache_memory, 0) // layout.block_bytes
    fits = []
    for device, num_layers in Counter(layout.devices).items():
        if device.type == "cuda":
            # Memory that torch has cached is ours to use, though the driver counts it as taken.
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free, share = torch.cuda.mem_get_info(device)[0] + cached, _GPU_SHARE
            free = max(free - activation_bytes, free // 4)
        else:
            free, share = free_host_bytes() // num_local_ranks, _HOST_SHARE
        fits.append(cache_bytes(cache_memory or share, free) // (num_layers * layout.layer_block_bytes))
    return min(fits)


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What is available, within a container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    for limit_file, stat_file, used_field in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # No such limit.
            limit = int((cgroup / limit_file).read_text())
            stats = dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())
            free = min(free, max(0, limit - int(stats[used_field])))
    return free
