"""Send Poisson traffic to a running server, and report throughput and latency.

The server may be `hf-paged serve` or TGI. Requests are streamed and greedy, and may end early at EOS. The exit status
is 1 if any failed.
"""

import argparse
import json
import os
from math import inf

from hf_paged.cli.flags import positive_int
from hf_paged.cli.launcher_flags import DEFAULT_PORT, LOOPBACK
from hf_paged.cli.parsing import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default=f"http://{LOOPBACK}:{DEFAULT_PORT}", help="default: %(default)s")
    add("--api-key", metavar="KEY", help="default: the variable API_KEY")
    add("--rate", type=_above_zero, default=inf, help="mean requests a second (default: inf, all at once)")
    add("--concurrency", type=positive_int, metavar="N", help="the most requests open at once (default: no limit)")
    add("--num-requests", type=positive_int, default=64, metavar="N", help="default: %(default)s")
    add("--prompt-tokens", type=positive_int, default=64, metavar="N", help="their mean (default: %(default)s)")
    add("--new-tokens", type=positive_int, default=64, metavar="N", help="their mean (default: %(default)s)")
    add("--timeout", type=_above_zero, default=600.0, metavar="SECONDS", help="for a request (default: 600)")
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="draws the traffic; a repeat hits the prefix cache (default: 0)",
    )
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    import asyncio

    from hf_paged.bench.traffic import poisson_arrivals, send_all
    from hf_paged.bench.traffic_http import Endpoint
    from hf_paged.bench.traffic_report import as_text, summarize

    try:
        endpoint = Endpoint(arguments.url, arguments.api_key or os.environ.get("API_KEY"))
    except ValueError as error:
        raise UserError(f"--url cannot be {arguments.url!r}: {error}") from None
    arrivals = poisson_arrivals(
        arguments.num_requests, arguments.rate, arguments.prompt_tokens, arguments.new_tokens, arguments.seed
    )
    outcomes = asyncio.run(send_all(endpoint, arrivals, arguments.concurrency, arguments.timeout))
    if all(outcome.error is not None for outcome in outcomes):
        raise UserError(f"every request to {arguments.url} failed. The first: {outcomes[0].error}")
    summary = summarize(outcomes)
    print(json.dumps(summary, indent=2) if arguments.json else as_text(summary))
    return 1 if summary["errors"] else 0


def _above_zero(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
