"""Telling the engine, within a step, which rows of a request have reached a stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence

from hf_paged.decoding.detokenizer import Detokenizer
from hf_paged.decoding.step import Step
from hf_paged.decoding.stop_scanner import StopScanner
from hf_paged.server.vocabulary import Vocabulary


class StopTest:
    """For samples. Each is read just as its reply will be."""

    def __init__(self, stops: Sequence[str], vocabulary: Vocabulary, prompt: list[int], num_rows: int) -> None:
        self._rows = [(Detokenizer(vocabulary, prompt), StopScanner(stops, True)) for _ in range(num_rows)]
        self._stop_ids = _special_stops(stops, vocabulary)

    def __call__(self, step: Step) -> list[bool]:
        verdicts = []
        for (detokenizer, scanner), token_id in zip(self._rows, step.token_ids, strict=True):
            if not scanner.is_found:
                scanner.push(detokenizer.push(token_id, is_last=False), is_last=False)
            verdicts.append(scanner.is_found or token_id in self._stop_ids)
        return verdicts


class BeamStopTest:
    """For a beam search's candidates, which are too many to detokenize. Their tokens' bytes are joined instead."""

    def __init__(self, stops: Sequence[str], vocabulary: Vocabulary) -> None:
        self._stops = stops
        self._reach = max(map(len, stops))
        self._bytes_of = vocabulary.bytes_of
        self._stop_ids = _special_stops(stops, vocabulary)
        self._ends: list[tuple[str, bytes]] = []  # Each one's last characters, and the bytes of an unfinished one.

    def __call__(self, step: Step) -> list[bool]:
        earlier = step.inherited(self._ends) if self._ends else [("", b"")] * len(step.token_ids)
        self._ends, verdicts = [], []
        for (text, unfinished), token_id in zip(earlier, step.token_ids, strict=True):
            data = unfinished + self._bytes_of(token_id)
            added, num_read = utf_8_decode(data, "replace", False)
            text, unfinished = text + added, data[num_read:]
            self._ends.append((text[-self._reach :], unfinished))
            if unfinished:  # A beam is judged as it would read if it ended here.
                text += "\ufffd"
            verdicts.append(token_id in self._stop_ids or any(map(text.__contains__, self._stops)))
        return verdicts


def _special_stops(stops: Sequence[str], vocabulary: Vocabulary) -> set[int]:
    """Special tokens leave no text, yet "<|im_end|>" is a common stop string."""
    return {token_id for token_id, text in vocabulary.special_texts.items() if text in stops}
