"""`model.engine`, the door through which every front end reaches the batch."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from hf_paged.config import PagedConfig
from hf_paged.decoding.ngram_drafter import NGramDrafter
from hf_paged.engine.core_client import CoreClient
from hf_paged.engine.outputs import TokenReader, read_result
from hf_paged.engine.pairs import PairsState, plant_trees, read_pairs
from hf_paged.engine.progress import progress_bar
from hf_paged.engine.request import BadRequest, DetailedRequest, Request, Result, Score, Stats, Token
from hf_paged.engine.request_state import RequestState
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.engine.speculation import share_samples
from hf_paged.models.errors import Unsupported
from hf_paged.runner.kv_cache import PagedKVCache

# Given a snapshot, returns what turns its requests into the engine's records. Only `patching` knows how.
Translator = Callable[[ModelSnapshot], Callable[[Request], RequestState]]
Outcome = Result | BaseException


class Engine:
    """Runs requests, from any number of threads and event loops, in one continuous batch."""

    def __init__(self, model: Any, client: CoreClient, translator: Translator) -> None:
        self.model = model
        self._client = client
        self._translator = translator

    @property
    def config(self) -> PagedConfig:
        return self._client.config

    @property
    def cache(self) -> PagedKVCache:
        return (self._client.snapshots.runner or self.snapshot().runner).cache

    @property
    def is_healthy(self) -> bool:
        """False once no request can succeed any more: a device is lost, or the model has been unpatched."""
        return self._client.fatal_error is None and not self._client.is_closed

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """Check all requests, run them, and return their results in the same order.

        If one fails while it runs, the others finish first. Its error is then raised with an attribute `results`,
        which holds their results and None for each that failed.
        """
        listed, by_index = _listed(requests), {}
        with closing(self.as_completed(listed)) as running, self.progress_bar(len(listed), "request") as count:
            for index, outcome in running:
                by_index[index] = outcome
                count(1)
        outcomes = [by_index[index] for index in range(len(listed))]
        results = [outcome if isinstance(outcome, Result) else None for outcome in outcomes]
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                outcome.results = results  # type: ignore[attr-defined]
                raise outcome
        return [result for result in results if result]

    def as_completed(
        self, requests: Iterable[Request], *, in_order: bool = False
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Check all requests now. Iterating runs them, and yields each one's index with its result or its error."""
        listed = _listed(requests)
        states = self.prepare(listed)
        ready = deque(range(len(states)) if in_order else ())

        def outcomes() -> Generator[tuple[int, Outcome], None, None]:
            for index, state in enumerate(() if in_order else states):
                state.on_end = partial(ready.append, index)
            with self.submitted(states):
                owed = set(range(len(states)))
                while owed:
                    self.wait(lambda: bool(ready) and states[ready[0]].is_done, states)
                    if (index := ready.popleft()) in owed:  # A request may report its end twice.
                        owed.remove(index)
                        yield index, states[index].error or read_result(states[index], listed[index])

        return outcomes()

    def stream(self, request: Request) -> Generator[Token, None, None]:
        """Check the request now, and run it once iteration starts. Closing the iterator aborts it."""
        (state,) = self.prepare([request])
        if isinstance(state.drafter, NGramDrafter) and not self.config.frozen_weights:
            state.drafter = None  # The reader may change the weights after any token.

        def tokens() -> Generator[Token, None, None]:
            reader = TokenReader(state, request)
            self._catch_up(state)
            with self.submitted([state]):
                while not reader.is_exhausted:
                    self.wait(reader.has_news, [state])
                    yield from reader.read()
                    self.refresh(state)
            if state.error:
                raise state.error

        return tokens()

    def astream(self, request: Request) -> AsyncGenerator[Token, None]:
        """`stream` for asyncio. The steps run on another thread."""
        (state,) = self.prepare([request])

        async def tokens() -> AsyncGenerator[Token, None]:
            reader, event_loop, progressed = TokenReader(state, request), asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                try:
                    event_loop.call_soon_threadsafe(progressed.set)
                except RuntimeError:  # The event loop has closed, so nobody is listening.
                    self._client.abort([state])

            state.on_progress = wake
            if not isinstance(request, DetailedRequest):  # The server starts a stream as soon as it has made it.
                self._catch_up(state)
            with self.submitted([state], in_background=True):
                while not reader.is_exhausted:
                    await progressed.wait()
                    progressed.clear()
                    for token in reader.read():
                        yield token
            if state.error:
                raise state.error

        return tokens()

    def score(self, pairs: Iterable[tuple[Iterable[int], Iterable[int]]], *, adapter: str | None = None) -> list[Score]:
        """How likely each pair's continuation is after its context. Both are token ids. `adapter` is as in `Request`.

        What pairs begin with alike is computed once. A list is checked before any of it runs, and an iterator as it is
        read.
        """
        scores: dict[int, Score] = {}
        with (
            closing(self.scores_as_completed(pairs, adapter)) as running,
            self.progress_bar(len(pairs) if isinstance(pairs, Sized) else None, "pair") as count,
        ):
            for index, score in running:
                scores[index] = score
                count(1)
        return [scores[index] for index in range(len(scores))]

    def stats(self) -> Stats:
        client = self._client
        if client.snapshots.runner is None:
            with suppress(Unsupported):
                self.snapshot()
        core, runner = client.core, client.snapshots.runner
        return Stats(
            backend=runner.ops.name if runner else "none",
            blocks_total=core.scheduler.pool.num_blocks if core else client.snapshots.num_blocks,
            blocks_used=client.blocks_used,
            **asdict(client.counters),
            running=len(core.scheduler.running) if core else 0,
            waiting=len(core.scheduler.waiting) if core else 0,
            blocks_wanted=core.max_blocks if core else 0,
        )

    # The rest is for this package's own front ends, and may change in any release.

    @property
    def client(self) -> CoreClient:
        return self._client

    def snapshot(self, earlier: ModelSnapshot | None = None) -> ModelSnapshot:
        """The model as it is now: `earlier` if that still holds. Raises `Unsupported` if it cannot be served."""
        if self._client.is_closed:
            raise RuntimeError("this engine is closed, or its model has been unpatched; patch or load the model again")
        return self._client.renew(earlier) if earlier else self._client.snapshot(self.model)

    def snapshot_of_assistant(self, assistant: Any) -> ModelSnapshot:
        return self._client.snapshots.of_assistant(assistant).take(assistant)

    def prepare(self, requests: list[Request]) -> list[RequestState]:
        translate = self._translator(self._servable_snapshot())
        states = []
        for index, request in enumerate(requests):
            try:
                if not isinstance(request, Request):
                    raise ValueError(f"expected an hf_paged.Request, not {type(request).__name__}")
                states.append(translate(request))
            except (ValueError, TypeError, OverflowError, LookupError, AttributeError) as error:
                raise BadRequest(index, str(error)) from error
            if isinstance(request, DetailedRequest) and request.details.prompt_logprobs:
                states[-1].score_prompt(request.details.prompt_top_n)
        return states

    def scores_as_completed(
        self, pairs: Iterable[Any], adapter: str | None = None
    ) -> Generator[tuple[int, Score], None, None]:
        """Each pair's index and score. Only enough trees to keep the batch full are in the engine at a time."""
        snapshot = self._servable_snapshot()
        if not isinstance(adapter, str | None):
            raise ValueError(f"adapter must be the name of a loaded adapter, not {adapter!r}")
        if adapter is not None:
            snapshot.model.lora.check_choice(adapter)
        for _ in read_pairs(pairs if isinstance(pairs, Sequence) else (), snapshot):
            pass
        trees, width = plant_trees(read_pairs(pairs, snapshot), snapshot), 0
        states: list[PairsState] = []
        try:
            while True:
                num_old = len(states)
                while width < 2 * snapshot.limits.max_sequences and (tree := next(trees, None)):
                    states.append(PairsState(snapshot, tree, adapter))
                    width += states[-1].width
                if not states:
                    return
                self._client.submit(states[num_old:])
                for _ in range(-(-len(states) // 4)):
                    self.wait(lambda: states[0].is_done, states)
                    if states[0].error:
                        raise states[0].error
                    width -= states[0].width
                    yield from states.pop(0).scores()
                snapshot = self.snapshot(snapshot)
        finally:
            self._client.abort(states)

    def progress_bar(self, total: int | None, unit: str) -> AbstractContextManager[Callable[[int], Any]]:
        return progress_bar(self._client, total, unit)

    @contextmanager
    def submitted(self, states: list[RequestState], in_background: bool = False) -> Iterator[None]:
        """Submit the requests, and abort those that are unfinished when the block ends."""
        if len(states) > 1:
            share_samples(states)
        try:
            self._client.submit(states, in_background)
            yield
        finally:
            for state in states:
                state.on_progress = state.on_end = None
            self._client.abort(states)

    def wait(self, is_satisfied: Callable[[], bool], states: Sequence[RequestState]) -> None:
        """Run steps until the condition holds, which these submitted requests must bring about."""
        self._client.wait(is_satisfied, states)

    def wait_for(self, state: RequestState) -> None:
        """Run steps until this submitted request is done, and raise its error if it has one."""
        self.wait(lambda: state.is_done, [state])
        if state.error:
            raise state.error

    def refresh(self, state: RequestState) -> None:
        self._client.refresh(state)

    def _servable_snapshot(self) -> ModelSnapshot:
        try:
            return self.snapshot()
        except Unsupported as obstacle:
            raise Unsupported(f"the engine cannot serve this model: {obstacle}. model.generate() still works") from None

    def _catch_up(self, state: RequestState) -> None:
        """The model may have changed between the making of a stream and its start."""
        if (current := self._client.renew(state.snapshot)) is not state.snapshot:
            state.move_to(current)


def _listed(requests: Iterable[Request]) -> list[Request]:
    if isinstance(requests, Request):
        raise ValueError("the engine takes a list of requests; pass [request]")
    return list(requests)
