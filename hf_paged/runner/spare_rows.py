"""What further rows add to the time of a small step. These are estimates, since a clock would make runs differ."""

from typing import NamedTuple

from hf_paged.models.paged_model import PagedModel

MAX_ROWS = 8  # No step is filled with guesses beyond this.
_TILE_ROWS = 4  # The CPU kernels compute this many rows together, and graphs come in multiples of it.
_MAX_PER_ROW = 0.45


class RowCosts(NamedTuple):
    """A step of few rows waits for the weights to arrive from memory, so its arithmetic has time to spare.

    Both are shares of the time of a step of one row.
    """

    per_row: float
    per_tile: float

    def of_step(self, num_rows: int) -> float:
        return 1 + (num_rows - 1) * self.per_row + (num_rows - 1) // _TILE_ROWS * self.per_tile

    def num_worthwhile(self, num_rows: int, chances: list[float]) -> int:
        """How many of the guesses, which are sorted by their chances, give the most tokens for the time."""
        best, best_rate, num_tokens = 0, num_rows / self.of_step(num_rows), float(num_rows)
        for count, chance in enumerate(chances[: MAX_ROWS - num_rows], start=1):
            num_tokens += chance
            if (rate := num_tokens / self.of_step(num_rows + count)) > best_rate:
                best, best_rate = count, rate
        return best


def row_costs(model: PagedModel, context_len: int) -> RowCosts:
    """They err on the dear side. Where rows are cheaper, the guesses that this leaves out would gain about 1%."""
    if model.has_experts:  # Each row brings in the weights of its own.
        return RowCosts(_MAX_PER_ROW, 0.0)
    # A row's attention takes as much arithmetic as its matmuls once the context is about 6 times the model's width.
    attention = min(context_len, model.spec.window or context_len) / (6 * model.embedding_width)
    return RowCosts(min(0.08 * (1 + attention), _MAX_PER_ROW), 0.15)
