"""A job from its input to its output. The input is read several times, so that no more than a few rows are held."""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from hf_paged.rows.ordering import Workers, in_order
from hf_paged.rows.planning import plan
from hf_paged.rows.reading.source import Source
from hf_paged.rows.row import JobError, RowFailed
from hf_paged.rows.task import Instructions, Task
from hf_paged.rows.writing.job_record import JobRecord
from hf_paged.rows.writing.outputs import open_output

_CHECKED_AT_ONCE = 256
_QUIET_SECONDS = 5  # A check gets a progress bar if it takes longer.


class Job:
    """Making one checks every row and the output, as far as that needs no model. `flags` go into the job's record."""

    def __init__(
        self,
        source: Source,
        instructions: Instructions,
        output: Path | None,
        flags: dict[str, Any],
        overwrite: bool,
        resume: bool,
    ) -> None:
        self._source, self._instructions, self._output = source, instructions, output
        self._num_rows = 0
        columns: dict[str, None] = {}
        with _bar(desc="reading", delay=_QUIET_SECONDS, leave=False) as bar:
            for index, row in enumerate(source.rows()):
                columns |= dict.fromkeys(plan(row, index, instructions).kept)
                self._num_rows += 1
                bar.update()
        if not self._num_rows:
            raise JobError(f"{source.name} holds no prompts")
        self._file = open_output(output, source, list(columns), overwrite, resume, self._tasks)
        self.record = JobRecord(output, flags, is_resumed=self._file.num_done > 0)
        self.num_left = self._num_rows - self._file.num_done

    def finish(self) -> str:
        """In place of `answer`, if no row is left."""
        self._file.finish()
        return f"{self._output} already holds every answer"

    def answer(self, workers: Workers, warn: Callable[..., None]) -> str:
        """Checks the rows that are left against the model, answers them, and returns a summary."""
        started, num_done = perf_counter(), self._file.num_done
        unchecked = self._tasks(num_done)
        with _bar(desc="checking", total=self.num_left, delay=_QUIET_SECONDS, leave=False) as bar:
            while tasks := list(islice(unchecked, _CHECKED_AT_ONCE)):
                workers.check(tasks)
                bar.update(len(tasks))
        findings = workers.findings()
        warn(*self._source.notes, *findings.warnings)
        num_prompt_tokens = num_new_tokens = 0
        with (
            self._file.writing(findings.added_columns, before_rows=lambda: self.record.save(warn)) as write,
            _bar(initial=num_done, total=self._num_rows, smoothing=0) as bar,
        ):
            shares_terminal = sys.stdout.isatty()
            try:
                for task, answer in in_order(self._tasks(num_done), workers):
                    if shares_terminal:
                        bar.clear()
                    write(task.kept | answer.fields)
                    num_prompt_tokens += answer.num_prompt_tokens
                    num_new_tokens += answer.num_new_tokens
                    bar.update()
            except RowFailed as failure:
                raise JobError(f"{failure}. What is written stays, and --resume goes on from there") from failure
        seconds = perf_counter() - started
        return (
            f"{self.num_left} prompt{'s' * (self.num_left != 1)}, {num_prompt_tokens} prompt tokens, "
            f"{num_new_tokens} new tokens in {seconds:.1f} s: {num_new_tokens / seconds:.1f} tokens/s "
            f"(backend {workers.backend})"
        )

    def _tasks(self, start: int = 0) -> Iterator[Task]:
        rows = self._source.rows()
        for index in range(self._num_rows):
            if (row := next(rows, None)) is None:
                raise JobError(f"{self._source.name} has lost rows since the job began; restore it, and pass --resume")
            if index >= start:
                yield plan(row, index, self._instructions)


def _bar(**options: Any) -> Any:
    from tqdm import tqdm

    # It is redrawn rarely in a log file, which keeps every redraw.
    return tqdm(unit="row", mininterval=0.1 if sys.stderr.isatty() else 30, **options)
