"""Several copies of the model, each in a process of its own, with a GPU or a set of cores to itself."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from hf_paged.rows.answer import Answer
from hf_paged.rows.ordering import Findings, room_in
from hf_paged.rows.row import JobError, RowFailed
from hf_paged.rows.task import Task

if TYPE_CHECKING:
    from hf_paged.rows.answerer import Answerer

_START = "import sys; sys.path[:] = sys.argv[2:]; from hf_paged.rows.replicas import serve; serve(int(sys.argv[1]))"


class Replicas:
    """It is one of `ordering.Workers`. `load` is pickled, and called in each process. Close it when done."""

    def __init__(self, count: int, load: Callable[[], "Answerer"]) -> None:
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self._num_held: dict[Connection, int] = {}
        try:
            for number, cores in enumerate(core_sets(_usable_cores(), count)):
                self._send(self._start(len(cores)), (number, count, [cpu for core in cores for cpu in core], load))
            unready = set(self._processes)
            while unready:
                link, (self._own_capacity, self.dtype, self.backend) = self._receive()
                unready.remove(link)
        except BaseException:
            self.close()
            raise
        self.capacity: int = count * self._own_capacity

    def check(self, tasks: list[Task]) -> None:
        self._ask_the_first("check", tasks)

    def findings(self) -> Findings:
        findings: Findings = self._ask_the_first("findings")
        return findings

    def room(self) -> int:
        # While one is idle it gets a few rows at a time, so that a short input is shared out too.
        return min(room_in(self._own_capacity, least := min(self._num_held.values())), 1 + least // 4)

    def add(self, tasks: list[tuple[int, Task]]) -> None:
        link = min(self._num_held, key=self._num_held.__getitem__)
        self._num_held[link] += len(tasks)
        self._send(link, ("add", tasks))

    def next_done(self) -> tuple[int, Answer | JobError]:
        link, (number, outcome) = self._receive()
        self._num_held[link] -= 1
        return number, outcome

    def close(self) -> None:
        for link, process in self._processes.items():
            process.kill()  # It holds nothing that is worth a clean exit.
            process.wait()
            link.close()

    def _start(self, num_threads: int) -> Connection:
        link, far_end = Pipe()
        with far_end:
            self._processes[link] = subprocess.Popen(
                [sys.executable, "-c", _START, str(far_end.fileno()), *sys.path],
                env={"OMP_NUM_THREADS": str(num_threads)} | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # Ctrl-C is for the process that writes the answers.
            )
        self._num_held[link] = 0
        return link

    def _ask_the_first(self, *call: Any) -> Any:
        self._send(next(iter(self._processes)), call)
        return self._receive()[1]

    def _send(self, link: Connection, message: Any) -> None:
        with suppress(OSError):  # It has ended, which `_receive` finds once it has read all that came before.
            link.send(message)

    def _receive(self) -> tuple[Connection, Any]:
        link = wait(list(self._processes))[0]
        assert isinstance(link, Connection)
        try:
            message = link.recv()
        except (EOFError, OSError):
            status = self._processes[link].wait()
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
            raise RowFailed(f"replica {list(self._processes).index(link)} {how}") from None
        if isinstance(message, JobError):
            raise message
        return link, message


def core_sets(cores: list[list[int]], count: int) -> list[list[list[int]]]:
    """Shares out cores, each given as its hardware threads. Replicas share a core only if there are too few."""
    starts = [number * len(cores) // count for number in range(count + 1)]
    return [cores[start : max(start + 1, end)] for start, end in pairwise(starts)]


def own_gpu(number: int, count: int, num_gpus: int, visible: str | None) -> str:
    """What `CUDA_VISIBLE_DEVICES` is to be for a replica, if it is `visible` now."""
    if num_gpus < count:
        raise JobError(
            f"{count} replicas need a GPU each, and there {'is 1' if num_gpus == 1 else f'are {num_gpus}'}; "
            "lower --replicas, or set CUDA_VISIBLE_DEVICES to nothing to use the cores"
        )
    return visible.split(",")[number].strip() if visible else str(number)


def serve(descriptor: int) -> None:
    """The whole life of a replica. It ends when the other end of its link is closed."""
    link = Connection(descriptor)
    number, count, cpus, load = link.recv()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)  # Before any thread starts, since only new ones inherit it.
    calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
    # Always reading keeps the two ends from waiting for each other with full buffers.
    threading.Thread(target=_listen, args=(link, calls), daemon=True).start()
    import torch

    with suppress(BrokenPipeError, ConnectionResetError):
        try:
            if num_gpus := torch.cuda.device_count():  # This does not yet start CUDA, which reads the variable once.
                visible = os.environ.get("CUDA_VISIBLE_DEVICES")
                os.environ["CUDA_VISIBLE_DEVICES"] = own_gpu(number, count, num_gpus, visible)
            _obey(load(), calls, link)
        except JobError as error:
            link.send(error)


def _obey(answerer: "Answerer", calls: "SimpleQueue[tuple[Any, ...]]", link: Connection) -> None:
    link.send((answerer.capacity, answerer.dtype, answerer.backend))
    while True:
        if answerer.is_busy and calls.empty():
            if answerer.run_until(lambda: not calls.empty()):
                link.send(answerer.next_done())
            continue
        name, *arguments = calls.get()
        result = getattr(answerer, name)(*arguments)
        if name != "add":
            link.send(result)


def _listen(link: Connection, calls: "SimpleQueue[tuple[Any, ...]]") -> None:
    try:
        while True:
            calls.put(link.recv())
    except (EOFError, OSError):
        os._exit(0)


def _usable_cores() -> list[list[int]]:
    """The hardware threads of each core that this process may use, socket by socket."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(cpus):
        place: tuple[int, ...] = (0, cpu)
        with suppress(OSError, ValueError):
            topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
            place = tuple(int((topology / name).read_text()) for name in ("physical_package_id", "core_id"))
        cores.setdefault(place, []).append(cpu)
    return [cores[place] for place in sorted(cores)]
