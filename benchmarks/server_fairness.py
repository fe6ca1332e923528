"""A small streaming client's time between tokens beside each heavy request, as a multiple of its time alone.

Some requests ask for many tokens, and the others rightly wait for those. Each is followed by the same request with
an extra, which should add nothing. Run it on an idle machine: python -m benchmarks.server_fairness MODEL
"""

import argparse
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from statistics import mean
from time import perf_counter
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request

from benchmarks.local_server import HOST, local_server, open_url

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HUGE = "The quick brown fox. " * 90_000
Heavy = tuple[str, Callable[[int], dict[str, Any]]]  # A route, and a body for each repeat.


def heavy_requests(num_tokens: int, num_words: int) -> dict[str, Heavy]:
    def answer(**fields: Any) -> Heavy:
        return COMPLETIONS, lambda _: {"prompt": "Once", "max_tokens": num_tokens, "ignore_eos": True, **fields}

    def prompt(**fields: Any) -> Heavy:  # Each repeat starts differently, or the prefix cache would have it.
        return COMPLETIONS, lambda repeat: {"prompt": f"{repeat}{' the' * num_words}", "max_tokens": 1, **fields}

    def schema(repeat: int) -> dict[str, Any]:
        properties = {f"field_{repeat}_{number}": {"type": "integer"} for number in range(500)}
        closed = {"type": "object", "properties": properties, "additionalProperties": False}
        return {"prompt": "Once", "max_tokens": 4, "guided_json": closed}

    stops = [letter * 400_000 for letter in "eta "]
    parts = [{"role": "user", "content": [{"type": "text", "text": ""}] * 60_000}]
    return {
        "8 beams": answer(n=8, use_beam_search=True),
        "  with stop strings": answer(n=8, use_beam_search=True, stop=["never", "ever so", "\n\n\n", "The end."]),
        "8 samples": answer(n=8, stream=True),
        "  with top log-probs": answer(n=8, stream=True, logprobs=5),
        "  with 1.6 MB of stop strings": answer(n=8, stream=True, stop=stops),
        "a long prompt": prompt(),
        "  echoed with top log-probs": prompt(echo=True, logprobs=5),
        "a schema of 500 fields": (COMPLETIONS, schema),
        "a chat of 60,000 parts": (CHAT, lambda _: {"messages": parts, "max_tokens": 1}),
        "1.9 MB truncated to 8 tokens": answer(prompt=HUGE, truncate_prompt_tokens=8, max_tokens=1),
        "/tokenize of 1.9 MB": ("/tokenize", lambda _: {"inputs": HUGE}),
        "/tokenize of 63 kB": ("/tokenize", lambda _: {"inputs": HUGE[:63_000]}),
    }


def posted(url: str, body: dict[str, Any]) -> Request:
    return Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})


def send(request: Request) -> int:
    try:
        with open_url(request) as reply:
            reply.read()
    except HTTPError as error:
        return error.code
    return 200


def gaps_until(url: str, is_over: Callable[[], bool]) -> list[float]:
    """The seconds between a streaming client's tokens."""
    request = posted(url + COMPLETIONS, {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True, "stream": True})
    gaps: list[float] = []
    while not (gaps and is_over()):
        with open_url(request) as reply:
            for earlier, later in pairwise(perf_counter() for line in reply if line.startswith(b"data: {")):
                gaps.append(later - earlier)
                if is_over():
                    break
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="bfloat16")
    for name, default in {"seconds": 2, "new-tokens": 32, "prompt-words": 800}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given, repeats = parser.parse_args(), count()

    def keep_sending(route: str, body: Callable[[int], dict[str, Any]]) -> tuple[int, float]:
        times: list[float] = []
        start = perf_counter()
        while not times or perf_counter() < start + given.seconds:
            request, sent = posted(url + route, body(next(repeats))), perf_counter()
            status = send(request)
            times.append(perf_counter() - sent)
        return status, mean(times)

    flags = ["--model-id", given.model, "--dtype", given.dtype, "--hostname", HOST, "--speculation", "off"]
    with local_server([sys.executable, "-m", "hf_paged", "serve", *flags]) as url, ThreadPoolExecutor(1) as pool:
        send(
            posted(url + COMPLETIONS, {"prompt": "Hi", "guided_regex": "a"})
        )  # The first grammar reads the vocabulary.
        end = perf_counter() + given.seconds
        alone = mean(gaps_until(url, lambda: perf_counter() > end))
        print(f"alone: {alone * 1000:.1f} ms between tokens")
        print(f"{'beside':32}{'multiple':>9}{'longest, ms':>13}{'its status':>12}{'its time, s':>13}")
        for name, heavy in heavy_requests(given.new_tokens, given.prompt_words).items():
            sending = pool.submit(keep_sending, *heavy)
            gaps, (status, seconds) = gaps_until(url, sending.done), sending.result()
            print(f"{name:32}{mean(gaps) / alone:9.2f}{max(gaps) * 1000:13.0f}{status:12}{seconds:13.2f}", flush=True)


if __name__ == "__main__":
    main()
