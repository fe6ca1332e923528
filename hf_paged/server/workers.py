"""Threads for the work that is too long for the event loop."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar

T = TypeVar("T")

SMALL_BYTES = 1 << 14  # The work for a text of this size takes a few milliseconds at most.
_BRIEF_TURN_SECONDS = 0.00005


class Workers:
    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, f"hf-paged-{name}")

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, _in_brief_turns, work, arguments)


class _Turns:
    """Shortens the turns that threads take at the GIL, for as long as any worker is busy.

    A step lets go of the GIL dozens of times. By Python's default it would wait 5 ms for a busy worker each time.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._num_busy = 0
        self._usual_seconds = 0.0

    @contextmanager
    def brief(self) -> Iterator[None]:
        with self._lock:
            if not self._num_busy:
                self._usual_seconds = sys.getswitchinterval()
                sys.setswitchinterval(_BRIEF_TURN_SECONDS)
            self._num_busy += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_busy -= 1
                if not self._num_busy:
                    sys.setswitchinterval(self._usual_seconds)


_turns = _Turns()  # One for the process, as the setting is.


def _in_brief_turns(work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    with _turns.brief():
        return work(*arguments)
