"""Simulate a server under load, at any scale.

The engine's own scheduler, or one of the paper's baselines, runs on a virtual clock. Only a step's duration is
modelled. The paper's models get the hardware of its Table 1, and any other gets one A100-40GB.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial

from hf_paged.bench.serving.cost_model import CostModel
from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.hardware import TABLE_1, Hardware
from hf_paged.bench.serving.model_configs import ModelShape, read_config
from hf_paged.bench.serving.options import add_run_arguments, positive, print_run, read_server, read_workload
from hf_paged.bench.serving.replay import replay
from hf_paged.bench.serving.simulation import SimulatedExecutor
from hf_paged.cli.loading import load_tokenizer
from hf_paged.cli.parsing import UserError

_HOUR = 3600.0
_SATURATED_LIFETIMES = 100
_GPU_FIGURES = (  # Flag, field of `Hardware`, unit, help.
    ("--gpu-memory", "memory", 1e9, "GB"),
    ("--tflops", "flops", 1e12, "TFLOP/s in 16 bits"),
    ("--memory-bandwidth", "memory_bandwidth", 1e9, "GB/s"),
    ("--link-bandwidth", "link_bandwidth", 1e9, "GB/s to the other GPUs, one way"),
)


def add_arguments(parser: ArgumentParser) -> None:
    duration = f"an hour; without --rate, as long as {_SATURATED_LIFETIMES} requests take one by one"
    add_run_arguments(parser, "opt-13b", "sharegpt", duration, "what fits beside the weights")
    hardware = parser.add_argument_group("hardware", "Your own figures, for each GPU.")
    hardware.add_argument("--gpus", type=positive(int), metavar="N", help="how many share the model")
    for flag, field, _, unit in _GPU_FIGURES:
        hardware.add_argument(flag, dest=field, type=positive(float), metavar="X", help=unit)


def run(arguments: Namespace) -> int:
    try:
        shape = ModelShape.of(read_config(arguments.model))
        hardware, kv_tokens = _read_hardware(arguments, shape)
        server = read_server(arguments, kv_tokens, arguments.max_length or shape.max_length)
        workload = read_workload(arguments, server.max_length, load_tokenizer)
        lifetime = workload.mean_output * CostModel(shape, hardware, server.block_size).lone_token_seconds
        duration = arguments.duration or (_HOUR if arguments.rate else _SATURATED_LIFETIMES * lifetime)
        executor = partial(SimulatedExecutor, shape, hardware)
        metrics = replay(executor, server, workload, arguments.rate, duration, arguments.seed)
    except SetupError as error:
        raise UserError(error) from error
    print_run(arguments, "simulated", server, workload, duration, metrics)
    return 0


def _read_hardware(arguments: Namespace, shape: ModelShape) -> tuple[Hardware, int]:
    """The hardware, and the tokens that its KV memory holds."""
    hardware, kv_tokens = TABLE_1.get(arguments.model, (Hardware(), None))
    figures = {field: value * unit for _, field, unit, _ in _GPU_FIGURES if (value := getattr(arguments, field))}
    hardware = replace(hardware, num_devices=arguments.gpus or hardware.num_devices, **figures)
    if kv_tokens is None or arguments.gpus or arguments.memory:
        return hardware, arguments.kv_tokens or hardware.kv_tokens(shape)
    return hardware, arguments.kv_tokens or kv_tokens
