"""Running a command on one rank or several."""

from collections.abc import Callable
from typing import Any

from hf_paged.cli.parsing import UserError


def run_sharded(num_shard: int, load: Callable[[int], Any], lead: Callable[[Any], int]) -> int:
    """Every rank calls `load(tp_size)`. Only the first calls `lead(model)`, and the others follow its steps."""
    if num_shard != 1:
        raise UserError("--num-shard must be 1")
    return lead(load(1))
