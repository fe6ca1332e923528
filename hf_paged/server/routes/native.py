"""TGI's own routes: `/`, `/generate` and `/generate_stream`."""

from dataclasses import replace
from math import inf
from operator import attrgetter
from typing import Any

from hf_paged.server.accounting import Account
from hf_paged.server.channel import Channel, finite, to_json, to_long_json
from hf_paged.server.generation import Generation, run, run_to_end
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.routes.native_bodies import GenerateBody, Parameters, RootBody
from hf_paged.server.service import Service
from hf_paged.server.transcript import Piece, Transcript
from hf_paged.server.vocabulary import Vocabulary


async def root(service: Service, payload: Payload, channel: Channel) -> None:
    """Generate, streamed or not. The reply is an array of one, and starts with the prompt unless told otherwise."""
    with service.account() as account:
        body = await payload.parse(RootBody)
        await _answer(service, account, payload, body, channel, is_stream=body.stream, is_root=True)


async def generate(service: Service, payload: Payload, channel: Channel) -> None:
    """Generate, and reply once."""
    with service.account() as account:
        body = await payload.parse(GenerateBody)
        await _answer(service, account, payload, body, channel, is_stream=False, is_root=False)


async def generate_stream(service: Service, payload: Payload, channel: Channel) -> None:
    """Generate, with a server-sent event for each token."""
    with service.account() as account:
        body = await payload.parse(GenerateBody)
        await _answer(service, account, payload, body, channel, is_stream=True, is_root=False)


async def _answer(
    service: Service,
    account: Account,
    payload: Payload,
    body: GenerateBody,
    channel: Channel,
    *,
    is_stream: bool,
    is_root: bool,
) -> None:
    parameters = body.parameters
    adapter = service.model.adapters.by_id(parameters.adapter_id)
    options = replace(await payload.work_on(parameters.options, service.config, is_stream), adapter=adapter)
    has_prompt = is_root if parameters.return_full_text is None else parameters.return_full_text
    with service.slots(options.width):
        (generation,) = await service.prepare(account, [body.inputs], options)
        writer = _Writer(service.vocabulary, generation, parameters, body.inputs if has_prompt else "")
        if not is_stream:
            await run_to_end([generation])
        else:
            await channel.open_stream(account.stream_headers())
            async with run([generation]) as pieces:
                async for piece in pieces:
                    if piece.finish_reason is None:
                        await channel.event(writer.event(piece))
    # The reply ends only after the slots are freed. Otherwise a client's next request could get a 429 because its last
    # one still held a slot.
    if is_stream:
        await channel.close_stream(writer.event(piece))
    else:
        headers = account.reply_headers()
        text = await service.writers.run(writer.reply) if parameters.has_details else writer.reply()
        await channel.reply(f"[{text}]" if is_root else text, headers)


class _Writer:
    def __init__(self, vocabulary: Vocabulary, generation: Generation, parameters: Parameters, prefix: str) -> None:
        self._vocabulary = vocabulary
        self._generation = generation
        self._parameters = parameters
        self._prefix = prefix
        self._num_events = 0

    def event(self, piece: Piece) -> str:
        self._num_events += 1
        logprob = finite(piece.logprob)
        if not (
            piece.top or piece.finish_reason or logprob is None or piece.token_id in self._vocabulary.special_texts
        ):
            # Nearly every token is this simple, and formatting it directly is much quicker than the JSON encoder.
            token = f'"id":{piece.token_id},"text":{to_json(piece.text)},"logprob":{logprob},"special":false'
            return f'{{"index":{self._num_events},"token":{{{token}}},"generated_text":null,"details":null}}'
        event = {"index": self._num_events, "token": self._token(piece), "generated_text": None, "details": None}
        if piece.top:
            event["top_tokens"] = self._top_tokens(piece)
        if piece.finish_reason:
            event["generated_text"] = self._prefix + piece.transcript.text
            if self._parameters.details:
                event["details"] = self._summary(piece.transcript) | {"input_length": len(self._generation.prompt)}
        return to_json(event)

    def reply(self) -> str:
        best, *others = sorted(self._generation.outputs, key=attrgetter("mean_logprob"), reverse=True)
        reply: dict[str, Any] = {"generated_text": self._prefix + best.text}
        if self._parameters.has_details:
            reply["details"] = self._details(best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self._prefix + other.text, **self._details(other)} for other in others
                ]
        return to_long_json(reply) if self._parameters.has_details else to_json(reply)

    def _summary(self, output: Transcript) -> dict[str, Any]:
        return {
            "finish_reason": output.pieces[-1].finish_reason,
            "generated_tokens": len(output.pieces),
            # The samples of `best_of` share one seed. It is reported only for the first, the one that it would
            # reproduce.
            "seed": None if output.index else self._generation.seed,
        }

    def _details(self, output: Transcript) -> dict[str, Any]:
        details = self._summary(output) | {"prefill": self._prefill(), "tokens": list(map(self._token, output.pieces))}
        if self._parameters.top_n_tokens:
            details["top_tokens"] = list(map(self._top_tokens, output.pieces))
        return details

    def _prefill(self) -> list[dict[str, Any]]:
        if not self._parameters.decoder_input_details:
            return []
        return [
            {"id": token_id, "text": self._vocabulary.text_of(token_id), "logprob": finite(logprob)}
            for token_id, logprob in zip(
                self._generation.prompt, [None, *self._generation.prompt_logprobs], strict=True
            )
        ]

    def _token(self, piece: Piece) -> dict[str, Any]:
        return self._described(piece.token_id, piece.text, piece.logprob)

    def _top_tokens(self, piece: Piece) -> list[dict[str, Any]]:
        text_of = self._vocabulary.text_of
        return [self._described(token, text_of(token), logprob) for token, logprob in piece.top if logprob > -inf]

    def _described(self, token_id: int, text: str, logprob: float | None) -> dict[str, Any]:
        literal = self._vocabulary.special_texts.get(token_id)
        return {"id": token_id, "text": literal or text, "logprob": finite(logprob), "special": literal is not None}
