"""The flags and the output that `bench simulate` and `bench measure` have in common."""

import json
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hf_paged.bench.serving.datasets import read_conversations, with_conversations
from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.model_configs import CONFIGS
from hf_paged.bench.serving.replay import Metrics
from hf_paged.bench.serving.server import SYSTEMS, Server
from hf_paged.bench.serving.workloads import WORKLOADS, Workload


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = kind(text)
        except ValueError:
            number = 0
        if not 0 < number < math.inf:
            raise ArgumentTypeError(f"expected a positive {'integer' if kind is int else 'number'}, not {text!r}")
        return number

    return parse


def add_run_arguments(parser: ArgumentParser, model: str, workload: str, duration: str, kv_tokens: str) -> None:
    """`model` and `workload` are default values. `duration` and `kv_tokens` describe their defaults for the help."""
    add = parser.add_argument
    add("--model", default=model, help=f"{', '.join(CONFIGS)}, a config.json, a folder or a Hub name ({model})")
    add("--system", choices=SYSTEMS, default="paged", help="who schedules the requests and their memory (paged)")
    add("--workload", choices=WORKLOADS, default=workload, help=f"the kind of requests ({workload})")
    add("--dataset", type=Path, metavar="FILE", help="a ShareGPT or Alpaca file to take the requests from")
    add("--tokenizer", help="a folder or Hub name to tokenize the dataset with (the model)")
    width = parser.add_mutually_exclusive_group()
    width.add_argument("--samples", type=positive(int), metavar="N", help="parallel samples of each request")
    width.add_argument("--beams", type=positive(int), metavar="N", help="beams of each request")
    add("--rate", type=positive(float), help="requests a second; without it, find the rate that the system sustains")
    add("--duration", type=positive(float), metavar="SECONDS", help=f"how long requests keep arriving ({duration})")
    add("--kv-tokens", type=positive(int), metavar="N", help=f"how many tokens the KV memory holds ({kv_tokens})")
    add(
        "--max-length", type=positive(int), metavar="N", help="the most tokens in a prompt and its output (the model's)"
    )
    add("--block-size", type=int, choices=[2**n for n in range(9)], default=16, metavar="N", help="1, 2, 4 .. 256 (16)")
    add("--preemption", choices=("recompute", "swap"), default="recompute", help="how paged makes room (recompute)")
    add("--seed", type=int, default=0, help="fixes the requests and their times (0)")
    add("--json", action="store_true", help="print one JSON object")


def read_server(arguments: Namespace, kv_tokens: int, max_length: int) -> Server:
    return Server(arguments.system, kv_tokens, max_length, arguments.block_size, arguments.preemption)


def read_workload(arguments: Namespace, max_length: int, load_tokenizer: Callable[[str], Any]) -> Workload:
    width, is_beam_search = arguments.beams or arguments.samples or 1, bool(arguments.beams)
    workload = replace(WORKLOADS[arguments.workload], width=width, is_beam_search=is_beam_search)
    if arguments.dataset is None:
        if arguments.tokenizer:
            raise SetupError("--tokenizer is for a dataset; add --dataset or leave it out")
        return workload
    conversations = read_conversations(arguments.dataset)
    if not arguments.tokenizer and is_bare_config(arguments.model):
        raise SetupError(f"{arguments.model} comes with no tokenizer for the dataset; name one with --tokenizer")
    tokenizer = load_tokenizer(arguments.tokenizer or arguments.model)
    workload, num_dropped = with_conversations(workload, conversations, tokenizer, max_length, arguments.seed)
    if num_dropped:
        print(f"Left out {num_dropped} request(s) of more than {max_length} tokens.", file=sys.stderr)
    return workload


def is_bare_config(model: str) -> bool:
    return model in CONFIGS or Path(model).is_file()


def print_run(
    arguments: Namespace, kind: str, server: Server, workload: Workload, duration: float, metrics: Metrics
) -> None:
    report = {
        "kind": kind,
        "model": arguments.model,
        **asdict(server),
        "workload": arguments.workload,
        "dataset": arguments.dataset and str(arguments.dataset),
        "beams" if workload.is_beam_search else "samples": workload.width,
        "rate": arguments.rate,
        "duration": duration,
        "seed": arguments.seed,
        **asdict(metrics),
    }
    if arguments.json:
        print(json.dumps(report))
        return
    units = {"rate": "req/s", "duration": "s", "normalized_latency": "s/token"}
    units["throughput"] = "req/s" if arguments.rate else "req/s, the most that it sustains"
    for name, value in report.items():
        if value is not None:
            print(f"{name:20}{f'{value:.4g}' if isinstance(value, float) else value} {units.get(name, '')}".rstrip())
