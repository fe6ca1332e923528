"""`/v1/chat/completions`."""

from dataclasses import replace
from math import inf
from typing import Any

from hf_paged.chat import Chat
from hf_paged.server.channel import Channel, finite
from hf_paged.server.errors import invalid
from hf_paged.server.generation import run
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.routes.chat_bodies import ChatBody
from hf_paged.server.routes.openai_replies import Envelope, usage_of
from hf_paged.server.service import Service
from hf_paged.server.transcript import NO_TOKEN, Piece
from hf_paged.server.vocabulary import Vocabulary

_MAX_ECHOED_NAME = 256  # The model's name is cut to this length, because every chunk of a stream repeats it.
_UNLIKELY = -9999.0  # What OpenAI reports for a token with no probability.


async def chat(service: Service, payload: Payload, channel: Channel) -> None:
    """Continue a conversation, with text or with calls to the tools."""
    with service.account() as account:
        check_num_messages(payload, service.model.max_input_tokens, "the server's --max-input-tokens")
        body = await payload.parse(ChatBody)
        adapter = service.model.adapters.by_model(body.model)
        options = replace(await payload.work_on(body.options, service.config), adapter=adapter)
        name = body.model[:_MAX_ECHOED_NAME] if body.model and body.model != "tgi" else service.model.name
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        envelope = Envelope(channel, account, service.writers, body, name, "chatcmpl", kind)
        choices = [_Choice(service.vocabulary, index, options.logprobs) for index in range(body.n)]

        async def fill(unanswered: list[_Choice], chat: Chat) -> None:
            stop = options.stop if chat.allows_stop else ()
            own = replace(options, num_outputs=len(unanswered), grammar=chat.grammar, stop=stop)
            generations = await service.prepare(account, [chat.prompt], own)
            for choice in unanswered:
                choice.start(chat)
            owes_roles = body.stream and not channel.is_started
            if owes_roles:
                await envelope.open_stream()
            async with run(generations) as pieces:
                async for piece in pieces:
                    # OpenAI's client must meet the choices in order. It joins every field, so each role comes once.
                    for choice in choices if owes_roles else ():
                        await channel.event(envelope.chunk(choice.opening(chat)))
                    owes_roles = False
                    choice = unanswered[piece.transcript.index]
                    if (delta := choice.push(piece)) is not None and body.stream:
                        await channel.event(envelope.chunk(choice.next_chunk(delta)))

        with service.slots(options.width):
            workers = service.workers_for(payload.num_bytes)
            first = await workers.run(Chat.of, service.template, payload.data, options.grammar)
            await fill(choices, first)
            if declined := [choice for choice in choices if choice.reader.has_declined]:
                await fill(declined, await workers.run(first.without_tools))
        usage = usage_of(len(account.generations[-1].prompt), sum(choice.num_tokens for choice in choices))
        if body.stream:
            await envelope.close_stream(usage)
        else:
            await envelope.reply((choice.whole() for choice in choices), usage, is_long=options.logprobs)


def check_num_messages(payload: Payload, max_tokens: int, source: str) -> None:
    """Each message takes a token at least, so too many are refused before any is looked at."""
    messages = payload.data.get("messages") if isinstance(payload.data, dict) else None
    if isinstance(messages, list) and len(messages) > max_tokens and not payload.data.get("truncate_prompt_tokens"):
        raise invalid(f"`messages` must have at most {max_tokens} tokens ({source}). Given: more than {max_tokens}")


class _Choice:
    def __init__(self, vocabulary: Vocabulary, index: int, has_logprobs: bool) -> None:
        self._vocabulary = vocabulary
        self._index = index
        self._has_logprobs = has_logprobs

    @property
    def num_tokens(self) -> int:
        return len(self._pieces)

    def start(self, chat: Chat) -> None:
        """Begins the answer, or begins it again if the model declined to call a tool. Nothing has been sent then."""
        self.reader = chat.reader()
        self._pieces: list[Piece] = []
        self._num_sent = 0

    def opening(self, chat: Chat) -> dict[str, Any]:
        return self._entry("delta", {"role": "assistant", "content": None if chat.has_tools else ""}, [])

    def push(self, piece: Piece) -> dict[str, Any] | None:
        """Returns what the piece adds to the message, or None if there is nothing to send yet."""
        if piece.token_id != NO_TOKEN:
            self._pieces.append(piece)
        delta = self.reader.push(piece.token_id, piece.text, piece.finish_reason)
        return delta if (delta or piece.finish_reason) and not self.reader.has_declined else None

    def next_chunk(self, delta: dict[str, Any]) -> dict[str, Any]:
        unsent, self._num_sent = self._pieces[self._num_sent :], len(self._pieces)
        return self._entry("delta", delta, unsent)

    def whole(self) -> dict[str, Any]:
        return self._entry("message", self.reader.message(), self._pieces)

    def _entry(self, key: str, message: dict[str, Any], pieces: list[Piece]) -> dict[str, Any]:
        logprobs = {"content": list(map(self._logprobs_of, pieces))} if self._has_logprobs else None
        return {"index": self._index, key: message, "logprobs": logprobs, "finish_reason": self.reader.finish_reason}

    def _logprobs_of(self, piece: Piece) -> dict[str, Any]:
        top = [self._scored(token_id, logprob) for token_id, logprob in piece.top if logprob > -inf]
        return self._scored(piece.token_id, piece.logprob) | {"top_logprobs": top}

    def _scored(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        logprob, vocabulary = finite(logprob), self._vocabulary
        return {
            "token": vocabulary.text_of(token_id),
            "logprob": _UNLIKELY if logprob is None else logprob,
            "bytes": list(vocabulary.bytes_of(token_id)),
        }
