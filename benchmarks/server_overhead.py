"""The server's throughput with streaming clients, as a share of the engine's offline on the same requests.

Run it on an idle machine: python -m benchmarks.server_overhead MODEL
"""

import argparse
import asyncio
import sys
from math import inf
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.local_server import HOST, local_server
from hf_paged import PagedConfig, Request
from hf_paged.bench.traffic import Arrival, poisson_arrivals, send_all
from hf_paged.bench.traffic_http import Endpoint
from hf_paged.bench.traffic_report import summarize
from hf_paged.cli.loading import load_model, load_tokenizer


def offline_rate(model: Any, tokenizer: Any, arrivals: list[Arrival]) -> float:
    start = perf_counter()
    requests = [
        Request(
            tokenizer(arrival.prompt).input_ids[-arrival.prompt_tokens :],
            tokenizer=tokenizer,
            max_new_tokens=arrival.new_tokens,
            do_sample=False,
        )
        for arrival in arrivals
    ]
    results = model.engine.generate(requests)
    return sum(len(result.outputs[0].token_ids) for result in results) / (perf_counter() - start)


def served_rate(url: str, arrivals: list[Arrival], num_clients: int) -> float:
    summary = summarize(asyncio.run(send_all(Endpoint(url, None), arrivals, num_clients, timeout=600)))
    if summary["errors"]:
        sys.exit(f"requests failed: {summary['errors']}")
    return summary["tokens_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="bfloat16")
    for name, default in {"clients": 64, "requests": 128, "prompt-tokens": 16, "new-tokens": 48, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    tokenizer, shares = load_tokenizer(given.model), []
    config = PagedConfig(frozen_weights=True, max_sequences=given.clients, speculation="off")
    model = load_model(given.model, given.dtype, config)
    flags = ["--model-id", given.model, "--dtype", given.dtype, "--hostname", HOST, "--speculation", "off"]
    with local_server([sys.executable, "-m", "hf_paged", "serve", *flags]) as url:
        warm_up = poisson_arrivals(given.clients, inf, 8, 4, seed=0)
        offline_rate(model, tokenizer, warm_up)
        served_rate(url, warm_up, given.clients)
        for seed in range(1, given.rounds + 1):  # New prompts each round, or the prefix cache would have them.
            arrivals = poisson_arrivals(given.requests, inf, given.prompt_tokens, given.new_tokens, seed)
            offline, served = offline_rate(model, tokenizer, arrivals), served_rate(url, arrivals, given.clients)
            shares.append(served / offline)
            print(f"offline {offline:.0f} tokens/s, served {served:.0f} tokens/s: {shares[-1]:.1%}", flush=True)
    print(f"median: {median(shares):.1%}")


if __name__ == "__main__":
    main()
