"""`/v1/completions`."""

from collections.abc import Sequence
from math import inf
from operator import attrgetter
from typing import Any

from hf_paged.server.channel import Channel, finite
from hf_paged.server.generation import Generation, run, run_to_end
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.routes.openai_bodies import CompletionBody
from hf_paged.server.routes.openai_replies import FINISH_REASONS, Envelope, usage_of
from hf_paged.server.service import Service
from hf_paged.server.transcript import Piece
from hf_paged.server.vocabulary import Vocabulary


async def completions(service: Service, payload: Payload, channel: Channel) -> None:
    """Continue one prompt or several, as OpenAI's legacy route does."""
    with service.account() as account:
        body = await payload.parse(CompletionBody)
        prompts, options = body.prompts(service.config), body.options(service.config)
        envelope = Envelope(channel, account, body, service.model.name, "cmpl", "text_completion")
        with service.slots(len(prompts) * options.width):
            generations = await service.prepare(account, prompts, options)
            choices = [
                _Choice(service.vocabulary, body, place * body.n + rank, prompt, generation)
                for place, (prompt, generation) in enumerate(zip(prompts, generations, strict=True))
                for rank in range(body.n)
            ]
            if body.stream:
                await envelope.open_stream()
                async with run(generations) as pieces:
                    async for piece in pieces:
                        choice = choices[piece.transcript.index]
                        await channel.event(envelope.chunk(choice.write([piece]), choice.usage_at(piece)))
            else:
                await run_to_end(generations)
        usage = usage_of(account.num_prompt_tokens, account.num_new_tokens)
        if body.stream:
            await envelope.close_stream(usage)
            return
        outputs = []
        for generation in generations:
            is_contest = options.num_outputs > body.n
            ranked = sorted(generation.outputs, key=attrgetter("mean_logprob"), reverse=True)
            outputs += ranked[: body.n] if is_contest else generation.outputs
        writing = (choice.write(output.pieces) for choice, output in zip(choices, outputs, strict=True))
        await envelope.reply(list(writing) if body.logprobs is None else await service.off_loop(list, writing), usage)


class _Choice:
    def __init__(
        self, vocabulary: Vocabulary, body: CompletionBody, index: int, prompt: str | list[int], generation: Generation
    ) -> None:
        self._vocabulary = vocabulary
        self._body = body
        self._index = index
        self._prompt = prompt
        self._generation = generation
        self._owes_prompt = body.echo
        self._offset = 0

    def write(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        """Builds a choice from the next pieces of its output. A reply that is not streamed passes all of them."""
        text = "".join([piece.text for piece in pieces])
        if self._owes_prompt:
            prompt = self._prompt
            text = (prompt if isinstance(prompt, str) else self._vocabulary.decode(prompt, False)) + text
        logprobs = None if self._body.logprobs is None else self._logprobs(pieces)
        self._owes_prompt = False
        reason = FINISH_REASONS[pieces[-1].finish_reason]
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def usage_at(self, piece: Piece) -> dict[str, int] | None:
        return usage_of(len(self._generation.prompt), len(piece.transcript.pieces)) if piece.finish_reason else None

    def _logprobs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        text_of, generation = self._vocabulary.text_of, self._generation
        token_ids = [piece.token_id for piece in pieces]
        logprobs = [piece.logprob for piece in pieces]
        tops: list[dict[str, float] | None] = [
            {text_of(token_id): logprob for token_id, logprob in piece.top if logprob > -inf} for piece in pieces
        ]
        if self._owes_prompt:
            token_ids[:0] = generation.prompt
            logprobs[:0] = [None, *generation.prompt_logprobs]
            tops[:0] = [None] * len(generation.prompt)
        tokens, offsets = list(map(text_of, token_ids)), []
        for token_id, token in zip(token_ids, tokens, strict=True):
            offsets.append(self._offset)
            self._offset += 0 if token_id in self._vocabulary.special_texts else len(token)
        return {
            "tokens": tokens,
            "token_logprobs": list(map(finite, logprobs)),
            "top_logprobs": tops,
            "text_offset": offsets,
        }
