"""One output of a request, token by token. Streamed and whole replies are both made from this, so they agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_paged.decoding.sampling_params import FinishReason
from hf_paged.engine.request import DetailedToken
from hf_paged.server.stops import StopScanner


@dataclass(slots=True)
class Piece:
    transcript: "Transcript"
    token_id: int
    text: str  # What it adds to the output's text. A special token adds nothing of its own.
    logprob: float | None
    top: list[tuple[int, float]]
    finish_reason: FinishReason | None


class Transcript:
    def __init__(self, index: int, scanner: StopScanner | None, special_texts: dict[int, str]) -> None:
        self.index = index
        self.pieces: list[Piece] = []
        self._scanner = scanner
        self._special_texts = special_texts
        self._held: list[Piece] = []

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def mean_logprob(self) -> float:
        return sum(piece.logprob or 0.0 for piece in self.pieces) / len(self.pieces)

    def push(self, token: DetailedToken) -> Sequence[Piece]:
        """Takes the next token, and returns the pieces whose text can no longer change."""
        text, reason = token.text or "", token.finish_reason
        is_special = token.token_id in self._special_texts
        piece = Piece(self, token.token_id, text, token.logprob, token.top, reason)
        self.pieces.append(piece)
        if self._scanner:
            piece.text = self._scanner.push(text, is_last=reason is not None)
            if reason and self._scanner.is_found:
                piece.finish_reason = "stop_sequence"
        # A token that ends inside a character waits for the next. Should EOS come instead, the leftover bytes go with
        # their own token, because clients skip the text of special ones.
        if not text and not reason and (self._held or not is_special):
            self._held.append(piece)
            return ()
        if not self._held:
            return (piece,)
        final, self._held = [*self._held, piece], []
        if is_special:
            final[0].text, piece.text = piece.text, ""
        return final
