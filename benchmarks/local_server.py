"""Running a server program on loopback for the length of a measurement."""

import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile
from urllib.request import ProxyHandler, build_opener

HOST = "127.0.0.1"
open_url = build_opener(ProxyHandler({})).open  # A proxy from the environment could not reach loopback.


@contextmanager
def local_server(command: Sequence[object]) -> Iterator[str]:
    """Adds a free `--port` to the command, and gives the server's URL once its `/health` answers."""
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    url = f"http://{HOST}:{port}"
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"the server ended while it was starting:\n{log.read()[-3000:]}")
                time.sleep(0.05)
            yield url
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    try:
        open_url(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
