"""Banning the tokens that a grammar does not allow."""

from math import inf
from time import thread_time

import torch
from llguidance import LLMatcher
from torch import Tensor

from hf_paged.server.errors import invalid
from hf_paged.server.grammar.trial import CPU_SECONDS

# Masks are computed inside the step that all requests share. A usual one takes well under a millisecond.
_ALLOWANCE_PER_MASK_SECONDS = 0.01


class GrammarMask:
    """A logits processor for the samples of one request."""

    def __init__(self, matcher: LLMatcher, num_rows: int, eos_ids: list[int]) -> None:
        self._matchers = {row: matcher.deep_copy() for row in range(num_rows)}
        self._masks: dict[int, bytes] = {}
        self._eos_ids = eos_ids
        self._length = 0
        self._seconds_left = CPU_SECONDS

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # A step that ran out of memory is repeated with the same tokens, which must not be consumed twice.
        if input_ids.shape[1] != self._length:
            self._length = input_ids.shape[1]
            self._advance(input_ids[:, -1].tolist())
        for row, mask in self._masks.items():
            is_banned = torch.frombuffer(bytearray(mask), dtype=torch.uint8)[: scores.shape[1]] == 0
            scores[row].masked_fill_(is_banned.to(scores.device), -inf)
        return scores

    def _advance(self, newest: list[int]) -> None:
        start = thread_time()
        for row, matcher in list(self._matchers.items()):
            if mask := self._masks.get(row):
                token_id = newest[row]
                if token_id in self._eos_ids or not mask[token_id]:  # It has finished, and what follows is padding.
                    del self._matchers[row], self._masks[row]
                    continue
                matcher.consume_token(token_id)
            self._masks[row] = matcher.compute_logit_bias()
            if matcher.is_error():
                raise invalid(f"`grammar` cannot be followed further: {matcher.get_error()}")
        allowance = _ALLOWANCE_PER_MASK_SECONDS * len(self._matchers)
        self._seconds_left = min(CPU_SECONDS, self._seconds_left + allowance - (thread_time() - start))
        if self._seconds_left < 0:
            raise invalid("`grammar` is too costly to follow; simplify it")
