"""Time engines on the CPU in turns, and print their output tokens a second as a Markdown table."""

import argparse
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from benchmarks.engines import ENGINES
from benchmarks.setting import DEFAULT_MODEL, DEFAULT_PEERS, Setting
from benchmarks.table import Rates, markdown_table
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--engines", nargs="*", choices=ENGINES[1:], help="beside hf_paged (default: stock; none with --baseline)")
    add("--baseline", type=Path, metavar="CHECKOUT", help="also time the hf_paged of this other checkout")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--rounds", type=int, default=3, metavar="N", help="each has new prompts (default: 3)")
    add("--seed", type=int, default=0, metavar="N", help="of the first round (default: 0)")
    add("--scale", type=float, default=1.0, metavar="X", help="multiplies requests and output lengths (default: 1)")
    add("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    add("--peers", type=Path, default=DEFAULT_PEERS, metavar="FOLDER", help="default: build/peers")
    add("--peer-bits", type=int, choices=(16, 8, 4), default=16, help="of OpenVINO's and llama.cpp's weights")
    add("--quantize", choices=("int8", "int4"), help="hf_paged's weights")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.scale > 0:
        parser.error("--rounds and --scale must be above 0")

    setting = Setting(arguments.model, arguments.peers.resolve(), arguments.peer_bits, quantize=arguments.quantize)
    entrants = {"hf_paged": ("hf_paged", setting)}
    if arguments.baseline:
        entrants["baseline"] = "hf_paged", replace(setting, checkout=arguments.baseline.resolve())
    default_engines = [] if arguments.baseline else ["stock"]
    for engine in default_engines if arguments.engines is None else arguments.engines:
        if missing := [path for path in setting.needed_files(engine) if not path.exists()]:
            parser.error(
                f"{missing[0]} is missing; run `python -m benchmarks.setup_peers {engine}` "
                "with the same --model, --peers and --peer-bits"
            )
        entrants[engine] = engine, setting

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either way the suspended workers are ended.
    try:
        with ExitStack() as stack:
            workers = {name: stack.enter_context(closing(Worker(*entrant))) for name, entrant in entrants.items()}
            load_seconds = {name: worker.load() for name, worker in workers.items()}
            seeds = range(arguments.seed, arguments.seed + arguments.rounds)
            print(markdown_table(_take_turns(workers, arguments.workloads, seeds, arguments.scale), load_seconds))
    except WorkerError as error:
        sys.exit(str(error))


def _take_turns(workers: dict[str, Worker], workloads: list[str], seeds: range, scale: float) -> Rates:
    """A shared machine's speed drifts, so all engines run a job one right after the other, in alternating order."""
    rates: Rates = {name: {workload: [] for workload in workloads} for name in workers}
    order = list(workers)
    for seed in seeds:
        for workload in dict.fromkeys(workloads):
            job = WORKLOADS[workload].draw(seed, scale)
            for name in order:
                if rate := workers[name].tokens_per_second(job):
                    rates[name][workload].append(rate)
                    print(f"seed {seed}, {workload}, {name}: {rate:.1f} tokens/s", file=sys.stderr)
        order.reverse()
    return rates


if __name__ == "__main__":
    main()
