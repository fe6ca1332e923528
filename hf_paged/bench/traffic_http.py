"""An HTTP client that only notes when bytes came, and reads them after the run.

The load generator often shares its cores with the server, where a client that parsed as it went would be measured too.
"""

import asyncio
import json
import ssl
from collections.abc import Iterator
from time import perf_counter
from typing import Any
from urllib.parse import quote, urlsplit


class Recording(asyncio.Protocol):
    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self.fault: str | None = None
        self._packets: list[tuple[float, bytes]] = []

    def data_received(self, data: bytes) -> None:
        self._packets.append((perf_counter(), data))

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()

    def events(self) -> Iterator[tuple[float, bytes]]:
        """The data of each server-sent event, with the time at which it was complete. Raises `ValueError`."""
        if self.fault:
            raise ValueError(self.fault)
        head = b"".join(data for _, data in self._packets).partition(b"\r\n\r\n")[0].decode("latin-1").lower()
        if not head.startswith("http/1."):
            raise ValueError("the server sent no HTTP reply")
        body = self._body(len(head) + 4, is_chunked="transfer-encoding: chunked" in head)
        if (status := head[9:12]) != "200":
            raise ValueError(f"HTTP {status}: {b''.join(data for _, data in body).decode(errors='replace')[:300]}")
        unread = b""
        for time, data in body:
            *lines, unread = (unread + data).split(b"\n")
            yield from ((time, line[5:]) for line in lines if line.startswith(b"data:"))

    def _body(self, num_head_bytes: int, is_chunked: bool) -> Iterator[tuple[float, bytes]]:
        unread = b""
        for time, packet in self._packets:
            unread += packet[num_head_bytes:]
            num_head_bytes = max(0, num_head_bytes - len(packet))
            if not is_chunked:
                yield time, unread
                unread = b""
            while (start := unread.find(b"\r\n") + 2) > 2:
                end = start + int(unread[:start].partition(b";")[0], 16)
                if len(unread) < end + 2:
                    break
                yield time, unread[start:end]
                unread = unread[end + 2 :]


class Endpoint:
    """A server's `/generate_stream`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must start with http:// or https:// and name a host")
        self._ssl = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = parts.hostname, parts.port or (443 if self._ssl else 80)
        self._head = (
            f"POST {quote(parts.path.rstrip('/'), safe='/%')}/generate_stream HTTP/1.1\r\n"
            f"Host: {parts.netloc.rpartition('@')[2]}\r\nContent-Type: application/json\r\nConnection: close\r\n"
            + (f"Authorization: Bearer {api_key}\r\n" if api_key else "")
        )

    async def post(self, body: Any, timeout: float) -> Recording:
        recording, text = Recording(), json.dumps(body)

        async def exchange() -> None:
            loop = asyncio.get_running_loop()
            transport, _ = await loop.create_connection(lambda: recording, *self._address, ssl=self._ssl)
            try:
                transport.write(f"{self._head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
                await recording.closed.wait()
            finally:
                transport.abort()

        try:
            await asyncio.wait_for(exchange(), timeout)
        except asyncio.TimeoutError:
            recording.fault = f"no whole reply within {timeout:g} s"
        except OSError as error:
            recording.fault = f"cannot connect: {error}"
        return recording
