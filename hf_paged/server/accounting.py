"""What one request took, for its headers, the log and the metrics."""

from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from hf_paged.lazy import lazy_property
from hf_paged.server.generation import Generation


class Durations(NamedTuple):
    """The parts of a request's time, in seconds."""

    total: float
    validation: float
    queue: float  # This lasts until the first token, so it includes computing the prompt.
    inference: float
    per_token: float


@dataclass
class Account:
    compute_type: str
    num_characters: int = 0
    generations: list[Generation] = field(default_factory=list)
    arrival_time: float = field(default_factory=perf_counter)

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(generation.prompt) for generation in self.generations)

    @property
    def num_new_tokens(self) -> int:
        return sum(len(output.pieces) for generation in self.generations for output in generation.outputs)

    @lazy_property
    def durations(self) -> Durations:
        """The clock stops when this is first read."""
        now = perf_counter()
        first = min(generation.first_token_time or now for generation in self.generations)
        ready = min(generation.ready_time for generation in self.generations)
        longest = max(len(output.pieces) for generation in self.generations for output in generation.outputs)
        inference = now - first
        return Durations(
            now - self.arrival_time,
            ready - self.arrival_time,
            first - ready,
            inference,
            inference / max(1, longest - 1),
        )

    def stream_headers(self) -> dict[str, str]:
        return {"x-compute-type": self.compute_type, "x-compute-characters": str(self.num_characters)}

    def reply_headers(self) -> dict[str, str]:
        names = ("x-total-time", "x-validation-time", "x-queue-time", "x-inference-time", "x-time-per-token")
        return {
            **self.stream_headers(),
            **{name: str(int(seconds * 1000)) for name, seconds in zip(names, self.durations, strict=True)},
            "x-compute-time": f"{self.durations.total:.6f}",
            "x-prompt-tokens": str(self.num_prompt_tokens),
            "x-generated-tokens": str(self.num_new_tokens),
        }
