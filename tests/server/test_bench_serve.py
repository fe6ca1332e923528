"""`hf-paged bench serve`."""

import asyncio
import json
import socket
from itertools import pairwise
from math import inf
from statistics import mean, stdev

import pytest

from hf_paged.bench.traffic import Outcome, poisson_arrivals, send_all
from hf_paged.bench.traffic_http import Endpoint, Recording
from hf_paged.bench.traffic_report import summarize
from hf_paged.cli import main
from tests.server.byte_model import byte_model
from tests.server.live import PATIENCE, serving

SMALL = ["--num-requests", "12", "--prompt-tokens", "10", "--new-tokens", "6"]


def test_arrivals_are_poisson():
    arrivals = poisson_arrivals(4000, rate=5, prompt_tokens=3, new_tokens=9, seed=0)
    gaps = [later.seconds - earlier.seconds for earlier, later in pairwise(arrivals)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((0.2, 0.2), rel=0.06)
    assert mean(arrival.new_tokens for arrival in arrivals) == pytest.approx(9, rel=0.02)


def test_the_figures():
    summary = summarize([Outcome(0, [1, 2, 3], None), Outcome(1, [4], None), Outcome(0, [9], "cut short")])
    assert (summary["tokens_per_second"], summary["requests_per_second"]) == (1, 0.5)
    means = [summary[key]["mean"] for key in ("time_to_first_token_ms", "inter_token_ms", "normalized_ms")]
    assert means == [2000, 1000, 2000]
    assert summary["errors"] == {"cut short": 1}


def test_an_event_has_the_time_of_its_last_byte():
    body = b":\n\ndata:1\n\ndata:2\n\n"
    recording = Recording([(time, bytes([byte])) for time, byte in enumerate(body)])
    assert list(recording.events()) == [(body.index(b"1") + 1, b"1"), (body.index(b"2") + 1, b"2")]


def outcomes_from(reply, count=1, timeout=PATIENCE):
    """Sends `count` requests to a server that gives each the bytes of `reply`, but only once all of them are open."""

    async def exchange():
        writers, all_open = [], asyncio.Event()

        async def answer(reader, writer):
            await reader.readuntil(b"}}")
            writers.append(writer)
            if len(writers) == count:
                all_open.set()
            await all_open.wait()
            if reply is None:
                await reader.read()
            else:
                writer.write(reply)
            writer.close()

        async with await asyncio.start_server(answer, "127.0.0.1", 0, backlog=count) as server:
            endpoint = Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)
            return await send_all(endpoint, poisson_arrivals(count, inf, 2, 2, seed=0), None, timeout)

    return asyncio.run(exchange())


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENTS = b':\n\ndata:{}\n\ndata:{"generated_text": "%b"}\n\n'


def test_hundreds_of_streams_are_open_at_once():
    reply = CHUNKED + b"".join(b"1\r\n%c\r\n" % byte for byte in EVENTS % b"a") + b"0\r\n\r\n"
    assert [(len(each.token_times), each.error) for each in outcomes_from(reply, 300)] == [(2, None)] * 300


def test_a_long_last_event_in_a_reply_without_chunks():
    (outcome,) = outcomes_from(b"HTTP/1.1 200 OK\r\n\r\n" + EVENTS % (b"a" * 10**6))
    assert (len(outcome.token_times), outcome.error) == (2, None)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (CHUNKED + b"9\r\ndata:{}\n\n\r\n", "ended before its last token"),
        (b'HTTP/1.1 200 OK\r\n\r\ndata:{"error": "no luck"}\n\n', "no luck"),
        (b"HTTP/1.1 307 Moved\r\nLocation: /other\r\n\r\n", "HTTP 307"),
        (b"Hello\r\n\r\n", "no valid HTTP reply"),
        (b"", "no valid HTTP reply"),
    ],
)
def test_a_broken_reply_is_that_requests_error(reply, reason):
    assert reason in outcomes_from(reply)[0].error


def test_a_silent_server_times_out():
    assert outcomes_from(None, timeout=0.1)[0].error == "no whole reply within 0.1 s"


def test_counts_agree_with_the_servers(server, capsys):
    before = server.metrics()
    assert main(["bench", "serve", "--url", server.url, "--rate", "200", "--json", *SMALL]) == 0
    summary, after = json.loads(capsys.readouterr().out), server.metrics()
    new_tokens, prompt_tokens = (
        after[name] - before[name] for name in ("tgi_request_generated_tokens_sum", "tgi_request_input_length_sum")
    )
    assert (summary["completed"], summary["new_tokens"]) == (12, new_tokens)
    assert prompt_tokens == sum(arrival.prompt_tokens for arrival in poisson_arrivals(12, 200, 10, 6, seed=0))


def test_key_concurrency_and_failures(capsys):
    with serving(byte_model(), api_key="k", max_concurrent_requests=2, max_input_tokens=15) as server:
        command = ["bench", "serve", "--url", server.url, "--concurrency", "2", *SMALL]
        assert main([*command, "--api-key", "k"]) == 0
        assert "12 of 12 requests" in capsys.readouterr().out
        assert main([*command, "--api-key", "k", "--prompt-tokens", "16"]) == 1
        assert "failed: HTTP 422" in capsys.readouterr().out
        assert main([*command, "--api-key", "wrong"]) == 2
        assert "HTTP 401" in capsys.readouterr().err


def test_no_server_there(capsys):
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", "--url", f"http://127.0.0.1:{unlistened.getsockname()[1]}", *SMALL]) == 2
    assert "cannot connect" in capsys.readouterr().err
    assert main(["bench", "serve", "--url", "3000"]) == 2
    assert "http://" in capsys.readouterr().err
