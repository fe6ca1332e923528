"""Serve a model over HTTP, in place of text-generation-inference (TGI).

It takes the flags of TGI's launcher. Each can also be set by the variable of its name, such as MAX_TOTAL_TOKENS.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from hf_paged import server
from hf_paged.cli.adapter_flag import load_adapters
from hf_paged.cli.launch_plan import LaunchPlan
from hf_paged.cli.launcher_flags import add_flags, read_flags
from hf_paged.cli.loading import load_model, load_tokenizer
from hf_paged.cli.parsing import UserError
from hf_paged.cli.shards import run_sharded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    flags, notices = read_flags(arguments, os.environ)
    plan = LaunchPlan(flags)
    try:
        server._check_installed()
    except ImportError as error:
        raise UserError(str(error)) from None
    import torch
    from transformers.utils.logging import disable_progress_bar

    if plan.logs_json:
        disable_progress_bar()
    num_gpus = torch.cuda.device_count()
    if "cuda_memory_fraction" in flags and not num_gpus:
        notices.append("--cuda-memory-fraction has no effect here: there is no GPU; use --cache-memory")
    paged_config, num_shard = plan.paged_config(num_gpus), plan.num_shard(num_gpus)
    return run_sharded(
        num_shard,
        lambda tp_size: load_model(plan.model_id, plan.dtype, paged_config, tp_size, plan.quantize, **plan.where),
        lambda model: _lead(model, plan, notices, num_shard),
    )


def _lead(model: Any, plan: LaunchPlan, notices: list[str], num_shard: int) -> int:
    from hf_paged.server import running

    running.configure_logging(plan.log_level, plan.logs_json)
    for notice in notices:
        running.logger.warning(notice)
    load_adapters(model, plan.adapters, plan.where.get("cache_dir"))
    tokenizer = load_tokenizer(plan.model_id, **plan.where)
    if plan.chat_template:
        tokenizer.chat_template = plan.chat_template
    try:
        app = server.create_app(model, tokenizer, **plan.settings | {"model_sha": _commit(plan)})
    except ValueError as error:
        raise UserError(str(error)) from error
    if num_shard == 1:  # Nobody else holds the model, so no request need spend milliseconds on looking for changes.
        model.engine.client.pinned = model.engine.snapshot()
    try:
        listener = running.listen(*plan.address)
    except OSError as error:
        address, port = plan.address
        raise UserError(f"cannot listen on {address} port {port}: {error}; change --hostname or --port") from error
    running.serve(app, listener, plan.grace_seconds)
    return 0


def _commit(plan: LaunchPlan) -> str | None:
    """The commit of the model that has just been loaded, if it came from the Hub."""
    from huggingface_hub import try_to_load_from_cache

    if Path(plan.model_id).exists():
        return None
    path = try_to_load_from_cache(plan.model_id, "config.json", plan.where.get("cache_dir"), plan.where.get("revision"))
    return Path(path).parent.name if isinstance(path, str) else None
