"""Running the prompts of a request on the engine."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from time import perf_counter
from typing import cast

from hf_paged.engine.engine import Engine
from hf_paged.engine.request import BadRequest, DetailedRequest, DetailedToken
from hf_paged.server.errors import invalid
from hf_paged.server.options import Options
from hf_paged.server.transcript import Piece, Transcript
from hf_paged.server.vocabulary import Vocabulary

# While tokens are waiting and the socket has room, no `await` suspends the task. So a stream yields to the event loop
# after this many tokens, or it would starve the others.
_TOKENS_PER_TURN = 32


class Generation:
    """One prompt and its outputs. The constructor checks the request, which is too slow for the event loop."""

    def __init__(
        self, engine: Engine, request: DetailedRequest, options: Options, vocabulary: Vocabulary, first_index: int
    ) -> None:
        try:
            self._tokens = cast(AsyncGenerator[DetailedToken, None], engine.astream(request))
        except BadRequest as error:
            raise invalid(error.reason) from None
        self.prompt = list(request.prompt)
        self.seed = request.seed
        self.max_new_tokens: int = request.fields.get("max_new_tokens") or (
            request.fields["max_length"] - len(self.prompt)
        )
        self.prompt_logprobs: list[float] = []
        self.prompt_top: list[list[tuple[int, float]]] = []
        self.num_guessed = 0
        self.outputs = [Transcript(first_index + index, options, vocabulary) for index in range(options.num_outputs)]
        self._is_prompt_only = options.max_new_tokens == 0
        self._num_distinct = options.num_distinct
        self.ready_time = perf_counter()
        # Beam search gives no token until it ends, so its time in the queue is unknown and is counted as zero.
        self.first_token_time = self.ready_time if options.num_beams > 1 else None

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        """Runs the request and yields its pieces. Closing the iterator aborts the request."""
        num_tokens = 0
        async with aclosing(self._tokens) as tokens:
            async for token in tokens:
                if not num_tokens:
                    self.first_token_time = self.first_token_time or perf_counter()
                    self.prompt_logprobs = token.prompt_logprobs or []
                    self.prompt_top = token.prompt_top or []
                if self._is_prompt_only:
                    for output in self.outputs:
                        yield output.empty_end()
                    continue
                self.num_guessed = token.num_guessed
                for output in self.outputs[token.index :: self._num_distinct]:
                    for piece in output.push(token):
                        yield piece
                num_tokens += 1
                if num_tokens % _TOKENS_PER_TURN == 0:
                    await asyncio.sleep(0)


def run(generations: Sequence[Generation]) -> "aclosing[AsyncGenerator[Piece, None]]":
    """Gives the pieces of all generations as they come. Leaving the context aborts the unfinished ones."""
    return aclosing(generations[0].pieces() if len(generations) == 1 else _interleave(generations))


async def run_to_end(generations: Sequence[Generation]) -> None:
    async with run(generations) as pieces:
        async for _ in pieces:
            pass


async def _interleave(generations: Sequence[Generation]) -> AsyncGenerator[Piece, None]:
    queue: asyncio.Queue[Piece | Exception | None] = asyncio.Queue(_TOKENS_PER_TURN)

    async def forward(generation: Generation) -> None:
        try:
            async with aclosing(generation.pieces()) as pieces:
                async for piece in pieces:
                    await queue.put(piece)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(forward(generation)) for generation in generations]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
