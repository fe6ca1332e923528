"""Serving an app with uvicorn until a signal comes."""

import json
import logging
import signal
import socket
from datetime import datetime, timezone
from typing import Any

import uvicorn

from hf_paged.server.errors import logger

_BACKLOG = 2048


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    # Without this, TCP would hold a small event back until the next one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def new_server(app: Any, grace_seconds: int) -> uvicorn.Server:
    # No access log: it would record query strings, where clients put keys and prompts by mistake.
    settings = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", backlog=_BACKLOG, timeout_graceful_shutdown=grace_seconds
    )
    return uvicorn.Server(settings)


def serve(app: Any, listener: socket.socket, grace_seconds: int) -> None:
    server = new_server(app, grace_seconds)
    # uvicorn raises the signal again once it has drained, and the default action would skip our caller's clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    address, port = listener.getsockname()[:2]
    logger.info("Listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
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
