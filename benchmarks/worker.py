"""One engine in a process of its own, which is suspended between its turns.

Idle engines keep threads spinning, and would slow the one that is being timed.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from tempfile import TemporaryFile
from time import perf_counter
from typing import Any

from benchmarks.setting import ROOT, Setting
from benchmarks.workloads import Job, Workload


class WorkerError(Exception):
    """An engine failed, or did other work than it was asked to."""


class Worker:
    def __init__(self, engine: str, setting: Setting) -> None:
        self._engine, self._setting = engine, setting
        self._log = TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [setting.python(engine), "-m", "benchmarks.worker", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": str(ROOT)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                preexec_fn=os.setpgrp,  # So that a signal also reaches the processes that the engine starts.
            )

    def load(self) -> float:
        """Returns the seconds from before the engine's import to its first token."""
        return float(self._ask((self._engine, self._setting)))

    def tokens_per_second(self, job: Job) -> float | None:
        """None if the engine cannot run such a job."""
        num_tokens, seconds = self._ask(job)
        if num_tokens is None:
            return None
        if abs(num_tokens - job.num_tokens) > 0.01 * job.num_tokens:
            raise WorkerError(f"{self._engine} gave {num_tokens} tokens where {job.num_tokens} were asked for")
        return float(num_tokens / seconds)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _ask(self, message: object) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._connection.send(message)
            return self._connection.recv()
        except (EOFError, OSError):
            self._log.seek(0)
            raise WorkerError(f"{self._engine} failed. Its output ends:\n{self._log.read()[-3000:]}") from None
        finally:
            self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _serve(connection: Connection) -> None:
    engine, setting = connection.recv()
    started = perf_counter()
    with import_module(f"benchmarks.engines.{engine}").load(setting) as generate:
        generate(Job([list(range(100, 116))], [1]))
        load_seconds = perf_counter() - started
        generate(Workload(8, 24, 8).draw(seed=0))  # Warms up the batched kernels.
        connection.send(load_seconds)
        while True:
            job = connection.recv()
            started = perf_counter()
            connection.send((generate(job), perf_counter() - started))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
