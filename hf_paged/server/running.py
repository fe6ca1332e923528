"""Serving an app with uvicorn until a signal comes."""

import asyncio
import gc
import json
import logging
import signal
import socket
from datetime import datetime, timezone
from math import ceil
from typing import Any

import uvicorn

from hf_paged.server.channel import FAREWELL_SECONDS
from hf_paged.server.errors import logger

_BACKLOG = 2048


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    # Without this, TCP would hold a small event back until the next one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    """Ends the grace period itself. uvicorn would not wait for the requests that it cancels to send their errors."""

    grace_seconds = 0

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timer = asyncio.get_running_loop().call_later(self.grace_seconds, self._end_requests)
        await super().shutdown(sockets)
        timer.cancel()

    def _end_requests(self) -> None:
        if tasks := list(self.server_state.tasks):
            logger.warning("The grace period is over; ending %d open request(s)", len(tasks))
        for task in tasks:
            task.cancel()


def new_server(app: Any, grace_seconds: int) -> uvicorn.Server:
    # No access log: it would record query strings, where clients put keys and prompts by mistake.
    last_seconds = grace_seconds + ceil(2 * FAREWELL_SECONDS)
    server = _Server(
        uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", backlog=_BACKLOG, timeout_graceful_shutdown=last_seconds
        )
    )
    server.grace_seconds = grace_seconds
    return server


def serve(app: Any, listener: socket.socket, grace_seconds: int) -> None:
    server = new_server(app, grace_seconds)
    # uvicorn raises the signal again once it has drained, and the default action would skip our caller's clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    address, port = listener.getsockname()[:2]
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    # A large body sets off a full collection, which would walk all of torch and transformers while everyone waits.
    gc.collect()
    gc.freeze()
    logger.info("Listening on %s (a page to try it is at %s/ui)", url, url)
    server.run([listener])


def configure_logging(level: int, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.captureWarnings(True)
    logger.setLevel(level)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, timezone.utc).isoformat()
        message = super().format(record)
        return json.dumps(
            {"timestamp": timestamp, "level": record.levelname, "message": message, "target": record.name}
        )
