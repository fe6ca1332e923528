"""What the report times: one job, done our way and torch's."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    torchs: Callable[[], object]
    num_bytes: int  # That ours cannot avoid reading or writing.


def model_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
