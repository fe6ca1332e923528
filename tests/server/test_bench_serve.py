"""`hf-paged bench serve`."""

import json
import socket
from itertools import pairwise
from statistics import mean, stdev

import pytest

from hf_paged.bench import traffic_http
from hf_paged.bench.traffic import Outcome, poisson_arrivals
from hf_paged.bench.traffic_report import summarize
from hf_paged.cli import main
from tests.server.byte_model import byte_model
from tests.server.live import serving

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


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"c\r\n:\n\ndata:1\n\nd\r\n6\r\nata:2\n\r\n1\r\n\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n\r\n:\n\ndata:1\n\ndata:2\n\n",
    ],
)
def test_events_are_timed_however_the_bytes_come(reply, monkeypatch):
    monkeypatch.setattr(traffic_http, "perf_counter", iter(range(len(reply))).__next__)
    recording = traffic_http.Recording()
    for byte in reply:
        recording.data_received(bytes([byte]))
    times, events = zip(*recording.events(), strict=True)
    assert events == (b"1", b"2")
    assert [0 < time - reply.index(b":%b\n" % event) < 10 for time, event in zip(times, events, strict=True)] == [
        True
    ] * 2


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
