"""Asking a request from one of OpenAI's batch files, and answering in the form of its batch output."""

from dataclasses import replace
from math import isfinite
from time import time
from typing import Any

from hf_paged.chat import Chat, ChatError, ChatTemplate
from hf_paged.decoding.penalties import CountPenalty, LogitBias
from hf_paged.decoding.stop_scanner import StopScanner
from hf_paged.engine.outputs import TokenReader, read_result
from hf_paged.engine.request import DetailedRequest, DetailedToken, Details, Output
from hf_paged.engine.request_state import RequestState
from hf_paged.rows.answer import Answer
from hf_paged.rows.batch_file import PENALTIES
from hf_paged.rows.task import Task

_UNLIKELY = -9999.0  # What OpenAI reports for a token with no probability.
_Choice = tuple[dict[str, Any], int]  # With its number of tokens.


class BatchQuestion:
    def __init__(self, task: Task, template: ChatTemplate, details: Details, vocab_size: int, model_name: str) -> None:
        assert task.body is not None
        self.task, self._body = task, task.body
        self._tokenizer, self._vocab_size, self._model_name = template.tokenizer, vocab_size, model_name
        self._has_logprobs = bool(task.messages and self._body.get("logprobs"))
        self._details = replace(details, top_n=self._body.get("top_logprobs", 0) if self._has_logprobs else 0)
        self._choices: dict[int, _Choice] = {}
        try:
            self._ask(
                Chat.of(template, self._body | {"messages": task.messages}, task.grammar) if task.messages else None
            )
        except ChatError as error:
            raise task.error(error) from None

    def read(self, state: RequestState) -> "Answer | BatchQuestion":
        outputs = read_result(state, self.request).outputs
        tokens = TokenReader(state, self.request).read() if self._has_logprobs else []
        num_choices = max(len(outputs), self.task.settings.get("num_return_sequences", 1))
        for index in set(range(num_choices)) - set(self._choices):
            source = index % len(outputs)
            if (
                choice := self._chat_choice(self._chat, outputs[source], index)
                if self._chat
                else self._text(outputs[source])
            ):
                own = [self._scored(token) for token in tokens if token.index == source]  # type: ignore[arg-type]
                choice = {"index": index, **choice, "logprobs": {"content": own} if self._has_logprobs else None}
                self._choices[index] = choice, len(outputs[source].token_ids)
        if self._chat and len(self._choices) < num_choices:  # In the others the model wanted none of the tools.
            self._ask(self._chat.without_tools())
            return self
        return self._answer([self._choices[index] for index in range(num_choices)])

    def _ask(self, chat: Chat | None) -> None:
        task, settings = self.task, dict(self.task.settings)
        self._chat = chat
        if chat:
            self.prompt = list(self._tokenizer(chat.prompt, add_special_tokens=False).input_ids)
        else:
            self.prompt = task.prompt if isinstance(task.prompt, list) else list(self._tokenizer(task.prompt).input_ids)
        if grammar := chat.grammar if chat else task.grammar:
            settings["grammar"] = grammar
        if chat and not chat.allows_stop:
            settings.pop("stop_strings", None)
        if settings.get("do_sample") is False and settings.get("num_beams", 1) == 1:
            settings.pop("num_return_sequences", None)  # They would all be the same.
        self.request = DetailedRequest(
            self.prompt,
            self._details,
            tokenizer=self._tokenizer,
            logits_processor=self._processors(),
            logprobs=self._has_logprobs,
            **settings,
        )

    def _processors(self) -> list[Any]:
        processors: list[Any] = []
        if any(penalties := [self._body.get(name, 0) for name in PENALTIES]):
            processors.append(CountPenalty(*penalties))
        if biases := {int(token_id): bias for token_id, bias in (self._body.get("logit_bias") or {}).items()}:
            if max(biases) >= self._vocab_size:
                raise self.task.error(f'"logit_bias" names token {max(biases)}, but the model has {self._vocab_size}')
            processors.append(LogitBias(biases, self._vocab_size))
        return processors

    def _chat_choice(self, chat: Chat, output: Output, index: int) -> dict[str, Any] | None:
        stops, seed = self.task.settings.get("stop_strings", ()), f"{self.task.kept['id']}/{index}"
        reply = chat.read(output.token_ids, output.finish_reason, stops, seed)
        return None if reply.has_declined else {"message": reply.message, "finish_reason": reply.finish_reason}

    def _text(self, output: Output) -> dict[str, Any]:
        scanner = StopScanner(self.task.settings.get("stop_strings", ()), keeps_stop=False)
        reason = "length" if output.finish_reason == "length" else "stop"
        return {"text": scanner.push(output.text or "", is_last=True), "finish_reason": reason}

    def _scored(self, token: DetailedToken) -> dict[str, Any]:
        def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
            text = self._tokenizer.decode([token_id])
            shown = logprob if logprob is not None and isfinite(logprob) else _UNLIKELY
            return {"token": text, "logprob": shown, "bytes": None if "\ufffd" in text else list(text.encode())}

        top = [entry(token_id, logprob) for token_id, logprob in token.top if isfinite(logprob)]
        return entry(token.token_id, token.logprob) | {"top_logprobs": top}

    def _answer(self, choices: list[_Choice]) -> Answer:
        num_prompt, num_new = len(self.prompt), sum(num_tokens for _, num_tokens in choices)
        digest = self.task.kept["id"].removeprefix("batch_req_")
        body = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{digest}",
            "object": "chat.completion" if self._chat else "text_completion",
            "created": int(time()),
            "model": self._model_name,
            "choices": [choice for choice, _ in choices],
            "usage": {"prompt_tokens": num_prompt, "completion_tokens": num_new, "total_tokens": num_prompt + num_new},
        }
        response = {"status_code": 200, "request_id": f"req_{digest}", "body": body}
        return Answer({"response": response, "error": None}, num_prompt, num_new)
