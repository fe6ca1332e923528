"""Prometheus metrics: TGI's, and the cache's."""

import re
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from hf_paged.server.accounting import Account
from hf_paged.server.served_model import ServedModel
from hf_paged.server.step_metrics import StepMetrics

_SECONDS = [0.00015 * 1.5**power for power in range(35)]
_DURATIONS = {  # In the order of `Durations`.
    "tgi_request_duration": "Seconds from a request's arrival to its last token",
    "tgi_request_validation_duration": "Seconds spent checking and tokenizing a request",
    "tgi_request_queue_duration": "Seconds from then to its first token",
    "tgi_request_inference_duration": "Seconds from its first token to its last",
    "tgi_request_mean_time_per_token_duration": "Mean seconds between its tokens",
}
_FAILURE_LABELS = {"template_error": "template", "overloaded": "overloaded", "generation": "generation"}


class Metrics:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("tgi_request_count", "Requests to generate", registry=registry)
        self._successes = Counter("tgi_request_success", "Requests that finished", registry=registry)
        self._failures = Counter("tgi_request_failure", "Requests that did not", ["err"], registry=registry)
        self._durations = [
            Histogram(name, meaning, buckets=_SECONDS, registry=registry) for name, meaning in _DURATIONS.items()
        ]
        self._input_length = self._lengths("input_length", "Tokens of a prompt", model.max_input_tokens)
        self._generated = self._lengths("generated_tokens", "Tokens of an output", model.max_total_tokens)
        self._max_new = self._lengths("max_new_tokens", "Tokens that an output may have", model.max_total_tokens)
        self._skipped = self._lengths("skipped_tokens", "Tokens that were guessed right", model.max_total_tokens)
        self._steps = StepMetrics(registry, _SECONDS)
        model.engine.client.on_step = self._steps.record
        registry.register(self)

    def record_success(self, account: Account) -> None:
        self._successes.inc()
        for histogram, seconds in zip(self._durations, account.durations, strict=True):
            histogram.observe(seconds)
        for generation in account.generations:
            self._input_length.observe(len(generation.prompt))
            self._max_new.observe(generation.max_new_tokens)
            self._skipped.observe(generation.num_guessed)
            for output in generation.outputs:
                self._generated.observe(len(output.pieces))

    def record_failure(self, error_type: str | None) -> None:
        """Counts a failed request. One with no error type was abandoned by its client."""
        self._failures.labels("dropped" if error_type is None else _FAILURE_LABELS.get(error_type, "validation")).inc()

    def render(self) -> str:
        """Removes the `_total` that prometheus-client adds to TGI's counters, since dashboards use TGI's names."""
        text = re.sub(r"(?m)^(?:# \w+ )?\w+_created\b.*\n", "", generate_latest(self._registry).decode())
        return re.sub(r"\b(tgi_\w+)_total\b", r"\1", text)

    def collect(self) -> Iterator[Metric]:
        """Reads the engine's statistics when Prometheus asks, so that steps do no work for the metrics."""
        stats = self._model.engine.stats()
        max_tokens = stats.blocks_wanted * self._model.engine.config.block_size
        for name, meaning, value in (
            ("tgi_queue_size", "Requests that wait for room", stats.waiting),
            ("tgi_batch_current_size", "Requests that are running", stats.running),
            ("tgi_batch_current_max_tokens", "Tokens that all requests could come to hold", max_tokens),
            ("tgi_batch_max_total_tokens", "Tokens that the cache can hold", self._model.cache_tokens),
            ("hf_paged_cache_blocks", "Blocks that the cache can hold", stats.blocks_total),
            ("hf_paged_cache_blocks_used", "Blocks that live sequences hold", stats.blocks_used),
            ("hf_paged_cache_usage_ratio", "Their share", stats.blocks_used / max(1, stats.blocks_total)),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        for name, meaning, value in (
            ("hf_paged_computed_tokens", "Tokens that went through the model", stats.computed_tokens),
            ("hf_paged_prefix_hit_tokens", "Prompt tokens that were found in the cache", stats.prefix_hit_tokens),
            ("hf_paged_preemptions", "Times that a request had to give up its blocks", stats.preemptions),
            ("hf_paged_swapped_blocks", "Blocks that were swapped out", stats.swapped_blocks),
        ):
            yield CounterMetricFamily(name, meaning, value)
        for name in ("tgi_batch_inference_count", "tgi_batch_inference_success"):
            steps = CounterMetricFamily(name, "All steps, and those with a part of a prompt", labels=["method"])
            steps.add_metric(["decode"], stats.steps)
            steps.add_metric(["prefill"], self._steps.num_prefills)
            yield steps

    def _lengths(self, name: str, meaning: str, limit: int) -> Histogram:
        buckets = [limit * step / 100 for step in range(1, 101)]
        return Histogram(f"tgi_request_{name}", meaning, buckets=buckets, registry=self._registry)
