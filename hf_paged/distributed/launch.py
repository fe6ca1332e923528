"""Joining the processes that a launcher started."""

import os
import shlex
import sys
from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import distributed

from hf_paged.distributed.tp_group import TPGroup

# Set by a program that starts its own ranks. It is called once the model is known to split that many ways, and must
# set up the default process group.
rank_starter: ContextVar[Callable[[], None] | None] = ContextVar("rank_starter", default=None)


def num_launched() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def is_launched(tp_size: int) -> bool:
    return num_launched() == tp_size and (distributed.is_initialized() or rank_starter.get() is None)


def choose_device(tp_size: int, wants_cpu: bool) -> torch.device:
    """A GPU for each rank, if the machine has any."""
    if wants_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not torch.cuda.is_available():
        return torch.device("cpu")
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1 if distributed.is_initialized() else tp_size))
    if needed > (count := torch.cuda.device_count()):
        raise ValueError(
            f"{needed} ranks on this machine need a GPU each, and it has {count}; use fewer ranks, more machines, or "
            "CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device()))


def start_ranks(tp_size: int) -> None:
    if start := rank_starter.get():
        return start()
    script = shlex.join(sys.argv) if sys.argv[0].endswith(".py") else "SCRIPT.py"
    advice = f"Pass tp_size={num_launched()}, or start" if num_launched() > 1 else "Start"
    raise ValueError(
        f"tp_size={tp_size} needs {tp_size} processes, and this run has {num_launched()}. {advice} it with "
        f"`torchrun --standalone --nproc-per-node {tp_size} {script}` or "
        f"`accelerate launch --multi_gpu --num_processes {tp_size} {script}` (which works on CPUs too)"
    )


def join_tp_group(device: torch.device) -> TPGroup:
    from accelerate import PartialState

    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Before any group starts, or every rank would open a context on GPU 0.
    if not distributed.is_initialized():
        PartialState(cpu=device.type == "cpu", backend=backend)
    if not distributed.is_initialized():  # An earlier `Accelerator()` on a CPU has settled on a world of one.
        distributed.init_process_group(backend)
    return TPGroup(device)
