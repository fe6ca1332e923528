"""Drafting with a smaller model, which has blocks of its own and runs all its sequences as one batch."""

from array import array
from collections.abc import Container
from dataclasses import dataclass, field
from math import exp
from typing import Any, NamedTuple

from torch import Tensor

from hf_paged.decoding.choice import choose
from hf_paged.decoding.sampler import Sampler
from hf_paged.models.paged_model import PagedModel
from hf_paged.runner.runner import Runner
from hf_paged.runner.sizing import grown_size
from hf_paged.scheduling.block_pool import BlockPool
from hf_paged.scheduling.output import Chunk, Limits, SchedulerOutput
from hf_paged.scheduling.sequence import Sequence


class Assistant(NamedTuple):
    """An `assistant_model` as a call found it."""

    model: PagedModel
    runner: Runner
    limits: Limits
    num_tokens: int  # The longest draft.
    min_confidence: float  # A draft ends once the product of its tokens' probabilities is below this.


@dataclass
class Draft:
    """One request's guesses, which the pool fills in."""

    sampler: Sampler
    limit: int
    min_confidence: float
    token_ids: list[int] = field(default_factory=list)
    confidence: float = 1.0


class AssistantPool:
    """Holds the assistant's copy of each request's sequence, with the last draft at its end.

    A copy is cut back where its draft failed, so none of its blocks is ever offered for reuse. A request for which
    there are no blocks left gets no draft.
    """

    def __init__(self, assistant: Assistant) -> None:
        self._model, self._runner, self._limits = assistant.model, assistant.runner, assistant.limits
        self._pool = BlockPool(self._limits.num_blocks)
        self._copies: dict[Sampler, Sequence] = {}
        self._num_final: dict[Sampler, int] = {}  # How many of a copy's tokens are known to be the request's.

    def fill(self, drafts: list[Draft], expected_blocks: int) -> None:
        for draft in drafts:
            self._catch_up(draft.sampler)
        with self._model.modes():
            while drafts := [draft for draft in drafts if self._goes_on(draft)]:
                copies = [self._copies[draft.sampler] for draft in drafts]
                logits = self._run(copies, expected_blocks)
                queries = [draft.sampler.query_ahead(len(draft.token_ids)) for draft in drafts]
                for draft, copy, pick in zip(drafts, copies, choose(self._runner.ops, logits, queries), strict=True):
                    draft.confidence *= exp(pick.scores[0] - pick.logsumexp)
                    if draft.confidence >= 0:  # Not NaN, with which the token could be anything.
                        draft.token_ids.append(pick.token_ids[0])
                        copy.tokens.append(pick.token_ids[0])

    def keep_only(self, running: Container[object]) -> bool:
        """Free the other copies. Returns whether any is left."""
        for sampler in [sampler for sampler in self._copies if sampler not in running]:
            self._copies.pop(sampler).free(self._pool)
            del self._num_final[sampler]
        return bool(self._copies)

    def release(self) -> None:
        self._runner.cache.release()

    def _catch_up(self, sampler: Sampler) -> None:
        tokens = sampler.outputs[0].tokens
        if sampler not in self._copies:
            self._copies[sampler] = Sequence(array("i"), b"")
            self._copies[sampler].prefill_len = sampler.outputs[0].prompt_len
        copy, common = self._copies[sampler], self._num_final.get(sampler, 0)
        while common < min(len(tokens), len(copy.tokens)) and tokens[common] == copy.tokens[common]:
            common += 1
        copy.tokens[common:] = tokens[common:]
        copy.num_computed = min(copy.num_computed, common, len(tokens) - 1)
        self._num_final[sampler] = len(tokens)

    def _goes_on(self, draft: Draft) -> bool:
        """Whether the draft gets another token. If so, its copy has the blocks for that."""
        copy, most = self._copies[draft.sampler], self._model.max_positions
        has_ended = draft.token_ids and draft.token_ids[-1] in draft.sampler.params.eos_ids
        if len(draft.token_ids) >= draft.limit or has_ended or not draft.confidence >= draft.min_confidence:
            return False
        num_missing = -(-len(copy.tokens) // self._limits.block_size) - len(copy.blocks)
        if num_missing > self._pool.num_free or (most and len(copy.tokens) > most):
            return False
        copy.blocks.extend(self._pool.allocate() for _ in range(num_missing))
        return True

    def _run(self, copies: list[Sequence], expected_blocks: int) -> Tensor:
        """The logits after each copy's last token. Prompts go first, in steps of the usual size."""
        num_blocks = grown_size(self._runner.cache, self._pool, expected_blocks)
        budget = max(self._limits.max_batch_tokens, len(copies))
        while True:
            output: SchedulerOutput[Any] = SchedulerOutput()
            is_last = sum(len(copy.tokens) - copy.num_computed for copy in copies) <= budget
            for copy in copies:
                start = copy.num_computed
                end = len(copy.tokens) if is_last else min(len(copy.tokens) - 1, start + budget - output.num_tokens)
                if end > start:
                    output.chunks.append(Chunk(None, copy, start, end, [], int(is_last)))
                    output.num_tokens += end - start
                    copy.num_computed = end
            logits = self._runner.run(self._model, output, num_blocks).logits
            if is_last:
                return logits
