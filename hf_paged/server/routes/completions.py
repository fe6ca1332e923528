"""`/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from hf_paged.server.channel import Channel
from hf_paged.server.generation import Generation, run, run_to_end
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.routes.completion_logprobs import LogprobTable
from hf_paged.server.routes.openai_bodies import CompletionBody
from hf_paged.server.routes.openai_replies import FINISH_REASONS, Envelope, usage_of
from hf_paged.server.service import Service
from hf_paged.server.transcript import Piece
from hf_paged.server.vocabulary import Vocabulary


async def completions(service: Service, payload: Payload, channel: Channel) -> None:
    """Continue one prompt or several, as OpenAI's legacy route does."""
    with service.account() as account:
        body, model = await payload.parse(CompletionBody), service.model
        prompts, adapter = body.prompts(service.config), model.adapters.by_model(body.model)
        options = replace(await payload.work_on(body.options, service.config), adapter=adapter)
        name = body.model if body.model in model.adapters.names else model.name
        envelope = Envelope(channel, account, service.writers, body, name, "cmpl", "text_completion")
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
                        if choice.owes_prompt:
                            await channel.event(await service.writers.run(choice.long_chunk, envelope, piece))
                        else:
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
        await envelope.reply(writing, usage, is_long=body.echo or body.logprobs is not None)


class _Choice:
    def __init__(
        self, vocabulary: Vocabulary, body: CompletionBody, index: int, prompt: str | list[int], generation: Generation
    ) -> None:
        self.owes_prompt = body.echo
        self._vocabulary = vocabulary
        self._index = index
        self._prompt_text = prompt if isinstance(prompt, str) and not body.truncate_prompt_tokens else None
        self._generation = generation
        self._has_logprobs = body.logprobs is not None
        self._num_echoed = 0  # Characters.

    def write(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        """Builds a choice from the next pieces of its output. A reply that is not streamed passes all of them."""
        text, table = "".join([piece.text for piece in pieces]), LogprobTable(self._vocabulary)
        if self.owes_prompt:
            echoed = self._prompt_text or self._vocabulary.decode(self._generation.prompt, False)
            self.owes_prompt, self._num_echoed, text = False, len(echoed), echoed + text
            if self._has_logprobs:
                table.add_prompt(self._generation, echoed)
        if self._has_logprobs:
            table.add_pieces(pieces, self._num_echoed)
        reason = FINISH_REASONS[pieces[-1].finish_reason] if pieces else "length"
        logprobs = table.columns if self._has_logprobs else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def long_chunk(self, envelope: Envelope, piece: Piece) -> str:
        return envelope.long_chunk([self.write([piece])], self.usage_at(piece))

    def usage_at(self, piece: Piece) -> dict[str, int] | None:
        return usage_of(len(self._generation.prompt), len(piece.transcript.pieces)) if piece.finish_reason else None
