"""Answer prompts, and write a line of JSON for each.

All rows are checked first, and then run as one continuous batch. The answers come in input order, each with its row's
own fields and generated_text, finish_reason, generated_tokens and prompt_tokens.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import Any

from hf_paged.cli.flags import add_model_flags, in_flag_terms, paged_config, positive_int
from hf_paged.cli.loading import load_model, load_tokenizer
from hf_paged.cli.parsing import UserError, warn
from hf_paged.cli.rows.answer_file import AnswerFile, answer_fields
from hf_paged.cli.rows.job_record import Job
from hf_paged.cli.rows.no_effect import role_warnings, setting_warnings, tool_warnings
from hf_paged.cli.rows.settings import add_setting_flags, flag_settings, row_settings
from hf_paged.cli.rows.source import read_rows
from hf_paged.cli.rows.tokenizing import prompt_token_ids, shows_tools
from hf_paged.cli.shards import run_sharded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="prompts to answer, in place of a file")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help='JSON Lines with "prompt" or "messages", or plain text with a prompt a line (default: standard input)',
    )
    parser.add_argument(
        "--plain-text", action="store_true", help="take each line as a prompt, even if it looks like CSV or JSON"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    parser.add_argument("--output", metavar="FILE", help="where the answers go (default: standard output)")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="keep the answers in --output, and add the rest")
    existing.add_argument("--overwrite", action="store_true", help="replace --output if it exists")
    group = add_model_flags(parser)
    group.add_argument(
        "--num-shard", type=positive_int, default=1, metavar="N", help="split the model over N processes"
    )
    group.add_argument(
        "--speculation",
        choices=("auto", "off"),
        default="auto",
        help="guess tokens ahead while few rows are running; the answers stay the same (default: auto)",
    )
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    flags = flag_settings(arguments)
    # A single process checks the files before the slow load. With shards, every rank runs this function, so the files
    # are left alone until the load has shown which rank is the first.
    work = _Work(arguments, flags) if arguments.num_shard == 1 else None
    if work and not work.rows and not work.job.has_record:
        return _report_complete(arguments)

    def load(tp_size: int) -> Any:
        import transformers

        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        config = paged_config(arguments, frozen_weights=True, speculation=arguments.speculation)
        return load_model(arguments.model, arguments.dtype, config, tp_size)

    return run_sharded(arguments.num_shard, load, lambda model: (work or _Work(arguments, flags)).answer(model))


class _Work:
    """The rows that have no answer yet, checked as far as that needs no model."""

    def __init__(self, arguments: argparse.Namespace, flags: dict[str, Any]) -> None:
        self._arguments, self._flags = arguments, flags
        output = None if arguments.output in (None, "-") else Path(arguments.output)
        if arguments.resume and output is None:
            raise UserError("--resume needs the --output file that it is to finish")
        rows = read_rows(arguments.prompt, arguments.prompts, output, arguments.plain_text)
        settings = [row_settings(row, index, flags) for index, row in enumerate(rows)]
        self._file = AnswerFile(output, rows, arguments.overwrite, arguments.resume)
        self.rows, self._settings = rows[self._file.num_done :], settings[self._file.num_done :]
        self.job = Job(output, flags | ({"raw": True} if arguments.raw else {}), is_resumed=self._file.num_done > 0)

    def answer(self, model: Any) -> int:
        from hf_paged.engine.request import BadRequest, DetailedRequest, Details
        from hf_paged.models.errors import Unsupported

        tokenizer = load_tokenizer(self._arguments.model)
        self.job.use_model(self._arguments.model, str(model.dtype).removeprefix("torch."))
        if not self.rows:
            return _report_complete(self._arguments)
        prompts = [prompt_token_ids(row, tokenizer, self._arguments.raw) for row in self.rows]
        started = perf_counter()
        try:
            # A row that ran into a table of positions would stop the job halfway, and again at every --resume.
            details = Details(must_fit=model.engine.snapshot().model.max_positions is not None)
            pairs = zip(prompts, self._settings, strict=True)
            requests = [DetailedRequest(ids, details, tokenizer=tokenizer, **own) for ids, own in pairs]
            outcomes = model.engine.as_completed(requests, in_order=True)
        except BadRequest as refusal:
            raise self.rows[refusal.index].error(in_flag_terms(refusal.reason)) from refusal
        except Unsupported as obstacle:
            raise UserError(f"the engine cannot serve this model: {obstacle}") from obstacle
        except ValueError as error:
            raise UserError(in_flag_terms(error)) from error
        warn(*setting_warnings(self.rows, self._settings, self._flags, model.generation_config))
        warn(*tool_warnings(self.rows, lambda row: shows_tools(row, tokenizer, self._arguments.raw)))
        warn(*role_warnings(self.rows))
        with closing(outcomes):
            num_tokens = self._write(outcomes, prompts)
        seconds = perf_counter() - started
        print(
            f"{len(prompts)} prompt{'s' * (len(prompts) != 1)}, {sum(map(len, prompts))} prompt tokens, "
            f"{num_tokens} new tokens in {seconds:.1f} s: {num_tokens / seconds:.1f} tokens/s "
            f"(backend {model.engine.stats().backend})",
            file=sys.stderr,
        )
        return 0

    def _write(self, outcomes: Iterator[Any], prompts: list[list[int]]) -> int:
        """Returns the number of new tokens."""
        from tqdm import tqdm

        num_tokens, num_done = 0, self._file.num_done
        # The bar is redrawn rarely in a log file, which keeps every redraw.
        interval = 0.1 if sys.stderr.isatty() else 30
        with (
            self._file.writing(before_rows=self.job.record) as write,
            tqdm(initial=num_done, total=num_done + len(prompts), unit="row", mininterval=interval, smoothing=0) as bar,
        ):
            for row, prompt, (_, outcome) in zip(self.rows, prompts, outcomes, strict=True):
                if isinstance(outcome, BaseException):
                    raise row.error(
                        f"generation failed ({type(outcome).__name__}: {outcome}). "
                        "The rows before it are written, and --resume goes on from here"
                    ) from outcome
                if sys.stdout.isatty():
                    bar.clear()
                write(answer_fields(row, len(prompt), outcome))
                num_tokens += sum(len(output.token_ids) for output in outcome.outputs)
                bar.update()
        return num_tokens


def _report_complete(arguments: argparse.Namespace) -> int:
    print(f"{arguments.output} already holds every answer", file=sys.stderr)
    return 0
