"""Compare tokens a second with stock generate(), on your model.

Both get the same weights and the same seeded requests of ragged lengths. Stock gets them sorted by prompt length, in
batches of whichever size serves it best.
"""

import argparse
import json
import sys
from statistics import median
from typing import Any

from hf_paged.cli.flags import add_model_flags, in_flag_terms, paged_config, positive_int
from hf_paged.cli.loading import load_model
from hf_paged.cli.parsing import UserError

_COUNTS = (
    ("--num-requests", 64, "requests in the workload"),
    ("--prompt-tokens", 64, "the mean length of a prompt"),
    ("--new-tokens", 64, "the mean length of an answer"),
    ("--num-beams", 1, "beams for each request"),
    ("--rounds", 3, "runs of each side, whose median counts"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser).add_argument(
        "--random-weights", action="store_true", help="read only the config; --model may then be a config.json"
    )
    for flag, default, meaning in _COUNTS:
        parser.add_argument(
            flag, type=positive_int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--stock-batch-sizes",
        type=positive_int,
        nargs="+",
        default=[8, 32, 128],
        metavar="N",
        help="the sizes to try for stock (default: 8 32 128)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="draws the workload (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    from hf_paged.bench.throughput import compare, ragged_tasks
    from hf_paged.cli.machine import describe_device, versions

    if arguments.quantize:  # Stock would expand them at every step, which would flatter the engine.
        raise UserError("both sides run the same weights, and stock has no kernels for ours; leave out --quantize")
    # Answers of a forced length to random prompts repeat themselves, which would flatter speculation.
    config = paged_config(arguments, frozen_weights=False, speculation="off")
    model = (
        _random_model(arguments) if arguments.random_weights else load_model(arguments.model, arguments.dtype, config)
    )
    tasks = ragged_tasks(
        arguments.num_requests, arguments.prompt_tokens, arguments.new_tokens, model.config.vocab_size, arguments.seed
    )
    batch_sizes = sorted({min(size, len(tasks)) for size in arguments.stock_batch_sizes})
    try:
        found = compare(model, config, tasks, arguments.num_beams, batch_sizes, arguments.rounds, _report_run)
    except ValueError as error:
        raise UserError(in_flag_terms(error)) from error

    new_tokens = sum(task.num_new_tokens for task in tasks)

    def side(seconds: list[float]) -> dict[str, Any]:
        return {"tokens_per_second": new_tokens / median(seconds), "seconds": seconds}

    result = {
        "model": arguments.model,
        "random_weights": arguments.random_weights,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": describe_device(model.device),
        "versions": versions(),
        "workload": {
            "requests": len(tasks),
            "prompt_tokens": sum(len(task.prompt) for task in tasks),
            "new_tokens": new_tokens,
            "num_beams": arguments.num_beams,
            "seed": arguments.seed,
        },
        "stock": side(found.stock_seconds) | {"batch_size": found.stock_batch_size, "trials": found.stock_trials},
        "hf_paged": side(found.paged_seconds) | {"backend": found.backend},
        "speedup": found.speedup,
    }
    print(json.dumps(result, indent=2) if arguments.json else _summary(result))
    return 0


def _random_model(arguments: argparse.Namespace) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from hf_paged.cli.machine import default_device
    from hf_paged.patching.patch import check_served

    try:
        config = AutoConfig.from_pretrained(arguments.model)
        check_served(config)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the config {arguments.model!r}: {error}") from error
    dtype = (config.dtype or torch.float32) if arguments.dtype == "auto" else getattr(torch, arguments.dtype)
    torch.manual_seed(0)
    with default_device():
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _report_run(label: str, seconds: float | None) -> None:
    print(f"{label}: {'out of memory' if seconds is None else f'{seconds:.2f} s'}", file=sys.stderr)


def _summary(result: dict[str, Any]) -> str:
    stock, paged, workload = result["stock"], result["hf_paged"], result["workload"]
    return (
        f"{result['model']}{' (random weights)' * result['random_weights']}, {result['dtype']}, {result['device']}\n"
        f"{workload['requests']} requests, {workload['prompt_tokens']} prompt tokens, {workload['new_tokens']} new "
        f"tokens, {workload['num_beams']} beam(s); median of {len(paged['seconds'])}\n"
        f"stock     {stock['tokens_per_second']:10.1f} tokens/s  batches of {stock['batch_size']}\n"
        f"hf_paged  {paged['tokens_per_second']:10.1f} tokens/s  backend {paged['backend']}\n"
        f"speedup   {result['speedup']:10.2f}x"
    )
