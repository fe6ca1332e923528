"""A figure as plain data, which becomes JSON, a plot and Markdown tables."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    series: dict[str, dict[Any, float]]  # Each series maps x to y. In a bar chart, the x values are names.
    style: Literal["lines", "log-x", "bars", "stacked"]
    y_max: float | None = None


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        return "\n".join(f"| {' | '.join(row)} |" for row in [self.header, ["---"] * len(self.header), *self.rows])


@dataclass(frozen=True)
class Figure:
    label: str  # The paper's number for it, if it has one.
    title: str
    kind: Literal["measured", "simulated"]
    panels: list[Panel]
    tables: list[Table] = field(default_factory=list)

    @property
    def file_stem(self) -> str:
        return f"{self.label.lower().replace(' ', '-')}-{self.kind}"

    def markdown(self) -> str:
        return "\n\n".join(
            f"**{self.label}, {self.kind}:** {table.title}\n\n{table.markdown()}" for table in self.tables
        )


def table_of(title: str, *panels: Panel) -> Table:
    """The panels' numbers, with a row for each series. They must have the same xs."""
    rows = [
        [name if len(panels) == 1 else f"{panel.title}: {name}", *map(three_digits, points.values())]
        for panel in panels
        for name, points in panel.series.items()
    ]
    return Table(title, [panels[0].x_label, *map(str, next(iter(panels[0].series.values())))], rows)


def three_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 99.95 else f"{number:#.3g}"
