"""Reading a request's tokens, on the caller's thread, while or after they are made."""

from collections.abc import Iterator

from hf_paged.decoding.detokenizer import Detokenizer
from hf_paged.decoding.sampling_params import FinishReason
from hf_paged.decoding.strategy import OutputRow
from hf_paged.engine.request import DetailedRequest, DetailedToken, Output, Request, Result, Token
from hf_paged.engine.request_state import RequestState


def read_result(state: RequestState, request: Request) -> Result:
    outputs = []
    for row in state.strategy.outputs:
        assert row.finish_reason
        detokenizer, token_ids = _detokenizer(state, request), row.new_tokens()
        text = detokenizer.whole(token_ids) if detokenizer else None
        logprobs = row.logprobs if request.logprobs else None
        outputs.append(Output(token_ids, text, row.finish_reason, row.score, logprobs))
    return Result(outputs)


class TokenReader:
    """Needs no queue, since a strategy only ever appends to its outputs. Beams have none until they finish."""

    def __init__(self, state: RequestState, request: Request) -> None:
        self.is_exhausted = False
        self._state = state
        self._request = request
        self._num_read = 0
        self._detokenizers: dict[int, Detokenizer | None] = {}

    def has_news(self) -> bool:
        return self._state.is_done or (self._state.num_steps > self._num_read and bool(self._state.strategy.outputs))

    def read(self) -> Iterator[Token]:
        """The tokens that have come since the last time. Each is decoded only when it is asked for."""
        self.is_exhausted = self._state.is_done
        num_steps, rows = self._state.num_steps, self._state.strategy.outputs
        if not rows:
            return
        for step in range(self._num_read, num_steps):
            for index, row in enumerate(rows):
                reason, length = row.finish_reason, row.num_new_tokens  # In this order: the reason is written last.
                if step < length:
                    yield self._token(index, row, step, reason if step == length - 1 else None)
        self._num_read = num_steps

    def _token(self, index: int, row: OutputRow, step: int, reason: FinishReason | None) -> Token:
        state, request, token_id = self._state, self._request, row.tokens[row.prompt_len + step]
        if index not in self._detokenizers:
            self._detokenizers[index] = _detokenizer(state, request)
        detokenizer = self._detokenizers[index]
        text = detokenizer.push(token_id, is_last=reason is not None) if detokenizer else None
        common = index, token_id, text, row.logprobs[step] if request.logprobs else None, reason
        if not isinstance(request, DetailedRequest):
            return Token(*common)
        prompt_logprobs, prompt_top = (scores.logprobs, scores.top) if (scores := state.token_scores) else (None, None)
        top, score = row.top[step] if row.top else [], row.score if reason else None
        return DetailedToken(*common, top, score, prompt_logprobs, prompt_top, state.num_guessed)


def _detokenizer(state: RequestState, request: Request) -> Detokenizer | None:
    return None if request.tokenizer is None else Detokenizer(request.tokenizer, state.strategy.prompts[0].token_ids)
