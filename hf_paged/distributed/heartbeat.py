"""How a rank learns that another has raised, ended or died, whatever it is doing itself."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

FOREVER = timedelta(days=3650)
_PULSE_SECONDS = 0.25
_LAST_ROUND = timedelta(seconds=2)
_MAX_CAUSE_BYTES = 2048
_UNUSED_TAG = 1


class RankFailure(RuntimeError):
    """The ranks of a sharded model can no longer step together."""


class Heartbeat:
    """A thread that swaps a note with every other rank a few times a second: empty, or the cause of the end.

    A process that dies closes its sockets, which shows at once. A machine that vanishes shows only as silence, for
    longer than `patience`. `group` is a gloo group that nothing else uses.
    """

    def __init__(self, group: Any, patience: timedelta) -> None:
        self.cause: str | None = None
        self.has_ended = threading.Event()
        self._group = group
        self._patience = patience
        self._listeners: list[Callable[[str], None]] = []
        self._lock = threading.RLock()
        self._threads: list[threading.Thread] = []
        self._start(self._watch)

    def listen(self, listener: Callable[[str], None]) -> None:
        """It will be called once with the cause, on any thread."""
        with self._lock:
            self._listeners.append(listener)
            if self.cause:
                listener(self.cause)

    def run_at_end(self, action: Callable[[], object]) -> None:
        """For an action that may block. Its thread starts now, as none can once the interpreter is ending."""
        self._start(lambda: self.has_ended.wait() and action())

    def end(self, cause: str) -> None:
        """Only the first cause counts, as the later ones are its consequences."""
        with self._lock:
            if self.cause is None:
                self.cause = cause
                for listener in self._listeners:
                    listener(cause)
                self.has_ended.set()

    def wait_until_told(self) -> None:
        """After `end`, wait until the others know."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(2 * _LAST_ROUND.total_seconds())

    def _start(self, target: Callable[[], object]) -> None:
        self._threads.append(threading.Thread(target=target, name="hf-paged-heartbeat", daemon=True))
        self._threads[-1].start()

    def _watch(self) -> None:
        peers = [peer for peer in range(self._group.size()) if peer != self._group.rank()]
        while True:
            said = self.cause
            heard, lost = self._swap_notes(peers, said, _LAST_ROUND if said else self._patience)
            if heard or lost:
                self.end(heard or f"rank {lost[0]} died, or its machine stopped answering")
            if said or heard:
                break
            # A rank may have died between two of its notes, so the survivors get one more round to hear of it.
            peers = [peer for peer in peers if peer not in lost]
            self.has_ended.wait(_PULSE_SECONDS)
        self._group = None

    def _swap_notes(self, peers: list[int], cause: str | None, patience: timedelta) -> tuple[str | None, list[int]]:
        """The first cause that a peer gave, and the peers that did not answer."""
        text = (cause or "").encode(errors="replace")[:_MAX_CAUSE_BYTES].ljust(_MAX_CAUSE_BYTES, b"\0")
        own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        notes = {peer: torch.zeros_like(own) for peer in peers}
        transfers, lost = {}, []
        for peer in peers:
            try:
                transfers[peer] = self._group.recv([notes[peer]], peer, 0), self._group.send([own], peer, 0)
            except RuntimeError:
                lost.append(peer)
        for peer, pair in transfers.items():
            try:
                for transfer in pair:
                    transfer.wait(patience)
            except RuntimeError:
                lost.append(peer)
        causes = (note.numpy().tobytes().rstrip(b"\0").decode(errors="replace") for note in notes.values())
        return next(filter(None, causes), None), lost


def sever(group: Any) -> None:
    """Fail a gloo group's pending collectives, which would keep the process from ending. gloo closes a group's
    connections when a receive times out."""
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
