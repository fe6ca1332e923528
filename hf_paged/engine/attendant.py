"""A thread that waits for the jobs whose callers cannot, since only a waiting thread runs steps."""

import atexit
import threading
from collections import deque
from typing import TYPE_CHECKING

from hf_paged.engine.job import Job

if TYPE_CHECKING:
    from hf_paged.engine.loop import Loop


class Attendant:
    """The thread, and with it any reference to the loop, lasts only as long as there are such jobs."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Job] = deque()
        self._thread: threading.Thread | None = None

    def add(self, loop: "Loop", job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._attend, args=(loop,), name="hf-paged-engine", daemon=True)
                self._thread.start()

    def join(self) -> None:
        if thread := self._thread:
            thread.join()

    def _attend(self, loop: "Loop") -> None:
        atexit.register(loop.close)  # A daemon thread must not be inside a kernel when the interpreter ends.
        try:
            while job := self._next_job(loop):
                try:
                    loop.wait(job)
                except BaseException as error:
                    loop.fail(job, error)
        except BaseException as error:  # Not even cleaning up works.
            with self._lock:
                loop.fatal_error, self._thread = error, None
                while self._jobs:
                    self._jobs.popleft().finish(error)
        finally:
            if self._thread is None:
                atexit.unregister(loop.close)

    def _next_job(self, loop: "Loop") -> Job | None:
        loop.abort(())
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._thread = None
            return None
