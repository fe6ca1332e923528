"""From the pairs of `engine.score` to requests, and from those to scores."""

from array import array
from collections.abc import Iterable, Iterator
from math import fsum
from typing import Any

from hf_paged.decoding.pair_tree import Pair, PairTree
from hf_paged.engine.request import Score
from hf_paged.engine.request_state import RequestState
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.scheduling.output import Limits, blocks_in_window
from hf_paged.scheduling.sequence import UNSCORED, Sequence

# Pairs are read and sorted this many tokens at a time. A pair's own record counts as `_PAIR_TOKENS` more.
_SORTED_TOKENS, _PAIR_TOKENS = 1 << 22, 64
# A tree holds its blocks until a whole level is done. So it has few leaves, and only a few steps' worth of tokens
# beyond its first pair's. What two trees have in common, they share through the prefix cache.
_MAX_LEAVES, _MAX_STEPS = 64, 4


class PairsState(RequestState):
    """The request that computes one tree."""

    def __init__(self, snapshot: ModelSnapshot, pairs: list[Pair], adapter: str | None) -> None:
        self.tree = PairTree(pairs)
        self.tree.prompts[0].adapter = adapter
        super().__init__(snapshot, self.tree)
        self.width, self.chooses_tokens = self.tree.num_leaves, False
        self.token_scores, self.is_scored = self.tree.token_scores, True
        self.begin_level()

    def blocks_for(self, num_new_tokens: int) -> int:
        (first, *others), limits = self.tree.pairs, self.snapshot.limits
        return _blocks_alone(len(first.inputs), limits) + sum(_own_blocks(pair, limits) for pair in others)

    def begin_prefill(self, sequence: Sequence, length: int = 0) -> None:
        super().begin_prefill(sequence, len(self.tree.pairs[0].inputs))

    def begin_level(self) -> None:
        for sequence, targets in zip(self.sequences, self.tree.token_scores.targets, strict=True):
            sequence.first_scored = max(sequence.num_computed, min((x.position for x in targets), default=UNSCORED))

    def scores(self) -> Iterator[tuple[int, Score]]:
        """Once it is done: each pair's index and score."""
        end, scored = 0, self.tree.token_scores
        for pair in self.tree.pairs:
            start, end = end, end + len(pair.answer)
            logprobs, best_ids = scored.logprobs[start:end], [top[0][0] for top in scored.top[start:end]]
            yield pair.index, Score(fsum(logprobs), logprobs, best_ids == pair.answer.tolist())


def read_pairs(pairs: Iterable[Any], snapshot: ModelSnapshot) -> Iterator[Pair]:
    for index, pair in enumerate(pairs):
        try:
            yield _checked(index, pair, snapshot)
        except ValueError as error:
            raise type(error)(f"pair {index}: {error}") from None


def plant_trees(pairs: Iterable[Pair], snapshot: ModelSnapshot) -> Iterator[list[Pair]]:
    """Sort the pairs, so that those which begin alike are neighbours, and cut them into the pairs of one tree each."""
    scaling = snapshot.model.rope_scaling
    for batch in _batches(pairs):
        by_regime: dict[int, list[Pair]] = {}  # Under some kinds of RoPE, a token's keys depend on the text's length.
        for pair in sorted(batch, key=lambda pair: pair.inputs):
            alike = by_regime.setdefault(scaling.regime(len(pair.inputs)) if scaling else 0, [])
            if alike:
                pair.compare(alike[-1])
            alike.append(pair)
        for alike in by_regime.values():
            start = 0
            while start < len(alike):
                end = _end_of_tree(alike, start, snapshot.limits)
                yield alike[start:end]
                start = end


def _batches(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    batch, num_tokens = [], 0
    for pair in pairs:
        batch.append(pair)
        num_tokens += len(pair.inputs) + _PAIR_TOKENS
        if num_tokens >= _SORTED_TOKENS:
            yield batch
            batch, num_tokens = [], 0
    yield batch


def _end_of_tree(pairs: list[Pair], start: int, limits: Limits) -> int:
    num_leaves, num_tokens, num_blocks = 1, 0, -(-len(pairs[start].inputs) // limits.block_size)
    for end in range(start + 1, len(pairs)):
        pair = pairs[end]
        if not pair.num_shared:
            return end
        if own_blocks := _own_blocks(pair, limits):
            num_leaves += pair.diverges
            num_tokens += len(pair.inputs) - pair.num_shared
            num_blocks += own_blocks
            if (
                num_leaves > min(_MAX_LEAVES, limits.max_sequences)
                or num_tokens > _MAX_STEPS * limits.max_batch_tokens
                or num_blocks > limits.num_blocks
            ):  # Cut where neighbours share least: between two questions, and not between a question's answers.
                return min(range(end, (start + end) // 2, -1), key=lambda place: pairs[place].num_shared)
    return len(pairs)


def _own_blocks(pair: Pair, limits: Limits) -> int:
    """The most that it needs beside those of the pair before it."""
    length, size = len(pair.inputs), limits.block_size
    return -(-length // size) - pair.num_shared // size if length > pair.num_shared else 0


def _blocks_alone(length: int, limits: Limits) -> int:
    whole = -(-length // limits.block_size)
    slides = limits.window and whole > limits.num_blocks
    return blocks_in_window(limits.window, limits.block_size) if slides else whole


def _checked(index: int, pair: Any, snapshot: ModelSnapshot) -> Pair:
    model, limits = snapshot.model, snapshot.limits
    if isinstance(pair, str | bytes | dict) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError("expected (context ids, continuation ids); the engine takes a list of such pairs")
    context, answer = map(_token_ids, pair, ("context", "continuation"))
    if not context:
        raise ValueError("the context is empty, so nothing predicts the first token; give the tokenizer's BOS or EOS")
    if not answer:
        raise ValueError("the continuation is empty, so there is nothing to score; give at least 1 token")
    if not 0 <= min(answer) <= max(answer) < model.num_logits:
        outside = min(answer) if min(answer) < 0 else max(answer)
        raise ValueError(
            f"token id {outside} is outside the vocabulary of {model.num_logits}; use the model's own tokenizer"
        )
    inputs, size = context + answer[:-1], f"{len(context)} tokens of context and {len(answer)} of continuation"
    if model.max_positions and len(inputs) > model.max_positions:
        raise ValueError(f"{size} go past the model's {model.max_positions} positions; shorten the context")
    model.check_prompt(inputs.tolist(), None, 1, 1)
    if (needed := _blocks_alone(len(inputs), limits)) > limits.num_blocks:
        raise ValueError(
            f"{size} need {needed} blocks of {limits.block_size} tokens, but the cache has {limits.num_blocks}. "
            "Shorten the context, or raise num_blocks or cache_memory"
        )
    return Pair(index, inputs, answer)


def _token_ids(given: Any, name: str) -> "array[int]":
    try:
        if isinstance(given, str | bytes | bytearray):  # An array would take bytes as its own memory.
            raise TypeError
        return array("i", given.tolist() if hasattr(given, "tolist") else given)
    except TypeError:
        raise ValueError(f"the {name} must be a flat list of token ids, such as tokenizer(text).input_ids") from None
    except OverflowError:
        raise ValueError(f"the {name} has a token id that is outside the vocabulary of any model") from None
