"""The six workloads. Prompts are random tokens and output lengths are forced, so that every engine does equal work."""

from dataclasses import dataclass
from random import Random

TOP_K = 50
_TOKEN_IDS = range(100, 30_000)  # Clear of the special tokens, and inside any common vocabulary.
_SHORTEST, _LONGEST = 4, 1024


@dataclass(frozen=True)
class Job:
    """The requests of one run."""

    prompts: list[list[int]]
    output_lengths: list[int]
    num_beams: int = 1
    num_samples: int = 1

    @property
    def num_tokens(self) -> int:
        """Every sample counts, but only the best beam."""
        return self.num_samples * sum(self.output_lengths)


@dataclass(frozen=True)
class Workload:
    num_requests: int
    mean_prompt: int
    mean_output: int
    sigma: float = 0.8  # Of the lengths' logarithms.
    shared_prefix: int = 0
    num_beams: int = 1
    num_samples: int = 1

    def draw(self, seed: int, scale: float = 1.0) -> Job:
        """`scale` multiplies the number of requests and their output lengths."""
        rng = Random(f"{self} {seed}")
        count = max(1, round(self.num_requests * scale))
        prefix = rng.choices(_TOKEN_IDS, k=self.shared_prefix)
        prompts = [prefix + rng.choices(_TOKEN_IDS, k=size) for size in self._lengths(rng, count, self.mean_prompt)]
        return Job(prompts, self._lengths(rng, count, self.mean_output * scale), self.num_beams, self.num_samples)

    def _lengths(self, rng: Random, count: int, mean: float) -> list[int]:
        """Log-normal shares of a fixed total, so that all seeds give about the same amount of work."""
        weights = [rng.lognormvariate(0, self.sigma) for _ in range(count)]
        shares = [round(count * mean * weight / sum(weights)) for weight in weights]
        return [min(max(share, _SHORTEST), _LONGEST) for share in shares]


# The means of alpaca and sharegpt are those of the PagedAttention paper's datasets.
WORKLOADS = {
    "single": Workload(1, 32, 128, sigma=0),
    "alpaca": Workload(128, 19, 58),
    "sharegpt": Workload(32, 161, 338),
    "prefix": Workload(64, 28, 30, sigma=0.5, shared_prefix=341),
    "beam": Workload(16, 19, 58, num_beams=4),
    "samples": Workload(16, 161, 58, num_samples=4),
}
