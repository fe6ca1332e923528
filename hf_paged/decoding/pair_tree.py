"""Pairs of a context and an answer, as a tree in which the tokens that they begin with alike are computed once."""

from array import array
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import numpy as np
from torch import Tensor

from hf_paged.decoding.choice import Candidates, TokenQuery
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.decoding.scoring import Targets, TokenScores
from hf_paged.decoding.strategy import Continuation, DecodingStrategy, Prompt


@dataclass(slots=True)
class Pair:
    index: int  # Its place in the call.
    inputs: "array[int]"  # The context, and the answer without its last token.
    answer: "array[int]"
    num_shared: int = 0  # How many of `inputs` it has in common with the pair before it, in sorted order.
    diverges: bool = False  # Whether that pair's go on in another way, instead of ending there.

    def compare(self, previous: "Pair") -> None:
        length = min(len(self.inputs), len(previous.inputs))
        differs = np.asarray(self.inputs)[:length] != np.asarray(previous.inputs)[:length]
        self.diverges = bool(differs.any())
        self.num_shared = int(differs.argmax()) if self.diverges else length


Branch = list[tuple[Pair, Targets]]  # The pairs that one sequence serves.


class PairTree(DecodingStrategy):
    """Walks the tree a level at a time. It chooses nothing: a sequence runs to where its pairs part, and forks there.

    `pairs` are sorted by their inputs, have been compared, and all begin with the same token.
    """

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = pairs
        self.num_leaves = 1 + sum(pair.diverges for pair in pairs[1:])
        *slots, num_slots = accumulate((len(pair.answer) for pair in pairs), initial=0)
        root = [
            (pair, Targets(len(pair.inputs) - len(pair.answer), pair.answer, slot))
            for pair, slot in zip(pairs, slots, strict=True)
        ]
        self._level = [(root, _reach(root, 0))]
        self.token_scores = TokenScores(num_slots, 1, self._targets())
        super().__init__([Prompt(pairs[-1].inputs[: self._level[0][1]])], SamplingParams(), rows_per_prompt=0)

    def query(self, logits: Tensor, first_row: int) -> list[TokenQuery]:
        return []

    def advance(self, picks: list[Candidates]) -> list[Continuation]:
        level, continuations = [], []
        for parent, (branch, start) in enumerate(self._level):
            for child in _children(branch, start):
                end = _reach(child, start)
                level.append((child, end))
                continuations.append((parent, child[-1][0].inputs[:end]))
        self._level = level
        self.token_scores.targets = self._targets()
        return continuations

    def _targets(self) -> list[list[Targets]]:
        return [[targets for _, targets in branch if targets.position < end] for branch, end in self._level]


def _children(branch: Branch, start: int) -> list[Branch]:
    longer = [member for member in branch if len(member[0].inputs) > start]
    return [list(child) for _, child in groupby(longer, lambda member: member[0].inputs[start])]


def _reach(branch: Branch, start: int) -> int:
    """How far one sequence serves all these pairs."""
    end = min((pair.num_shared for pair, _ in branch[1:] if pair.diverges), default=len(branch[-1][0].inputs))
    # Only a sequence's last positions can have logits, so it also stops before a gap between two answers.
    spans = sorted((max(start, targets.position), targets.end) for _, targets in branch)
    scored_until = accumulate((span_end for _, span_end in spans), max)
    for (_, (next_start, _)), until in zip(pairwise(spans), scored_until, strict=False):
        if until < next_start < end:
            return until
    return end
