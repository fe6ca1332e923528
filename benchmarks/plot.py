"""Draws the README's plot from the first table of rates in docs/performance.md: python -m benchmarks.plot"""

import re
from itertools import takewhile

from matplotlib.figure import Figure

from benchmarks.setting import ROOT

PAGE, PICTURE = ROOT / "docs/performance.md", ROOT / "docs/throughput.png"
_TITLES = {
    "single": "One request",
    "alpaca": "128 short requests",
    "sharegpt": "32 long requests",
    "prefix": "64 requests with a shared prefix",
    "beam": "16 requests, 4 beams each",
    "samples": "16 requests, 4 samples each",
}
_OURS, _THEIRS = "#1f6fb2", "#b4bac2"


def read_table(page: str) -> tuple[str, dict[str, dict[str, str]]]:
    """The bold caption above the table, and its cells by workload and then engine."""
    before, _, rest = page.partition("| Tokens a second |")
    header, _, *lines = takewhile(str.strip, f"| |{rest}".splitlines())
    columns = _cells(header)
    rows = [row for row in map(_cells, lines) if not row[0].startswith("**")]  # A bold row holds ratios.
    caption = re.findall(r"\*\*(.+?)\*\*", before)[-1]
    return caption, {name: {row[0]: row[columns.index(name)] for row in rows} for name in _TITLES}


def draw(caption: str, table: dict[str, dict[str, str]]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(caption, fontsize=11, fontweight="bold")
    figure.supxlabel("Higher is better. Each panel has its own scale. Median of three rounds; * one round.", fontsize=8)
    for axes, (workload, cells) in zip(figure.subplots(2, 3, sharey=True).flat, table.items(), strict=True):
        rates = [0 if cell == "none" else float(re.sub("[,*]", "", cell)) for cell in cells.values()]
        bars = axes.barh(list(cells), rates, color=[_OURS if name == "hf_paged" else _THEIRS for name in cells])
        axes.bar_label(bars, [cell.replace("none", "not supported") for cell in cells.values()], padding=3, fontsize=9)
        axes.set_title(_TITLES[workload], fontsize=10, loc="left")
        axes.set(xlim=(0, 1.22 * max(rates)), ylim=(len(rates) - 0.4, -0.6), xticks=[])
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _cells(line: str) -> list[str]:
    return [cell.strip().replace("\\", "") for cell in line.split("|")[1:-1]]


if __name__ == "__main__":
    draw(*read_table(PAGE.read_text(encoding="utf-8"))).savefig(PICTURE, dpi=130)
