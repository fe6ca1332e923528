"""Real servers on loopback: on a thread of the test, or as the command in a process of its own."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from hf_paged.server import create_app
from hf_paged.server.running import listen, new_server
from tests.server.byte_model import TOKENIZER, events_of

PATIENCE = 120  # Seconds. It only turns a hang into a failure.


def wait_until(is_met):
    deadline = time.monotonic() + PATIENCE
    while not (found := is_met()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)
    return found


class Client(httpx.Client):
    def __init__(self, port):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False, verify=False)
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(self, inputs="Hello", **parameters):
        return self.ok("/generate", inputs=inputs, parameters=parameters)

    def generate_stream(self, inputs="Hello", **parameters):
        return events_of(self.post("/generate_stream", json={"inputs": inputs, "parameters": parameters}))

    def metrics(self):
        lines = [line.rsplit(" ", 1) for line in self.get("/metrics").text.splitlines() if not line.startswith("#")]
        return {name: float(value) for name, value in lines}

    def open_request(self, path, body, headers=None):
        """A bare socket that has sent a request, to hang up or to read slowly. `body` may be the bytes of a part."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        fields = {"Host": "test", "Content-Type": "application/json", **(headers or {"Content-Length": len(data)})}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + data)
        return connection


def read_until(connection, ending):
    data = b""
    while ending not in data:
        packet = connection.recv(65536)
        assert packet, data
        data += packet
    return data


@contextmanager
def serving(model, tokenizer=TOKENIZER, middleware=None, **settings):
    app = create_app(model, tokenizer, **settings)
    if middleware:
        app.add_middleware(middleware)
    server, listener = new_server(app, grace_seconds=5), listen("127.0.0.1", 0)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # So that a slow reader is soon felt.
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with Client(listener.getsockname()[1]) as client:
            client.model, client.server = model, server
            yield client
            wait_until(lambda: model.engine.stats().blocks_used == 0)
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def launched(log: Path, *flags, environment=None):
    """`hf-paged serve` on a free port."""
    with log.open("w") as output:
        command = [sys.executable, "-m", "hf_paged", "serve", "--port", "0", *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    def port():
        assert process.poll() is None, log.read_text()
        return re.search(r"Listening on http://127.0.0.1:(\d+)\D", log.read_text())

    try:
        with Client(int(wait_until(port)[1])) as client:
            client.process = process
            yield client
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()


class Gate:
    """Holds the engine at the start of a step until it is let through, so that no test depends on speed."""

    def __init__(self, model):
        self.is_waiting = False
        self.error = None
        self._is_open = False
        self._passes = threading.Semaphore(0)
        self._hook = model.get_input_embeddings().register_forward_pre_hook(self._hold)

    def _hold(self, *_):
        if not self._is_open:
            self.is_waiting = True
            assert self._passes.acquire(timeout=PATIENCE)
        if error := self.error:
            self.error = None
            raise error

    def step(self):
        wait_until(lambda: self.is_waiting)
        self.is_waiting = False
        self._passes.release()

    def open(self):
        self._is_open = True
        self._passes.release()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()
        self._hook.remove()
