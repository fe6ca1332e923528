"""Reading a job's tokens, on the caller's thread, while or after they are made."""

from hf_paged.decoding.decoder import FinishReason, Row
from hf_paged.decoding.detokenizer import Detokenizer
from hf_paged.engine.job import Job
from hf_paged.engine.request import DetailedRequest, DetailedToken, Output, Request, Result, Token


def read_result(job: Job, request: Request) -> Result:
    outputs = []
    for row in job.decoder.outputs:
        assert row.finish_reason
        detokenizer = _detokenizer(job, request)
        text = detokenizer.whole(row.token_ids) if detokenizer else None
        logprobs = row.logprobs if request.logprobs else None
        outputs.append(Output(row.token_ids, text, row.finish_reason, row.score, logprobs))
    return Result(outputs)


class TokenReader:
    """Needs no queue, since a decoder only ever appends to its outputs. Beams have none until they finish."""

    def __init__(self, job: Job, request: Request) -> None:
        self.is_exhausted = False
        self._job = job
        self._request = request
        self._num_read = 0
        self._detokenizers: dict[int, Detokenizer | None] = {}

    def has_news(self) -> bool:
        return self._job.is_done or (self._job.num_steps > self._num_read and bool(self._job.decoder.outputs))

    def read(self) -> list[Token]:
        """The tokens that have come since the last time."""
        self.is_exhausted = self._job.is_done
        num_steps, rows = self._job.num_steps, self._job.decoder.outputs
        if not rows:
            return []
        tokens = []
        for step in range(self._num_read, num_steps):
            for index, row in enumerate(rows):
                reason, length = row.finish_reason, len(row.token_ids)  # In this order: the reason is written last.
                if step < length:
                    tokens.append(self._token(index, row, step, reason if step == length - 1 else None))
        self._num_read = num_steps
        return tokens

    def _token(self, index: int, row: Row, step: int, reason: FinishReason | None) -> Token:
        job, request, token_id = self._job, self._request, row.token_ids[step]
        if index not in self._detokenizers:
            self._detokenizers[index] = _detokenizer(job, request)
        detokenizer = self._detokenizers[index]
        text = detokenizer.push(token_id, is_last=reason is not None) if detokenizer else None
        common = index, token_id, text, row.logprobs[step] if request.logprobs else None, reason
        if not isinstance(request, DetailedRequest):
            return Token(*common)
        prompt_logprobs = job.prompt_logprobs if request.details.prompt_logprobs else None
        return DetailedToken(*common, row.top[step] if row.top else [], row.score if reason else None, prompt_logprobs)


def _detokenizer(job: Job, request: Request) -> Detokenizer | None:
    return None if request.tokenizer is None else Detokenizer(request.tokenizer, job.decoder.prompts[0].token_ids)
