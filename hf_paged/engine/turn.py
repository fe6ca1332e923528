"""The right to run steps, which one thread has at a time."""

import threading
from collections.abc import Callable


class Turn:
    """Wherever Ctrl-C lands, the interrupted thread can take the turn again, and so pass it on."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: int | None = None  # The thread that has taken it. An interrupt may leave this set.
        self._in_use = threading.Lock()  # Never left held.

    @property
    def is_used_by_this_thread(self) -> bool:
        return self._holder == threading.get_ident() and self._in_use.locked()

    def take(self) -> bool:
        """Never waits. Whoever gets it must `use` it."""
        with self._changed:
            if self._holder not in (None, threading.get_ident()) or self._in_use.locked():
                return False
            self._holder = threading.get_ident()
            return True

    def take_unless(self, is_satisfied: Callable[[], bool]) -> bool:
        """Wait for the turn, or for its holder's work to make it needless. Returns whether this thread has it."""
        with self._changed:
            self._changed.wait_for(lambda: is_satisfied() or self.take())
        return self._holder == threading.get_ident()

    def use(self, work: Callable[[], None]) -> None:
        """Do the work, and pass the turn on."""
        try:
            with self._in_use:
                self._holder = threading.get_ident()
                work()
        finally:
            with self._changed:
                self._holder = None
                self._changed.notify_all()

    def announce_progress(self) -> None:
        with self._changed:
            self._changed.notify_all()
