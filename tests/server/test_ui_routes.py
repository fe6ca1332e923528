"""`/ui` as HTTP. test_ui_page.py runs the page."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import pytest

from hf_paged.server.ui import routes
from tests.server.byte_model import CONTEXT, byte_model
from tests.server.live import Gate, serving, wait_until

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def guarded():
    with serving(byte_model(), model_id="tiny", api_key="sesame") as client:
        yield client


def test_the_page_and_all_that_it_links_load_without_the_key(guarded):
    types, paths = {}, ["/ui"]
    while paths:
        reply = guarded.get(path := paths.pop())
        assert reply.status_code == 200
        assert reply.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert not re.search("https?:|unsafe-", reply.text + reply.headers["content-security-policy"])
        types[path] = reply.headers["content-type"]
        links = re.findall(r'(?:href=|src=|from |import )"((?!data:)[^"]+)"', reply.text)
        paths += {urljoin(path, link) for link in links} - {*types, *paths}
    assert [types[path] for path in ("/ui", "/ui/pool.css", "/ui/api.js")] == [
        f"text/{kind}; charset=utf-8" for kind in ("html", "css", "javascript")
    ]
    assert guarded.get("/ui/", follow_redirects=True).url.path == "/ui"


@pytest.mark.parametrize("name", ["routes.py", "missing.js", "..%2Fapp.py", "index.html"])
def test_no_other_file_is_served(guarded, name):
    reply = guarded.get(f"/ui/{name}")
    assert (reply.status_code, reply.json()["error_type"]) == (404, "route")


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
@pytest.mark.parametrize("path", ["/ui/pool", "/ui/settings"])
def test_the_data_needs_the_key(guarded, path, headers):
    reply = guarded.get(path, headers=headers)
    assert (reply.status_code, reply.json()["error_type"]) == (401, "unauthorized")


def test_the_settings_are_the_servers(guarded):
    assert guarded.get("/ui/settings", headers=KEY).json() == {
        "model_id": "tiny",
        "has_chat_template": True,
        "max_input_tokens": CONTEXT - 1,
        "max_total_tokens": CONTEXT,
        "max_num_beams": 8,
        "prefix_caching": True,
    }


@pytest.mark.parametrize("first_block", ["-1", "1.5", "", "x", "9" * 5000])
def test_a_bad_block_id_is_refused(guarded, first_block):
    reply = guarded.get("/ui/pool", params={"first_block": first_block}, headers=KEY)
    assert reply.status_code == 422
    assert "`first_block` must be" in reply.json()["error"]


def test_the_pool_is_read_in_the_middle_of_a_step(guarded):
    body = {"inputs": "x" * 40, "parameters": {"num_beams": 4, "max_new_tokens": 4}}
    with ThreadPoolExecutor(1) as thread, Gate(guarded.model) as gate:
        reply = thread.submit(guarded.post, "/generate", json=body, headers=KEY)
        wait_until(lambda: gate.is_waiting)
        while not (pool := guarded.get("/ui/pool", headers=KEY)).json()["shared"]:
            gate.step()
            wait_until(lambda: gate.is_waiting)
    assert reply.result().status_code == 200
    assert pool.headers["cache-control"] == "no-store"
    assert [pool.json()[name] for name in ("shared", "owned", "saved", "running")] == [2, 4, 6, 1]
    assert pool.json()["cells"][:7] == [4, 4, 1, 1, 1, 1, 0]


def test_the_engine_is_watched_only_while_someone_with_the_key_asks(guarded, monkeypatch):
    client = guarded.model.engine.client
    monkeypatch.setattr(routes, "WATCH_SECONDS", 1000)
    guarded.get("/ui/pool", headers=KEY)
    assert client.watcher
    monkeypatch.setattr(routes, "WATCH_SECONDS", 0)
    guarded.get("/ui/pool", headers=KEY)
    wait_until(lambda: client.watcher is None)
    monkeypatch.setattr(routes, "WATCH_SECONDS", 1000)
    guarded.get("/ui"), guarded.get("/ui/pool")
    assert client.watcher is None
