"""The `logprobs` of a choice on `/v1/completions`."""

from codecs import getincrementaldecoder
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

from hf_paged.server.channel import finite
from hf_paged.server.generation import Generation
from hf_paged.server.transcript import NO_TOKEN, Piece
from hf_paged.server.vocabulary import Vocabulary


class LogprobTable:
    """An offset counts characters. The tokens that share a character all have its offset."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        self._vocabulary = vocabulary

    def add_prompt(self, generation: Generation, text: str) -> None:
        logprobs = [None, *generation.prompt_logprobs]
        tops = [None, *(generation.prompt_top or [[]] * len(generation.prompt_logprobs))]
        for row in zip(generation.prompt, logprobs, tops, self._offsets_in(text, generation.prompt), strict=True):
            self._add(*row)

    def add_pieces(self, pieces: Sequence[Piece], num_characters_before: int) -> None:
        for piece in pieces:
            if piece.token_id != NO_TOKEN:
                # Bad bytes that were held back come out with the next token, and ahead of its own text.
                own = self._vocabulary.bytes_of(piece.token_id)
                is_whole = own.isascii() or not self._name(piece.token_id).startswith("bytes:")
                start = max(piece.start, piece.end - len(own.decode())) if is_whole else piece.start
                self._add(piece.token_id, piece.logprob, piece.top, num_characters_before + start)

    def _add(self, token_id: int, logprob: float | None, top: list[tuple[int, float]] | None, offset: int) -> None:
        """As at OpenAI, a token is always among its own alternatives. lm-eval wants the same number in both places."""
        named: dict[str, float] | None = None
        if top is not None:
            logprobs = {token_id: logprob} | dict(top)
            logprob, named = logprobs[token_id], {}
            for each, value in [*top, (token_id, logprob)]:
                if value is not None and value > -inf:
                    named.setdefault(self._name(each), value)
        for column, cell in zip(
            self.columns.values(), (self._name(token_id), finite(logprob), named, offset), strict=True
        ):
            column.append(cell)

    def _name(self, token_id: int) -> str:
        """A part of a character is spelled out, as by OpenAI. All such parts would otherwise share one key."""
        text = self._vocabulary.text_of(token_id)
        if "\ufffd" not in text or (own := self._vocabulary.bytes_of(token_id)) == text.encode():
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)

    def _offsets_in(self, text: str, token_ids: list[int]) -> Iterator[int]:
        """The text may lack a special token, such as BOS, or a space that the tokenizer put before a word."""
        decoder, offset = getincrementaldecoder("utf-8")(errors="replace"), 0
        for token_id in token_ids:
            yield offset
            if literal := self._vocabulary.special_texts.get(token_id):
                offset += len(literal) * text.startswith(literal, offset)
                continue
            added = decoder.decode(self._vocabulary.bytes_of(token_id))
            if not text.startswith(" ", offset):
                added = added.removeprefix(" ")
            offset = min(len(text), offset + len(added))
