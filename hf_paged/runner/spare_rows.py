"""What further rows add to the time of a small step. These are estimates, since a clock would make runs differ."""

from typing import NamedTuple

import torch

from hf_paged.models.paged_model import PagedModel

MAX_ROWS = 8  # No step is filled with guesses beyond this.


class RowCosts(NamedTuple):
    """A step of few rows waits for the weights to arrive from memory, so its arithmetic has time to spare."""

    max_rows: int
    per_row: float  # As a share of a step of one row.
    per_vector: float = 0.0  # The same for each further vector of rows, since kernels compute those together.
    vector_rows: int = 4

    def of_step(self, num_rows: int) -> float:
        return 1 + (num_rows - 1) * self.per_row + (num_rows - 1) // self.vector_rows * self.per_vector

    def num_worthwhile(self, num_rows: int, chances: list[float]) -> int:
        """How many of the guesses, which are sorted by their chances, give the most tokens for the time."""
        best, best_rate, num_tokens = 0, num_rows / self.of_step(num_rows), float(num_rows)
        for count, chance in enumerate(chances[: self.max_rows - num_rows], start=1):
            num_tokens += chance
            if (rate := num_tokens / self.of_step(num_rows + count)) > best_rate:
                best, best_rate = count, rate
        return best


def row_costs(model: PagedModel) -> RowCosts:
    if any(place.type != "cpu" for place in (model.device, *(layer.device for layer in model.spec.layers))):
        return RowCosts(0, 1.0)
    has_dot_products = model.ops.name.endswith("bf16") and model.spec.dtype == torch.bfloat16
    has_experts = any("expert" in name for name in model.caller.modules)
    return RowCosts(MAX_ROWS, 0.35 if has_experts else 0.06, 0.05 if has_dot_products else 0.3)
