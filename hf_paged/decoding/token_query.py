"""What a row asks of its logits, and the answer."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hf_paged.decoding.sampling_params import SamplingParams


@dataclass(slots=True)
class TokenQuery:
    """What one row wants: its best `num_candidates`, or with `sampling` one token drawn by `uniform`."""

    num_candidates: int = 1
    normalized: bool = False  # Whether candidates need log-probabilities. A drawn token always has one.
    sampling: SamplingParams | None = None
    uniform: float = 0.0
    banned: tuple[int, ...] = ()
    repetition_penalty: float = 1.0
    penalized: "array[int] | None" = None  # int64 token ids, each of them once.
    mask: bytes | None = None  # The tokens that its grammar allows.
    # After the repetition penalty, a token that has come `n` times loses `n * frequency_penalty + presence_penalty`.
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    counted: "array[int] | None" = None  # int32 token ids, each of them once.
    counts: "array[int] | None" = None  # int32, at least 1, for each of those.
    # If set, the token at this place of `pick`'s `newest` has come once more than the lists say.
    newest_row: int = -1


class Candidates(NamedTuple):
    """A row's candidates, best first. Their log-probabilities are `scores` less `logsumexp`."""

    token_ids: Sequence[int]
    scores: Sequence[float]
    logsumexp: float
