"""One output of a request, token by token. Streamed and whole replies are both made from this, so they agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_paged.decoding.sampling_params import FinishReason
from hf_paged.decoding.stop_scanner import StopScanner
from hf_paged.engine.request import DetailedToken
from hf_paged.server.options import Options
from hf_paged.server.vocabulary import Vocabulary

NO_TOKEN = -1  # The id in the one piece of an output that was to have no tokens.


@dataclass(slots=True)
class Piece:
    transcript: "Transcript"
    token_id: int
    text: str  # What it adds to the output's text. A special token adds nothing of its own.
    logprob: float | None
    top: list[tuple[int, float]]
    finish_reason: FinishReason | None
    # Where the characters lie that the token completes. `text` can lag behind them, while it may be a stop string.
    start: int = 0
    end: int = 0


class Transcript:
    def __init__(self, index: int, options: Options, vocabulary: Vocabulary) -> None:
        self.index = index
        self.pieces: list[Piece] = []
        self._scanner = StopScanner(options.stop, options.keeps_stop) if options.stop else None
        self._vocabulary = vocabulary
        self._hidden_ends = () if options.keeps_stop else options.stop_ids
        self._held: list[Piece] = []
        self._num_characters = 0

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def mean_logprob(self) -> float:
        return sum(piece.logprob or 0.0 for piece in self.pieces) / max(1, len(self.pieces))

    def empty_end(self) -> Piece:
        return Piece(self, NO_TOKEN, "", None, [], "length")

    def push(self, token: DetailedToken) -> Sequence[Piece]:
        """Takes the next token, and returns the pieces whose text can no longer change."""
        text, reason = token.text or "", token.finish_reason
        is_special = token.token_id in self._vocabulary.special_texts
        if reason and token.token_id in self._hidden_ends and not is_special:
            text = text.removesuffix(self._vocabulary.text_of(token.token_id))
        start, self._num_characters = self._num_characters, self._num_characters + len(text)
        piece = Piece(self, token.token_id, text, token.logprob, token.top, reason, start, self._num_characters)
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
