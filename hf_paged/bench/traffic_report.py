"""Throughput and latencies, from the times at which tokens arrived."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hf_paged.bench.traffic import Outcome

_LATENCIES = {
    "time_to_first_token_ms": "time to first token",
    "inter_token_ms": "inter-token",
    "normalized_ms": "normalized",
}


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Only whole answers count, and there must be one. Normalized latency is a request's duration over its tokens."""
    whole = [outcome for outcome in outcomes if outcome.error is None]
    seconds = max(outcome.token_times[-1] for outcome in whole)
    num_tokens = sum(len(outcome.token_times) for outcome in whole)
    samples = (
        [outcome.token_times[0] - outcome.sent for outcome in whole],
        [later - earlier for outcome in whole for earlier, later in pairwise(outcome.token_times)],
        [(outcome.token_times[-1] - outcome.sent) / len(outcome.token_times) for outcome in whole],
    )
    return {
        "requests": len(outcomes),
        "completed": len(whole),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error is not None)),
        "seconds": seconds,
        "new_tokens": num_tokens,
        "requests_per_second": len(whole) / seconds,
        "tokens_per_second": num_tokens / seconds,
        **{key: _spread(values) for key, values in zip(_LATENCIES, samples, strict=True)},
    }


def as_text(summary: dict[str, Any]) -> str:
    lines = [
        f"{summary['completed']} of {summary['requests']} requests, {summary['new_tokens']} new tokens, "
        f"{summary['seconds']:.1f} s",
        f"throughput  {summary['tokens_per_second']:.1f} tokens/s, {summary['requests_per_second']:.2f} requests/s",
        f"{'latency, ms':<20}{'mean':>10}{'p50':>10}{'p90':>10}{'p99':>10}",
    ]
    for key, label in _LATENCIES.items():
        if summary[key]:
            lines.append(f"{label:<20}" + "".join(f"{value:10.1f}" for value in summary[key].values()))
    return "\n".join(lines + [f"{count} failed: {error}" for error, count in summary["errors"].items()])


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    return {"mean": float(values.mean())} | {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
