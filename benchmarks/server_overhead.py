"""The server's throughput with streaming clients, as a share of the engine's offline on the same requests.

With `--adapters N` the requests take turns among that many random LoRAs.
Run it on an idle machine: python -m benchmarks.server_overhead MODEL
"""

import argparse
import asyncio
import sys
from itertools import cycle
from math import inf
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.local_server import HOST, local_server
from hf_paged import PagedConfig, Request
from hf_paged.bench.traffic import Arrival, poisson_arrivals, send_all
from hf_paged.bench.traffic_http import Endpoint, Recording
from hf_paged.bench.traffic_report import summarize
from hf_paged.cli.adapter_flag import Adapter, load_adapters, read_adapters
from hf_paged.cli.loading import load_model, load_tokenizer
from hf_paged.server.vocabulary import Vocabulary


class AdapterEndpoint(Endpoint):
    def __init__(self, url: str, adapters: dict[str, Adapter]) -> None:
        super().__init__(url, None)
        self._adapters = adapters

    async def post(self, body: Any, timeout: float) -> Recording:
        if adapter := self._adapters.get(body["inputs"]):
            body["parameters"]["adapter_id"] = adapter.name
        return await super().post(body, timeout)


def save_adapters(name: str, count: int, folder: str) -> str:
    """Each has rank 16 on every linear, and changes the model only a little. Returns `--lora-adapters`."""
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    for number in range(count):
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                weight.detach().normal_(0, 0.002)
        model.save_pretrained(str(Path(folder, str(number))))
    return ",".join(f"{number}={Path(folder, str(number))}" for number in range(count))


def assign(arrivals: list[Arrival], adapters: list[Adapter]) -> dict[str, Adapter]:
    return dict(zip((arrival.prompt for arrival in arrivals), cycle(adapters), strict=False))


def offline_rate(model: Any, vocabulary: Vocabulary, arrivals: list[Arrival], adapters: list[Adapter]) -> float:
    start, chosen = perf_counter(), assign(arrivals, adapters)
    requests = [
        Request(
            vocabulary.last_tokens(arrival.prompt, True, arrival.prompt_tokens),
            tokenizer=vocabulary.tokenizer,
            adapter=chosen[arrival.prompt].peft_name if adapters else None,
            max_new_tokens=arrival.new_tokens,
            do_sample=False,
        )
        for arrival in arrivals
    ]
    results = model.engine.generate(requests)
    return sum(len(result.outputs[0].token_ids) for result in results) / (perf_counter() - start)


def served_rate(url: str, arrivals: list[Arrival], num_clients: int, adapters: list[Adapter]) -> float:
    endpoint = AdapterEndpoint(url, assign(arrivals, adapters))
    summary = summarize(asyncio.run(send_all(endpoint, arrivals, num_clients, timeout=600)))
    if summary["errors"]:
        sys.exit(f"requests failed: {summary['errors']}")
    return summary["tokens_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="bfloat16")
    defaults = {"clients": 64, "requests": 128, "prompt-tokens": 16, "new-tokens": 48, "rounds": 3, "adapters": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        compare(given, save_adapters(given.model, given.adapters, folder) if given.adapters else "")


def compare(given: argparse.Namespace, adapter_flag: str) -> None:
    vocabulary, adapters, shares = Vocabulary(load_tokenizer(given.model)), read_adapters(adapter_flag), []
    config = PagedConfig(frozen_weights=True, max_sequences=given.clients, speculation="off")
    model = load_model(given.model, given.dtype, config)
    load_adapters(model, adapters, None)
    flags = ["--model-id", given.model, "--dtype", given.dtype, "--hostname", HOST, "--speculation", "off"]
    with local_server([sys.executable, "-m", "hf_paged", "serve", *flags, "--lora-adapters", adapter_flag]) as url:
        warm_up = poisson_arrivals(given.clients, inf, 8, 4, seed=0)
        offline_rate(model, vocabulary, warm_up, adapters)
        served_rate(url, warm_up, given.clients, adapters)
        for seed in range(1, given.rounds + 1):  # New prompts each round, or the prefix cache would have them.
            arrivals = poisson_arrivals(given.requests, inf, given.prompt_tokens, given.new_tokens, seed)
            offline = offline_rate(model, vocabulary, arrivals, adapters)
            served = served_rate(url, arrivals, given.clients, adapters)
            shares.append(served / offline)
            print(f"offline {offline:.0f} tokens/s, served {served:.0f} tokens/s: {shares[-1]:.1%}", flush=True)
    print(f"median: {median(shares):.1%}")


if __name__ == "__main__":
    main()
