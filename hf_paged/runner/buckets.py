"""The shapes to which steps are padded, so that a few CUDA graphs serve them all."""

from typing import NamedTuple

_MAX_ROWS = 512
# Up to each size, what it is rounded up to a multiple of. A matmul of few rows takes the time of reading the weights.
_ROW_MULTIPLES = ((2, 1), (8, 4), (32, 8), (256, 32), (_MAX_ROWS, 64))
_TOKEN_MULTIPLES = ((64, 16), (256, 32), (512, 64), (1024, 128), (2048, 256))
_LAST_TOKEN_MULTIPLE = 512
# Empty sequences cost next to nothing, but attention splits long contexts only if it is given few sequences.
_SEQUENCE_COUNTS = (16, 64, 256, _MAX_ROWS)


class Bucket(NamedTuple):
    num_tokens: int
    num_sequences: int  # And as many rows of logits.

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has exactly one token. Otherwise they may have any number."""
        return self.num_tokens == self.num_sequences


def decode_bucket(num_rows: int) -> Bucket | None:
    if num_rows > _MAX_ROWS:
        return None
    size = _rounded(num_rows, next(multiple for most, multiple in _ROW_MULTIPLES if num_rows <= most))
    return Bucket(size, size)


def prompt_bucket(num_tokens: int, num_rows: int) -> Bucket | None:
    """`num_rows` is the number of sequences or of logits' rows, whichever is larger."""
    if num_rows > _MAX_ROWS:
        return None
    # A step with as many logits as tokens does not look at which rows were asked for.
    size = max(num_tokens, num_rows + 1)
    size = _rounded(size, next((multiple for most, multiple in _TOKEN_MULTIPLES if size <= most), _LAST_TOKEN_MULTIPLE))
    return Bucket(size, min(size - 1, next(count for count in _SEQUENCE_COUNTS if num_rows <= count)))


def all_buckets(max_tokens: int, max_sequences: int) -> list[Bucket]:
    """Those of steps within these limits, largest first."""
    most_rows = min(max_tokens, max_sequences)
    buckets = {decode_bucket(rows) for rows in range(1, most_rows + 1)}
    for tokens in range(1, max_tokens + 1):
        buckets |= {prompt_bucket(tokens, min(rows, most_rows, tokens)) for rows in _SEQUENCE_COUNTS}
    return sorted(filter(None, buckets), reverse=True)


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
