"""How large the cache may be, how it grows, and what gives way when memory runs out."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from hf_paged.config import PagedConfig, cache_bytes
from hf_paged.models.spec import CacheLayout
from hf_paged.runner.kv_cache import PagedKVCache
from hf_paged.scheduling.block_pool import BlockPool
from hf_paged.scheduling.output import Limits, SchedulerOutput
from hf_paged.scheduling.scheduler import Scheduler

_HOST_SHARE = 0.5
_GPU_SHARE = 0.9
_AHEAD = 4  # On a card each growth copies the pool, so it takes up to this many times what is needed at once.
_SWAP_BYTES = 4 << 30
# What finished requests may leave in a pool that the user did not size, for later ones to find.
_RETAINED_BYTES = {False: 64 << 20, True: 1 << 30}  # By `frozen_weights`.
_RETAINED_BLOCKS = 1 << 14  # A small model's blocks take less memory than the index of their prefixes.
# Generous counts of the copies alive at once: of a token's hidden state in a layer, and of a row of logits.
_HIDDEN_COPIES = 24
_LOGIT_COPIES = 6
# For cgroups of version 2 and 1: the folder of the hierarchy, the limit's file, and the field for memory in use.
_CGROUP_FILES = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def plan_limits(config: PagedConfig, layout: CacheLayout, vocab_size: int, num_processes: int = 1) -> Limits:
    """`num_processes` is how many processes share the host memory that is free now."""
    on_cpu = all(device.type == "cpu" for device in layout.devices)
    max_batch_tokens = config.max_batch_tokens or (512 if on_cpu else 4096)
    width = max((layer.shape.num_heads * layer.shape.key_dim for layer in layout.layers), default=0)
    activation_bytes = max_batch_tokens * width * _HIDDEN_COPIES * layout.dtype.itemsize
    activation_bytes += config.max_sequences * vocab_size * _LOGIT_COPIES * 4
    num_blocks, max_sequences = _what_fits(config, layout, activation_bytes, num_processes)
    if num_blocks < 1:
        raise ValueError(
            f"the cache has no room for one block of {layout.block_bytes} bytes; free memory or raise cache_memory"
        )
    num_blocks = min(num_blocks, (2**31 - 1) // layout.block_size)  # Slots are int32.

    # On a CPU a swapped block would take the very memory that the cap is there to save.
    prefers_recompute = config.preemption == "auto" and on_cpu and config.swap_blocks is None
    if layout.states or prefers_recompute or config.preemption == "recompute":
        swap_blocks = 0
    elif config.swap_blocks is None:
        swap_blocks = min(_SWAP_BYTES, free_host_bytes() // (4 * num_processes)) // layout.block_bytes
    else:
        swap_blocks = config.swap_blocks
    retained = min(_RETAINED_BYTES[config.frozen_weights] // max(1, layout.block_bytes), _RETAINED_BLOCKS)
    return Limits(
        layout.block_size,
        num_blocks,
        max_batch_tokens,
        max_sequences,
        swap_blocks,
        config.prefix_caching and not layout.states,  # A prefix's blocks are of no use without the state after it.
        num_blocks if config._is_sized else retained,
        layout.window,
        bool(layout.states),
    )


def grown_size(cache: PagedKVCache, pool: BlockPool, most_needed: int) -> int:
    """How many blocks the cache should hold, so that all which the pool has handed out have memory behind them."""
    if pool.num_touched <= cache.num_blocks:
        return cache.num_blocks
    # Host memory costs nothing until it is written, so there the cache takes at once all that it may need.
    expected = most_needed if all(layer.is_cpu for layer in cache.layers) else _AHEAD * pool.num_touched
    return min(pool.num_blocks, max(2 * cache.num_blocks, pool.num_touched, min(expected, most_needed)))


def shrunk_limits(
    scheduler: Scheduler[Any], cache: PagedKVCache, failed: SchedulerOutput[Any], most_needed: int
) -> Limits:
    """Limits under which a step that ran out of memory needs less: a smaller step if possible, else fewer blocks."""
    limits, size = scheduler.limits, grown_size(cache, scheduler.pool, most_needed)
    widest = max((len(chunk.group.sequences) for chunk in failed.chunks), default=1)
    if size == cache.num_blocks and failed.num_tokens > widest:
        budget = failed.num_tokens // 2
        return replace(limits, max_batch_tokens=budget, max_sequences=min(limits.max_sequences, budget))
    return replace(limits, num_blocks=size * 3 // 4)


def _what_fits(config: PagedConfig, layout: CacheLayout, activation_bytes: int, num_processes: int) -> tuple[int, int]:
    """How many blocks, and how many sequences at once. A hybrid's states may take up to half of the cache's memory."""
    if config.num_blocks and not layout.states:
        return config.num_blocks, config.max_sequences
    if isinstance(config.cache_memory, str):
        budgets = [(cache_bytes(config.cache_memory, 0), layout.devices)]
    else:
        budgets = [(_budget(config.cache_memory, x, activation_bytes, num_processes), {x}) for x in layout.devices]
    sizes = [
        (budget, sum(map(layout.block_bytes_on, on)), sum(map(layout.state_bytes_on, on))) for budget, on in budgets
    ]
    max_sequences = min([config.max_sequences] + [max(1, budget // 2 // state) for budget, _, state in sizes if state])
    fits = [(budget - max_sequences * state) // block for budget, block, state in sizes if block]
    return config.num_blocks or min(fits, default=2**31), max_sequences


def _budget(share: float | None, device: torch.device, activation_bytes: int, num_processes: int) -> int:
    if device.type != "cuda":
        return cache_bytes(share or _HOST_SHARE, free_host_bytes() // num_processes)
    # Memory that torch has cached is ours to use, though the driver counts it as taken.
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return cache_bytes(share or _GPU_SHARE, max(free - activation_bytes, free // 4))


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """What is available, within the limits of this process's control group and of every group that contains it."""
    free, own = int(psutil.virtual_memory().available), {}
    with suppress(OSError):  # Only Linux has control groups.
        entries = (line.split(":", 2) for line in membership.read_text().splitlines())
        own = {name: path for _, names, path in entries for name in names.split(",")}
    for hierarchy, limit_file, used_field in _CGROUP_FILES:
        group = Path(own.get(hierarchy, "").lstrip("/"))
        for folder in (cgroup / hierarchy / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # This group has no limit.
                limit = int((folder / limit_file).read_text())
                free = min(free, limit)
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free = min(free, max(0, limit - int(stats.get(used_field, 0))))
    return free
