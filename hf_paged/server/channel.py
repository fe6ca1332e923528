"""Answering one HTTP request, for as long as its client is there."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from math import isfinite
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hf_paged.server.errors import ApiError, failure, shutting_down

KEEP_ALIVE_SECONDS = 15.0
_CLIENT_LEFT = 499
FAREWELL_SECONDS = 1.0  # How long a client may take to accept the error that says the server is going.
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

# The JSON is kept to ASCII, because some clients also split a stream's lines at U+2028.
_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
to_json = _encoder.encode


def to_long_json(value: Any) -> str:
    """For a worker thread. `to_json` is faster, but would hold the GIL until it is done."""
    return "".join(_encoder.iterencode(value))


def finite(number: float | None) -> float | None:
    return number if number is not None and isfinite(number) else None


def _native_error(error: ApiError) -> list[str]:
    return [to_json(error.body())]


class Channel:
    """Sends one JSON reply, or one stream of server-sent events."""

    def __init__(self, send: Send) -> None:
        self.is_started = False
        self.is_complete = False
        self._send = send
        self._is_idle = False
        self._error_events: Callable[[ApiError], list[str]] | None = None  # Set once a stream is open.

    async def reply(self, text: str, headers: Mapping[str, str] | None = None, status: int = 200) -> None:
        body = text.encode()
        await self._start(
            status, {"content-type": "application/json", "content-length": str(len(body)), **(headers or {})}
        )
        await self._end(body)

    async def open_stream(
        self, headers: Mapping[str, str], error_events: Callable[[ApiError], list[str]] = _native_error
    ) -> None:
        await self._start(200, {**_STREAM_HEADERS, **headers})
        self._error_events = error_events

    def event(self, data: str) -> Awaitable[None]:
        """Sends an event, and waits if the client is slow. The engine goes on meanwhile, and keeps the tokens."""
        self._is_idle = False
        return self._send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})

    async def close_stream(self, *last_events: str) -> None:
        await self._end("".join(f"data: {data}\n\n" for data in last_events).encode())

    async def fail(self, error: ApiError) -> None:
        if not self.is_started:
            await self.reply(to_json(error.body()), status=error.status)
        elif self._error_events and not self.is_complete:
            await self.close_stream(*self._error_events(error))

    async def keep_alive(self) -> None:
        """Sends a comment when a stream is silent, as it is while queued, since proxies drop silent connections."""
        while True:
            self._is_idle = True
            # A silence may begin just after a check and last for two sleeps, so each is half the limit.
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
            if self._is_idle and self._error_events and not self.is_complete:
                await self._send({"type": "http.response.body", "body": b":\n\n", "more_body": True})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.is_started = True
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _end(self, body: bytes) -> None:
        self.is_complete = True
        await self._send({"type": "http.response.body", "body": body})


class Exchange(Response):
    """Runs `answer`, and cancels it when the client leaves.

    It waits on `receive` for the whole time. Polling it, or waiting for a write to fail, misses a disconnect behind
    some middleware and while a request is queued.
    """

    def __init__(self, answer: Callable[[Channel], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        channel = Channel(send)
        work = asyncio.create_task(self._answer_or_fail(channel))
        departure = asyncio.create_task(_wait_for_disconnect(receive))
        tasks = work, departure, asyncio.create_task(channel.keep_alive())
        is_shut_down = False
        try:
            await asyncio.wait((work, departure), return_when=asyncio.FIRST_COMPLETED)
            if channel.is_complete:  # ASGI also reports a disconnect when the response has finished.
                await work
        except asyncio.CancelledError:  # An ASGI server does this to what is still open when its grace period ends.
            is_shut_down = True
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if is_shut_down:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(channel.fail(shutting_down()), FAREWELL_SECONDS)
        elif (
            not channel.is_started
        ):  # The client has gone, but middleware raises an error unless some response is sent.
            await channel.reply("{}", status=_CLIENT_LEFT)

    async def _answer_or_fail(self, channel: Channel) -> None:
        try:
            await self._answer(channel)
        except Exception as error:
            await channel.fail(failure(error))


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
