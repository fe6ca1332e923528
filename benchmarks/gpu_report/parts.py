"""Runs the report's parts so that none can stop the others, and lays out their results."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import Pool
from time import monotonic
from typing import NamedTuple

Rows = list[dict[str, str | float]]  # A table, whose rows have the same keys.


class Part(NamedTuple):
    title: str
    run: Callable[[], Rows]
    share: float  # Of the time, beside the others'. What a part leaves goes to the later ones.


class Outcome(NamedTuple):
    title: str
    rows: Rows
    error: str | None
    seconds: float


def run_parts(parts: Sequence[Part], seconds: float, new_pool: Callable[[int], Pool]) -> Iterator[Outcome]:
    """They share a worker, which keeps its model. A failure ends it, since a fault on a card lasts for the process."""
    deadline, pool = monotonic() + seconds, new_pool(1)
    try:
        for index, part in enumerate(parts):
            started, rows, error = monotonic(), [], None
            limit = (deadline - started) * part.share / sum(later.share for later in parts[index:])
            try:
                rows = pool.apply_async(part.run).get(limit)
            except multiprocessing.TimeoutError:
                error = f"It gave no result in {limit:.0f} s: it was too slow, hung, or its process died."
            except Exception:
                error = traceback.format_exc()
            if error:
                pool.terminate()
                pool = new_pool(1)
            yield Outcome(part.title, rows, error, monotonic() - started)
    finally:
        pool.terminate()


def markdown(machine: dict[str, str], outcomes: Sequence[Outcome]) -> str:
    lines = ["# GPU report", "", *(f"- {name}: {value}" for name, value in machine.items())]
    for title, rows, error, _ in outcomes:
        lines += ["", f"## {title}", ""]
        if error:
            lines += ["**Failed.**", "", *(f"    {line}" for line in error.splitlines())]
        else:
            table = [list(rows[0]), ["---"] * len(rows[0]), *(map(_cell, row.values()) for row in rows)]
            lines += [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join(lines) + "\n"


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value.replace("|", r"\|")
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
