"""Sending a request to a server's `/generate_stream`, and noting when each part of the reply came.

The load generator often shares its cores with the server. To take little time from it, events are parsed after the run.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

import aiohttp


@dataclass
class Recording:
    """The parts of a reply's body, each with its time of arrival, and what went wrong after the last of them."""

    parts: list[tuple[float, bytes]] = field(default_factory=list)
    fault: str | None = None

    def events(self) -> Iterator[tuple[float, bytes]]:
        """The data of each server-sent event, with the time at which it was complete. A fault raises `ValueError`."""
        unread = b""
        for time, part in self.parts:
            *lines, unread = (unread + part).split(b"\n")
            yield from ((time, line.removeprefix(b"data:")) for line in lines if line.startswith(b"data:"))
        if self.fault:
            raise ValueError(self.fault)


class Endpoint:
    """A server's `/generate_stream`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must start with http:// or https:// and name a host")
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/generate_stream"
        # A proxy that compressed the stream would hold tokens back.
        self._headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})

    async def post(self, body: Any, timeout: float) -> Recording:
        """Each request has a connection of its own, as independent clients would, so no pool limits the load."""
        recording = Recording()
        limit = aiohttp.ClientTimeout(total=timeout if timeout < float("inf") else None)
        try:
            async with aiohttp.request(
                "POST", self._url, json=body, headers=self._headers, timeout=limit, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    return Recording(fault=f"HTTP {reply.status}: {(await reply.text(errors='replace'))[:300]}")
                async for part in reply.content.iter_any():
                    recording.parts.append((perf_counter(), part))
        except asyncio.TimeoutError:
            recording.fault = f"no whole reply within {timeout:g} s"
        except aiohttp.ClientConnectorError as error:
            recording.fault = f"cannot connect: {error.os_error}"
        except aiohttp.ClientPayloadError:
            recording.fault = "the stream ended before its last token"
        except (aiohttp.ClientError, ValueError) as error:
            recording.fault = f"no valid HTTP reply: {error}"
        return recording
