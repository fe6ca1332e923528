"""Answer prompts, or the rows of a table.

All rows are checked first, and then run as one continuous batch. The answers come in input order, each with its row's
own fields and generated_text, finish_reason, generated_tokens and prompt_tokens. The requests of one of OpenAI's batch
files are answered in OpenAI's format.
"""

import argparse
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_paged.cli.flags import add_model_flags, in_flag_terms, paged_config, positive_int
from hf_paged.cli.generate_flags import add_row_flags, row_flags
from hf_paged.cli.loading import load_model, load_tokenizer
from hf_paged.cli.parsing import UserError, warn
from hf_paged.cli.shards import run_sharded
from hf_paged.rows.adapter import attach_adapter
from hf_paged.rows.job import Job
from hf_paged.rows.ordering import Workers
from hf_paged.rows.reading.source import open_source, source_of_arguments
from hf_paged.rows.replicas import Replicas
from hf_paged.rows.row import JobError
from hf_paged.rows.settings import SETTINGS, flag_name
from hf_paged.rows.task import Instructions

if TYPE_CHECKING:
    from hf_paged.rows.answerer import Answerer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="prompts to answer, in place of a file")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="CSV, TSV, Parquet, JSON Lines, a JSON array, one of OpenAI's batch files, or plain text with a prompt a "
        "line (default: standard input)",
    )
    parser.add_argument(
        "--plain-text", action="store_true", help="take each line as a prompt, even if it looks like CSV or JSON"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of a file that is not Unicode, such as cp1252")
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="where the answers go: .csv, .tsv, .parquet, or else JSON Lines (default: standard output)",
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="keep the answers in --output, and add the rest")
    existing.add_argument("--overwrite", action="store_true", help="replace --output if it exists")
    group = add_model_flags(parser)
    group.add_argument("--adapter", metavar="NAME", help="a PEFT adapter for the model: a name on the Hub, or a folder")
    group.add_argument(
        "--replicas",
        type=positive_int,
        default=1,
        metavar="N",
        help="run N copies of the model, each on a GPU or a set of cores of its own",
    )
    group.add_argument(
        "--num-shard", type=positive_int, default=1, metavar="N", help="split the model over N processes"
    )
    group.add_argument(
        "--speculation",
        choices=("auto", "off"),
        default="auto",
        help="guess tokens ahead while few rows are running; the answers stay the same (default: auto)",
    )
    add_row_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        with ExitStack() as stack:
            return _run(arguments, stack)
    except JobError as error:
        raise UserError(in_flag_terms(error)) from error


def _run(arguments: argparse.Namespace, stack: ExitStack) -> int:
    if arguments.num_shard > 1 and (arguments.replicas > 1 or arguments.adapter):
        raise UserError(f"--num-shard cannot be combined with {'--adapter' if arguments.adapter else '--replicas'}")
    values = row_flags(arguments)
    instructions = Instructions.of(values, flag_name)
    # A single process checks the files before the slow load. With shards, every rank runs this function, so the files
    # are left alone until the load has shown which rank is the first.
    open_job = partial(_open_job, arguments, values, instructions, stack)
    job = open_job() if arguments.num_shard == 1 else None
    if job and not job.num_left and not job.record.has_earlier:
        return _report(job.finish())
    if job and arguments.replicas > 1:
        replicas = Replicas(arguments.replicas, partial(_load_replica, arguments, instructions))
        return _answer(job, stack.enter_context(closing(replicas)), arguments)

    def lead(model: Any) -> int:
        own_job = job or open_job()
        with closing(_answerer(model, arguments, instructions)) as answerer:
            return _answer(own_job, answerer, arguments)

    return run_sharded(arguments.num_shard, partial(_load, arguments), lead)


def _open_job(
    arguments: argparse.Namespace, values: dict[str, Any], instructions: Instructions, stack: ExitStack
) -> Job:
    output = None if arguments.output in (None, "-") else Path(arguments.output)
    if arguments.resume and output is None:
        raise UserError("--resume needs the --output file that it is to finish")
    if arguments.prompt:
        if arguments.prompts is not None:
            raise UserError("give prompts as arguments or with --prompts, not both")
        source = source_of_arguments(arguments.prompt)
    elif arguments.prompts is None and sys.stdin.isatty():
        raise UserError("no prompts; give them as arguments, with --prompts FILE or on standard input")
    else:
        path = None if arguments.prompts == "-" else arguments.prompts
        source = stack.enter_context(
            open_source(path, output, instructions.template, arguments.plain_text, arguments.encoding)
        )
    others = values | {"quantize": arguments.quantize, "kv_cache_dtype": arguments.kv_cache_dtype}
    flags = instructions.settings | {name: value for name, value in others.items() if value and name not in SETTINGS}
    return Job(source, instructions, output, flags, arguments.overwrite, arguments.resume)


def _load(arguments: argparse.Namespace, tp_size: int) -> Any:
    import transformers

    if arguments.replicas > 1 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = paged_config(arguments, frozen_weights=True, speculation=arguments.speculation)
    model = load_model(arguments.model, arguments.dtype, config, tp_size, arguments.quantize)
    if arguments.adapter:
        attach_adapter(model, arguments.adapter)
    return model


def _answerer(model: Any, arguments: argparse.Namespace, instructions: Instructions) -> "Answerer":
    from hf_paged.rows.answerer import Answerer

    return Answerer(model, load_tokenizer(arguments.model), instructions, arguments.adapter or arguments.model)


def _load_replica(arguments: argparse.Namespace, instructions: Instructions) -> "Answerer":
    try:
        return _answerer(_load(arguments, 1), arguments, instructions)
    except UserError as error:
        raise JobError(str(error)) from error


def _answer(job: Job, workers: Workers, arguments: argparse.Namespace) -> int:
    job.record.use_model(arguments.model, workers.dtype, arguments.adapter)
    return _report(job.answer(workers, warn) if job.num_left else job.finish())


def _report(summary: str) -> int:
    print(summary, file=sys.stderr)
    return 0
