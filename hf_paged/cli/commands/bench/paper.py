"""Reproduce the evaluation of the PagedAttention paper.

Writes a plot and a JSON file for each of Figures 2 and 12 to 19, and prints the tables as Markdown. The figures at
the paper's scale are simulated. The others are measured with a small model, and need an idle machine.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from hf_paged.cli.parsing import UserError

_KINDS = ("simulated", "measured")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="short traces: a few minutes, and more noise")
    parser.add_argument("--only", choices=_KINDS, help="make one kind of figure")
    parser.add_argument("--output", type=Path, default=Path("paper-results"), metavar="FOLDER", help="(paper-results)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the requests and their times (0)")


def run(arguments: Namespace) -> int:
    if find_spec("matplotlib") is None:
        raise UserError("the plots need matplotlib; in a clone of hf_paged, run: pip install '.[bench]'")
    folder = arguments.output
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to the folder {folder}: {error.strerror}; give another --output") from error
    for kind in [arguments.only] if arguments.only else _KINDS:
        _make_figures(kind, arguments)
    return 0


def _make_figures(kind: str, arguments: Namespace) -> None:
    from tqdm import tqdm

    from hf_paged.bench.paper.plots import draw

    with tqdm(desc=kind, unit="figure", leave=False, smoothing=0, mininterval=1, miniters=0) as bar:
        num_runs = 0

        def count_run() -> None:
            nonlocal num_runs
            num_runs += 1
            bar.set_postfix(runs=num_runs, refresh=False)
            bar.update(0)

        figures = _figure_set(kind)(arguments.quick, arguments.seed, count_run)
        bar.reset(total=len(figures.makers))
        bar.write(f"{figures.setting}\n")
        for make in figures.makers:
            figure = make()
            record = json.dumps({"setting": figures.setting, **asdict(figure)}, indent=1)
            (arguments.output / f"{figure.file_stem}.json").write_text(f"{record}\n")
            draw(figure, arguments.output / f"{figure.file_stem}.png")
            if figure.tables:
                bar.write(f"{figure.markdown()}\n")
            bar.update()


def _figure_set(kind: str) -> Any:
    """Imports only the kind of figures that is asked for, because a simulation does not need torch."""
    if kind == "simulated":
        from hf_paged.bench.paper.simulated import SimulatedFigures

        return SimulatedFigures
    from hf_paged.bench.paper.measured import MeasuredFigures

    return MeasuredFigures
