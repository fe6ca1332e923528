"""Stop strings, found wherever they end."""

from collections.abc import Sequence

from hf_paged.decoding.detokenizer import Detokenizer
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

    def __call__(self, histories: list[list[int]]) -> list[bool]:
        # Beams change places from step to step, so each is scanned afresh and no state is kept for a row.
        if self._is_beam_search:
            found = [self._holds_stop(history) for history in histories]
        else:
            self._rows = self._rows or [(self._detokenizer(), StopScanner(self._stops, True)) for _ in histories]
            for (detokenizer, scanner), history in zip(self._rows, histories, strict=True):
                if not scanner.is_found:
                    scanner.push(detokenizer.push(history[-1], is_last=False), is_last=False)
            found = [scanner.is_found for _, scanner in self._rows]
        return [is_found or history[-1] in self._stop_ids for is_found, history in zip(found, histories, strict=True)]

    def _holds_stop(self, history: list[int]) -> bool:
        text = self._detokenizer().whole(history)
        return any(stop in text for stop in self._stops)

    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._prompt)
