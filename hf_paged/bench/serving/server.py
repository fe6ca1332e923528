"""The settings that every system gets alike, and what we watch while one runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hf_paged.scheduling.output import Counters, Limits
from hf_paged.scheduling.scheduler import Scheduler
from hf_paged.scheduling.sequence import SequenceGroup

SYSTEMS = ("static", "orca-max", "orca-pow2", "orca-oracle", "paged")


@dataclass(frozen=True)
class Server:
    system: str
    kv_tokens: int  # The budget: how many tokens' keys and values the memory holds.
    max_length: int  # The most tokens in a prompt and its output together.
    block_size: int = 16
    preemption: Literal["recompute", "swap"] = "recompute"

    def limits(self, prefix_caching: bool) -> Limits:
        """The engine's defaults for a GPU, except that the swap pool is as large as the cache, as in the paper."""
        num_blocks = self.kv_tokens // self.block_size
        swap_blocks = num_blocks if self.preemption == "swap" else 0
        return Limits(self.block_size, num_blocks, 4096, 256, swap_blocks, prefix_caching, num_blocks)


class Usage(NamedTuple):
    """The memory during one step, in token slots."""

    num_requests: int
    filled: int
    allocated: int
    unshared: int  # What would be allocated if no sequences shared.


class WatchedScheduler(Scheduler[Any], ABC):
    """A scheduler that can stand in for the engine's, and sets `usage` with each plan."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits, Counters())
        self.usage = Usage(0, 0, 0, 0)

    @abstractmethod
    def announce(self, group: SequenceGroup, output_len: int) -> None:
        """Gives the true output length before `add`, which no real scheduler knows.

        Raises `SetupError` if the group can never run.
        """

    @property
    def is_withholding(self) -> bool:
        """Whether finished requests have to wait for their answers."""
        return False
