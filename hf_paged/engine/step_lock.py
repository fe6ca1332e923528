"""The right to run a step, which one thread has at a time."""

import threading
from collections.abc import Callable


class _Claim:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.active = threading.Lock()  # Only its own thread ever takes this one.
        self.unfinished = threading.Lock()  # Other threads wait on this one.
        self.successor: dict[None, _Claim] = {}  # `setdefault` is atomic, so exactly one claim comes next.


class StepLock:
    """A lock that Ctrl-C cannot leave held, and that a thread can try without waiting.

    Python can be interrupted between an `acquire()` and the `try` after it, and inside `threading.Condition`. It cannot
    be interrupted inside the `with` of a plain lock. So each attempt holds fresh locks of its own in a `with`, and it
    has the right to step only while it does. Nobody has to hand that right back or to wake anybody.
    """

    def __init__(self) -> None:
        self._latest = _Claim()

    @property
    def is_held_by_this_thread(self) -> bool:
        latest = self._latest
        return latest.thread == threading.get_ident() and latest.active.locked()

    def run(self, work: Callable[[], None], *, wait: bool) -> bool:
        """Do the work unless the lock is held, and return whether it was done. With `wait`, return only once the
        holder has finished its own work."""
        own, holder = _Claim(), self._latest
        with own.unfinished, own.active:
            while not holder.active.locked():
                holder = holder.successor.setdefault(None, own)
            if holder is own:
                self._latest = own
                work()
                return True
        if wait:
            with holder.unfinished:
                pass
        return False
