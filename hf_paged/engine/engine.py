"""`model.engine`."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from hf_paged.cache.kv_cache import PagedKVCache
from hf_paged.engine.config import PagedConfig
from hf_paged.engine.job import Call, Job
from hf_paged.engine.loop import Loop
from hf_paged.engine.reading import TokenReader, read_result
from hf_paged.engine.request import Request, Result, Stats, Token
from hf_paged.models import family_of
from hf_paged.models.bound import Unsupported

# Given a call, returns what turns its requests into jobs.
Translator = Callable[[Call], Callable[[Request], Job]]


class Engine:
    """Runs requests, from any number of threads and event loops, in one continuous batch."""

    def __init__(self, model: Any, loop: Loop, translator: Translator) -> None:
        self._model = model
        self._loop = loop
        self._translator = translator

    @property
    def config(self) -> PagedConfig:
        return self._loop.config

    @property
    def cache(self) -> PagedKVCache:
        return (self._loop.runner or self._open_call().runner).cache

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """Check all requests, run them, and return their results in the same order.

        If one fails while it runs, the others finish first. Its error is then raised with an attribute `results`,
        which holds their results and None for each that failed.
        """
        with closing(self._outcomes(requests)) as running:
            outcomes = list(running)
        results = [outcome if isinstance(outcome, Result) else None for outcome in outcomes]
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                outcome.results = results  # type: ignore[attr-defined]
                raise outcome
        return [result for result in results if result]

    def stream(self, request: Request) -> Generator[Token, None, None]:
        """Check the request now, and run it once iteration starts. Closing the iterator aborts it."""
        _, (job,) = self._prepare([request])

        def tokens() -> Generator[Token, None, None]:
            reader = TokenReader(job, request)
            try:
                self._catch_up(job)
                self._loop.submit([job])
                while not reader.is_exhausted:
                    self._loop.wait(job, reader.has_news)
                    yield from reader.read()
                    self._loop.refresh(job)
                if job.error:
                    raise job.error
            finally:
                self._loop.abort([job])

        return tokens()

    def astream(self, request: Request) -> AsyncGenerator[Token, None]:
        """`stream` for asyncio. The steps run on another thread."""
        _, (job,) = self._prepare([request])

        async def tokens() -> AsyncGenerator[Token, None]:
            reader, event_loop, progressed = TokenReader(job, request), asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                try:
                    event_loop.call_soon_threadsafe(progressed.set)
                except RuntimeError:  # The event loop has closed, so nobody is listening.
                    self._loop.abort([job])

            job.on_progress = wake
            try:
                self._catch_up(job)
                self._loop.submit_unattended(job)
                while not reader.is_exhausted:
                    await progressed.wait()
                    progressed.clear()
                    for token in reader.read():
                        yield token
                if job.error:
                    raise job.error
            finally:
                job.on_progress = None
                self._loop.abort([job])

        return tokens()

    def stats(self) -> Stats:
        loop = self._loop
        if loop.runner is None:
            with suppress(Unsupported):
                self._open_call()
        batch = loop.batch
        return Stats(
            backend=loop.runner.ops.name if loop.runner else "none",
            blocks_total=batch.scheduler.pool.num_blocks if batch else loop.num_blocks,
            blocks_used=loop.blocks_used,
            **asdict(loop.counters),
        )

    def _outcomes(self, requests: Iterable[Request]) -> Generator[Result | BaseException, None, None]:
        """Check all requests now. Then yield each one's result or error, in order, as soon as it is there."""
        if isinstance(requests, Request):
            raise ValueError("generate() takes a list of requests; pass [request]")
        listed = list(requests)
        _, jobs = self._prepare(listed)

        def outcomes() -> Generator[Result | BaseException, None, None]:
            try:
                self._loop.submit(jobs)
                for job, request in zip(jobs, listed, strict=True):
                    self._loop.wait(job)
                    yield job.error or read_result(job, request)
            finally:
                self._loop.abort(jobs)

        return outcomes()

    def _catch_up(self, job: Job) -> None:
        """The model may have changed between the making of a stream and its start."""
        if (current := self._loop.renew(job.call)) is not job.call:
            job.move_to(current)

    def _prepare(self, requests: list[Request]) -> tuple[Call, list[Job]]:
        try:
            call = self._open_call()
        except Unsupported as obstacle:
            raise ValueError(f"the engine cannot serve this model: {obstacle}. model.generate() still works") from None
        translate, jobs = self._translator(call), []
        for index, request in enumerate(requests):
            try:
                if not isinstance(request, Request):
                    raise ValueError(f"expected an hf_paged.Request, not {type(request).__name__}")
                jobs.append(translate(request))
            except (ValueError, TypeError, OverflowError, LookupError, AttributeError) as error:
                raise BadRequest(index, str(error)) from error
        return call, jobs

    def _open_call(self) -> Call:
        family = family_of(self._model)
        if family is None or vars(self._model).get("_paged_loop") is not self._loop:
            raise RuntimeError("this engine's model has been unpatched; patch it again and use its new `engine`")
        return self._loop.open_call(family)


class BadRequest(ValueError):
    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return f"request {self.index}: {self.reason}"
