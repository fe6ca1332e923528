"""Drawing a figure."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Canvas

from hf_paged.bench.paper.figures import Figure, Panel, three_digits

# A system looks the same in every plot. Markers differ as well as colours, for colour-blind readers.
_SYSTEM_STYLES = {
    "static": ("#777777", "x"),
    "orca-max": ("#D55E00", "v"),
    "orca-pow2": ("#E69F00", "^"),
    "orca-oracle": ("#009E73", "s"),
    "paged": ("#0072B2", "o"),
}
_OTHER_STYLES = (("#56B4E9", "o"), ("#E69F00", "s"), ("#BBBBBB", "^"))
_COLUMNS = 3


def draw(figure: Figure, path: Path) -> None:
    num_rows, num_columns = -(-len(figure.panels) // _COLUMNS), min(len(figure.panels), _COLUMNS)
    canvas = Canvas((max(4.2 * num_columns, 7), 0.6 + 3.1 * num_rows), layout="constrained")
    canvas.suptitle(f"{figure.kind.upper()}. {figure.label}: {figure.title}", fontweight="bold")
    legend: dict[str, Any] = {}
    for axes, panel in zip(canvas.subplots(num_rows, num_columns, squeeze=False).flat, figure.panels, strict=True):
        (_draw_lines if panel.style in ("lines", "log-x") else _draw_bars)(axes, panel)
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        axes.spines[["top", "right"]].set_visible(False)
        legend |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    canvas.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    canvas.savefig(path, dpi=90)


def _draw_lines(axes: Any, panel: Panel) -> None:
    for index, (name, points) in enumerate(panel.series.items()):
        colour, marker = _SYSTEM_STYLES.get(name) or _OTHER_STYLES[index]
        axes.plot(list(points), list(points.values()), color=colour, marker=marker, markersize=4, label=name)
    axes.set_ylim(0, panel.y_max or 1.1 * max(max(points.values()) for points in panel.series.values()))
    axes.grid(alpha=0.3)
    if panel.style == "log-x":
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(points), map(str, points))
    else:
        axes.set_xlim(left=0)


def _draw_bars(axes: Any, panel: Panel) -> None:
    is_stacked = panel.style == "stacked"
    width = 0.6 if is_stacked else 0.85 / len(panel.series)
    bottoms = [0.0] * len(next(iter(panel.series.values())))
    for index, (name, points) in enumerate(panel.series.items()):
        shift, heights = 0 if is_stacked else (index - (len(panel.series) - 1) / 2) * width, list(points.values())
        places = [place + shift for place in range(len(heights))]
        bars = axes.bar(places, heights, width, bottoms, color=_OTHER_STYLES[index][0], label=name)
        labels = ["" if is_stacked and height < 5 else three_digits(height) for height in heights]
        axes.bar_label(bars, labels, label_type="center" if is_stacked else "edge", fontsize=7)
        if is_stacked:
            bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
    axes.set_xticks(range(len(points)), list(points))
    axes.margins(y=0.1)
