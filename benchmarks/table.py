"""The table that a comparison prints."""

from statistics import median

Rates = dict[str, dict[str, list[float]]]  # Engine, then workload, then each round's tokens a second.


def markdown_table(rates: Rates, load_seconds: dict[str, float]) -> str:
    """The first engine is compared with each other one, by the median of the rounds' own ratios."""
    first, *others = rates
    workloads = list(rates[first])
    rows = [["Tokens a second", *workloads, "Load to first token, s"], ["---"] * (len(workloads) + 2)]
    for name, own in rates.items():
        cells = [f"{median(own[workload]):,.1f}" if own[workload] else "none" for workload in workloads]
        rows.append([name, *cells, f"{load_seconds[name]:.1f}"])
    for name in others:
        cells = [_ratio(rates[first][workload], rates[name][workload]) for workload in workloads]
        rows.append([f"{first} over {name}", *cells, ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _ratio(ours: list[float], theirs: list[float]) -> str:
    if not theirs:
        return ""
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else "")
