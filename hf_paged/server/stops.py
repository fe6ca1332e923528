"""Stop strings, found wherever they end."""

from collections.abc import Sequence
from copy import copy

from hf_paged.decoding.detokenizer import Detokenizer
from hf_paged.decoding.step import Step
from hf_paged.server.vocabulary import Vocabulary


class StopScanner:
    """Passes on one output's text up to its first stop string, which is included if `keeps_stop` is set."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self.is_found = False
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._tail = ""  # What could be the start of a stop string.

    def push(self, text: str, is_last: bool) -> str:
        window = self._tail + text
        if matches := [(start + len(stop), start) for stop in self._stops if (start := window.find(stop)) >= 0]:
            self.is_found = True
            end, start = min(matches)
            return window[len(self._tail) : end] if self._keeps_stop else window[:start]
        cut = 0
        while not any(stop.startswith(window[cut:]) for stop in self._stops):
            cut += 1
        self._tail = window[cut:]
        if self._keeps_stop:
            return text
        return window if is_last else window[:cut]


class StopTest:
    """Tells the engine, within a step, which rows of a request have reached a stop string."""

    def __init__(self, stops: Sequence[str], vocabulary: Vocabulary, prompt: list[int], is_beam_search: bool) -> None:
        self._stops = stops
        self._vocabulary = vocabulary
        self._prompt = prompt
        self._is_beam_search = is_beam_search
        self._rows: list[tuple[Detokenizer, StopScanner]] = []
        # Special tokens leave no text, yet "<|im_end|>" is a common stop string.
        self._stop_ids = {token_id for token_id, text in vocabulary.special_texts.items() if text in stops}

    def __call__(self, step: Step) -> list[bool]:
        if not self._rows:
            first = Detokenizer(self._vocabulary, self._prompt), StopScanner(self._stops, True)
            self._rows = [_fork(*first) for _ in step.token_ids]
        elif step.parents is not None:  # A beam candidate is not the one that had its place a step ago.
            self._rows = [_fork(*self._rows[parent]) for parent in step.parents]
        return [
            self._reaches_stop(*row, token_id) or token_id in self._stop_ids
            for row, token_id in zip(self._rows, step.token_ids, strict=True)
        ]

    def _reaches_stop(self, detokenizer: Detokenizer, scanner: StopScanner, token_id: int) -> bool:
        if not scanner.is_found:
            text = detokenizer.push(token_id, is_last=False)
            scanner.push(text, is_last=False)
            if self._is_beam_search and not text:  # A beam is judged as it would read if it ended here.
                scanner = copy(scanner)
                scanner.push(detokenizer.held_back(), is_last=True)
        return scanner.is_found


def _fork(detokenizer: Detokenizer, scanner: StopScanner) -> tuple[Detokenizer, StopScanner]:
    return copy(detokenizer), copy(scanner)
