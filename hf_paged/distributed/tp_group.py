"""The ranks that share a model, and the collectives between them."""

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from hf_paged.distributed.heartbeat import FOREVER, Heartbeat, RankFailure, sever

_SILENCE_BETWEEN_MACHINES = timedelta(seconds=7)
_WAIT_SLICE = timedelta(seconds=0.5)
_VERDICT_SECONDS = 3
# The receivers of a broadcast must know its size. So a message starts in a frame of fixed size, which also holds its
# length, and the rest follows in a second broadcast if need be.
_FRAME_BYTES = 4096
_LENGTH_BYTES = 8


class TPGroup:
    """All ranks of the default process group, with groups of its own, so that its traffic never meets the script's.

    Messages always go by gloo: a rank that waits for one must sleep, and one that waits in NCCL keeps its GPU and a
    core spinning.
    """

    has_formed = False  # Whether this process has ever had a heartbeat, by which ranks hear of each other's failure.

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.device = device
        self.num_local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.calls: Counter[str] = Counter()  # By collective. A replayed CUDA graph adds nothing.
        self.bytes: Counter[str] = Counter()
        self._stepper: int | None = None
        # Launchers such as srun do not say whether the ranks share a machine.
        patience = FOREVER if os.environ.get("LOCAL_WORLD_SIZE") == str(self.size) else _SILENCE_BETWEEN_MACHINES
        groups: list[Any] = [distributed.new_group(backend="gloo", timeout=FOREVER) for _ in range(2)]
        self.heartbeat = Heartbeat(groups[0], patience)
        TPGroup.has_formed = True
        self._host = self._devices = groups[1]
        weakref.finalize(self, _leave, self.heartbeat, self.rank, groups, os.getpid())
        if device.type == "cuda":
            # `device_id` connects the ranks now: that could not happen while a graph is being captured.
            self._devices = distributed.new_group(backend="nccl", device_id=device)
            _keep_from_shutdown(self._devices)
            # Aborting frees a stream that waits for a lost rank, but returns only once the graphs are gone.
            self.heartbeat.run_at_end(self._devices.abort)

    def check(self) -> None:
        if self.heartbeat.cause:
            raise RankFailure(self.heartbeat.cause)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Work that no rank can leave without stranding the others, who are told why if one does."""
        try:
            yield
        except BaseException as error:
            self.heartbeat.end(_describe(self.rank, error))
            self.heartbeat.wait_until_told()
            raise

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """The model's collectives run only in here, where all ranks are known to hold the same tokens."""
        self._stepper = threading.get_ident()
        try:
            yield
            if self.device.type == "cuda" and self.rank == 0:
                # An aborted collective leaves garbage, and no token may be chosen from that.
                torch.cuda.current_stream(self.device).synchronize()
                self.check()
        finally:
            self._stepper = None

    def send(self, message: bytes) -> None:
        """From rank 0 to all others."""
        framed = len(message).to_bytes(_LENGTH_BYTES, "little") + message
        data = torch.frombuffer(bytearray(framed.ljust(_FRAME_BYTES)), dtype=torch.uint8)
        self._broadcast(data[:_FRAME_BYTES])
        if len(data) > _FRAME_BYTES:
            self._broadcast(data[_FRAME_BYTES:])

    def receive(self) -> bytes:
        framed = self._receive_bytes(_FRAME_BYTES)
        if (end := _LENGTH_BYTES + int.from_bytes(framed[:_LENGTH_BYTES], "little")) > _FRAME_BYTES:
            framed += self._receive_bytes(end - _FRAME_BYTES)
        return framed[_LENGTH_BYTES:end]

    def wait_for_all(self) -> None:
        self.compare([0])

    def compare(self, values: list[int]) -> list[list[int]]:
        """Every rank's values."""
        own = torch.tensor(values, dtype=torch.int64, device="cpu")
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        self._run(distributed.all_gather, own, everyone, own, group=self._host)
        return [row.tolist() for row in everyone]

    def sum(self, part: Tensor) -> Tensor:
        """The sum over all ranks, which may overwrite `part`."""
        self._check_stepping()
        part = part.contiguous()
        self._run(distributed.all_reduce, part, part, group=self._devices)
        return part

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        """On rank 0 all ranks' parts side by side, and elsewhere the rank's own."""
        self._check_stepping()
        if not part.numel():
            return part.new_empty((*part.shape[:-1], sum(widths)))
        padded = functional.pad(part, (0, max(widths) - part.shape[-1])).contiguous()  # A gather takes one shape.
        parts = [torch.empty_like(padded) for _ in widths] if self.rank == 0 else []
        self._run(distributed.gather, padded, padded, parts, dst=0, group=self._devices)
        return torch.cat([x[..., :width] for x, width in zip(parts, widths, strict=True)], -1) if parts else part

    def _check_stepping(self) -> None:
        if self._stepper != threading.get_ident():
            raise RuntimeError(
                "a sharded model runs only through generate() and its engine: each rank holds a slice of the weights. "
                "For forward() or training, load it with tp_size=1"
            )

    def _receive_bytes(self, count: int) -> bytes:
        return self._broadcast(torch.empty(count, dtype=torch.uint8, device="cpu")).numpy().tobytes()

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._run(distributed.broadcast, tensor, tensor, src=0, group=self._host)
        return tensor

    def _run(self, collective: Any, payload: Tensor, *arguments: Any, **where: Any) -> None:
        self.check()
        self.calls[collective.__name__] += 1
        self.bytes[collective.__name__] += payload.nbytes
        try:
            if payload.is_cuda:
                collective(*arguments, **where)  # It only joins the stream, so it can be captured.
            else:
                self._wait(collective(*arguments, **where, async_op=True))
        except RuntimeError as error:
            if not self.heartbeat.has_ended.wait(_VERDICT_SECONDS):  # It knows which rank it was, and why.
                raise
            raise RankFailure(self.heartbeat.cause) from (error if payload.is_cuda else None)

    def _wait(self, work: Any) -> None:
        """In slices, so that Ctrl-C gets through."""
        try:
            while True:
                # Rank 0 may end right after its last message, which then gets one more slice to arrive.
                had_ended = self.heartbeat.cause is not None
                with suppress(RuntimeError):
                    work.wait(_WAIT_SLICE)
                if work.is_completed():
                    work.wait()
                    return
                if had_ended:
                    self.check()
        except BaseException:
            sever(self._host)
            raise


def _keep_from_shutdown(group: Any) -> None:
    """The script's `destroy_process_group()` shuts down every group that torch has a name for, and NCCL would wait
    there until the graphs that hold its collectives are gone. This group ends with the heartbeat instead."""
    del distributed.distributed_c10d._world.pg_names[group]


def _describe(rank: int, error: BaseException) -> str:
    return f"rank {rank} raised {type(error).__name__}: {error}".removesuffix(": ")


def _leave(heartbeat: Heartbeat, rank: int, groups: list[Any], process_id: int) -> None:
    """Runs when the model is freed or the script ends."""
    if os.getpid() != process_id:
        return
    uncaught = getattr(sys, "last_value", None)
    ended = f"rank {rank} has ended or dropped the model; every rank must make the same calls"
    heartbeat.end(_describe(rank, uncaught) if uncaught else ended)
    heartbeat.wait_until_told()
    while groups:
        with suppress(ValueError, AssertionError):  # The script has destroyed all groups already.
            distributed.destroy_process_group(groups.pop())
