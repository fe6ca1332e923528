"""Measure the engine, or one of the paper's baselines on the same kernels, under load.

A built-in model or a bare config.json gets random weights. The clock counts the time of the steps, and skips idle time.
"""

from argparse import ArgumentParser, Namespace
from functools import partial

from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.model_configs import SMALL_MODEL, ModelShape, read_config
from hf_paged.bench.serving.options import add_run_arguments, is_bare_config, print_run, read_server, read_workload
from hf_paged.bench.serving.replay import replay
from hf_paged.cli.loading import load_model, load_tokenizer
from hf_paged.cli.parsing import UserError

_SECONDS = 30.0
_KV_TOKENS = 15_700  # The cache that OPT-13B has in the paper.


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, SMALL_MODEL, "alpaca", f"{_SECONDS:g}", str(_KV_TOKENS))


def run(arguments: Namespace) -> int:
    from hf_paged.bench.serving.measurement import MeasuredExecutor, random_model
    from hf_paged.config import PagedConfig

    try:
        config, duration = read_config(arguments.model), arguments.duration or _SECONDS
        longest = ModelShape.of(config).max_length
        server = read_server(arguments, arguments.kv_tokens or _KV_TOKENS, arguments.max_length or longest)
        workload = read_workload(arguments, server.max_length, load_tokenizer)
        if is_bare_config(arguments.model):
            model = random_model(config)
        else:
            model = load_model(arguments.model, "auto", PagedConfig())
        metrics = replay(partial(MeasuredExecutor, model), server, workload, arguments.rate, duration, arguments.seed)
    except SetupError as error:
        raise UserError(error) from error
    print_run(arguments, "measured", server, workload, duration, metrics)
    return 0
