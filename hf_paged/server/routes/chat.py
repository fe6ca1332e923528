"""`/v1/chat/completions`."""

from dataclasses import replace
from math import inf
from secrets import token_hex
from typing import Any

from hf_paged.server.channel import Channel, finite
from hf_paged.server.generation import run
from hf_paged.server.options import Options
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.routes.chat_template import render
from hf_paged.server.routes.openai_bodies import ChatBody
from hf_paged.server.routes.openai_replies import FINISH_REASONS, Envelope, usage_of
from hf_paged.server.routes.tools import CallReader, Toolbox
from hf_paged.server.service import Service
from hf_paged.server.transcript import Piece
from hf_paged.server.vocabulary import Vocabulary

_MAX_ECHOED_NAME = 256  # The model's name is cut to this length, because every chunk of a stream repeats it.
_UNLIKELY = -9999.0  # What OpenAI reports for a token with no probability.


async def chat(service: Service, payload: Payload, channel: Channel) -> None:
    """Continue a conversation, with text or with a call to one of the tools."""
    with service.account() as account:
        body = await payload.parse(ChatBody)
        options, toolbox = body.options(service.config), Toolbox.of(body)
        name = body.model[:_MAX_ECHOED_NAME] if body.model and body.model != "tgi" else service.model.name
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        envelope = Envelope(channel, account, body, name, "chatcmpl", kind)

        async def fill(choices: list[_Choice], options: Options, toolbox: Toolbox | None) -> None:
            prompt = await service.off_loop(render, service.vocabulary.tokenizer, body.messages, toolbox)
            generations = await service.prepare(account, [prompt], replace(options, num_outputs=len(choices)))
            if body.stream:
                await envelope.open_stream()
            async with run(generations) as pieces:
                async for piece in pieces:
                    chunk = choices[piece.transcript.index].push(piece)
                    if chunk and body.stream:
                        await channel.event(envelope.chunk(chunk))

        with service.slots(options.width):
            choices = [_Choice(service.vocabulary, index, body.logprobs, toolbox) for index in range(body.n)]
            unanswered = choices
            if toolbox:
                await fill(choices, replace(options, grammar=toolbox.grammar(), stop=()), toolbox)
                # Choices in which the model declined to call a tool are generated again without the tools, as plain
                # text.
                unanswered = [_Choice(service.vocabulary, old.index, body.logprobs) for old in choices if old.declined]
                for choice in unanswered:
                    choices[choice.index] = choice
            if unanswered:
                await fill(unanswered, options, None)
        usage = usage_of(len(account.generations[-1].prompt), sum(choice.num_tokens for choice in choices))
        if body.stream:
            await envelope.close_stream(usage)
        else:
            await envelope.reply([choice.whole() for choice in choices], usage)


class _Choice:
    def __init__(self, vocabulary: Vocabulary, index: int, has_logprobs: bool, toolbox: Toolbox | None = None) -> None:
        self.index = index
        self.num_tokens = 0
        self._vocabulary = vocabulary
        self._may_decline = bool(toolbox and toolbox.is_optional)
        self._reader = CallReader(toolbox) if toolbox else None
        self._call: dict[str, Any] | None = None
        self._texts: list[str] = []  # The parts of the content, or of the tool call's arguments.
        self._logprobs: list[dict[str, Any]] | None = [] if has_logprobs else None
        self._num_logprobs_sent = 0
        self._finish_reason: str | None = None

    @property
    def declined(self) -> bool:
        return self._may_decline and self._call is None

    def push(self, piece: Piece) -> dict[str, Any] | None:
        """Returns this choice's entry in the next chunk, or None if there is nothing to send yet."""
        self.num_tokens += 1
        self._finish_reason = FINISH_REASONS[piece.finish_reason]
        if self._logprobs is not None:
            top = [self._scored(token_id, logprob) for token_id, logprob in piece.top if logprob > -inf]
            self._logprobs.append(self._scored(piece.token_id, piece.logprob) | {"top_logprobs": top})
        if self._reader is None:
            self._texts.append(piece.text)
            delta = {"role": "assistant", "content": piece.text}
        elif not (delta := self._call_delta(self._reader, piece)):
            return None
        logprobs = None
        if self._logprobs is not None:
            logprobs = {"content": self._logprobs[self._num_logprobs_sent :]}
            self._num_logprobs_sent = len(self._logprobs)
        return {"index": self.index, "delta": delta, "logprobs": logprobs, "finish_reason": self._finish_reason}

    def whole(self) -> dict[str, Any]:
        text = "".join(self._texts)
        message: dict[str, Any] = {"role": "assistant", "content": None if self._call else text}
        if self._call:
            message["tool_calls"] = [self._call | {"function": self._call["function"] | {"arguments": text}}]
        logprobs = None if self._logprobs is None else {"content": self._logprobs}
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": self._finish_reason}

    def _call_delta(self, reader: CallReader, piece: Piece) -> dict[str, Any]:
        is_whole, is_last = piece.finish_reason == "eos_token", piece.finish_reason is not None
        arguments = reader.push(piece.text, is_whole, is_last)
        if reader.name is None:
            return {"role": "assistant", "content": ""} if is_last and not self._may_decline else {}
        self._texts.append(arguments)
        if is_whole:
            self._finish_reason = "tool_calls"
        # Clients join the fragments of every field, so the id and the name are sent once.
        fragment: dict[str, Any] = {"function": {"arguments": arguments}}
        if self._call is None:
            function = {"name": reader.name, "arguments": arguments}
            fragment = self._call = {"id": f"call_{token_hex(12)}", "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [{"index": 0, **fragment}]}

    def _scored(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text, logprob = self._vocabulary.text_of(token_id), finite(logprob)
        utf8 = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": _UNLIKELY if logprob is None else logprob, "bytes": utf8}
