"""Stop strings in an output's text, found wherever they end."""

from collections.abc import Sequence


class StopScanner:
    """Passes on one output's text up to its first stop string, which is included if `keeps_stop` is set."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self.is_found = False
        self._stops = stops
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._keeps_stop = keeps_stop
        self._tail = ""  # What could be the start of a stop string.

    def push(self, text: str, is_last: bool) -> str:
        window = self._tail + text
        if self._first_characters.isdisjoint(window):
            return text
        if matches := [(start + len(stop), start) for stop in self._stops if (start := window.find(stop)) >= 0]:
            self.is_found = True
            end, start = min(matches)
            return window[len(self._tail) : end] if self._keeps_stop else window[:start]
        cut = min(_start_of_part(window, stop) for stop in self._stops)
        self._tail = window[cut:]
        if self._keeps_stop:
            return text
        return window if is_last else window[:cut]


def _start_of_part(window: str, stop: str) -> int:
    """Where the longest end of the window starts that begins the stop string."""
    start = window.find(stop[0], -len(stop))
    while start >= 0 and not stop.startswith(window[start:]):
        start = window.find(stop[0], start + 1)
    return len(window) if start < 0 else start
