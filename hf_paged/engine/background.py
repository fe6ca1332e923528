"""A thread that runs steps for the requests whose callers cannot, such as an event loop's."""

import atexit
import threading
from collections import deque
from collections.abc import Callable

from hf_paged.engine.request_state import RequestState


class BackgroundStepper:
    """The thread lasts only as long as there are such requests, so an idle engine holds no thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._requests: deque[RequestState] = deque()
        self._thread: threading.Thread | None = None

    def add(self, request: RequestState, drive: Callable[[RequestState], None], close: Callable[[], None]) -> None:
        """The thread will call `drive`, which returns when the request is done. `close` ends all requests."""
        with self._lock:
            self._requests.append(request)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, args=(drive, close), name="hf-paged-engine")
                self._thread.daemon = True
                self._thread.start()

    def join(self) -> None:
        if (thread := self._thread) and thread.is_alive():
            thread.join()

    def _run(self, drive: Callable[[RequestState], None], close: Callable[[], None]) -> None:
        def at_exit() -> None:  # A daemon thread must not be inside a kernel when the interpreter ends.
            close()

        atexit.register(at_exit)
        try:
            while request := self._next_request():
                drive(request)
        finally:
            atexit.unregister(at_exit)

    def _next_request(self) -> RequestState | None:
        with self._lock:
            if self._requests:
                return self._requests.popleft()
            self._thread = None
            return None
