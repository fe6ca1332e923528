"""TGI's metrics of a batch, for an engine whose steps mix prompts and decoding."""

from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from hf_paged.engine.step_report import StepReport

_METHODS = ("decode", "prefill")
_PHASES = {
    "inference": "Seconds that a step took",
    "forward": "Seconds of a step in the model",
    "decode": "Seconds of a step in choosing tokens",
    "filter": "Seconds of a step in recording tokens and retiring requests",
    "concat": "Seconds in scheduling a step at which requests joined running ones",
}


class StepMetrics:
    """A step with any part of a prompt in it is a `prefill`."""

    def __init__(self, registry: CollectorRegistry, buckets: Sequence[float]) -> None:
        def by_method(metric: Counter | Histogram) -> list[Any]:
            return [metric.labels(method) for method in _METHODS]

        self.num_prefills = 0
        durations = [
            by_method(Histogram(f"tgi_batch_{phase}_duration", meaning, ["method"], buckets=buckets, registry=registry))
            for phase, meaning in _PHASES.items()
        ]
        self._durations = list(zip(*durations, strict=True))
        self._failures = by_method(
            Counter("tgi_batch_inference_failure", "Failed steps", ["method"], registry=registry)
        )
        joins = Counter(
            "tgi_batch_concat", "Steps at which requests joined running ones", ["reason"], registry=registry
        )
        self._joins = joins.labels("chunking")
        sizes = [2**power for power in range(11)]
        self._next_size = Histogram(
            "tgi_batch_next_size", "Requests admitted at once", buckets=sizes, registry=registry
        )

    def record(self, step: StepReport) -> None:
        if not step.is_ok:
            self._failures[step.has_prefill].inc()
            return
        self.num_prefills += step.has_prefill
        whole, forward, choose, record, join = self._durations[step.has_prefill]
        whole.observe(step.schedule_seconds + step.forward_seconds + step.choose_seconds + step.record_seconds)
        forward.observe(step.forward_seconds)
        choose.observe(step.choose_seconds)
        record.observe(step.record_seconds)
        if step.num_admitted:
            self._next_size.observe(step.num_admitted)
            if step.num_running > step.num_admitted:
                self._joins.inc()
                join.observe(step.schedule_seconds)
