"""A model whose layers are all fused, and whose own code around them only strings plain modules together.

Skipping that code saves a third of a millisecond a step, which a small model's single sequence would notice.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_paged.models.fused.describe import trunk_parts
from hf_paged.models.fused.stack import FusedLayer
from hf_paged.models.rope import length_scaling
from hf_paged.models.step import Step, as_rope, current_step
from hf_paged.ops.operands import LayerStack, Rope


class FusedTrunk:
    """Raises LookupError for any other model."""

    def __init__(self, model: Any, fused: Sequence[FusedLayer], stack: LayerStack) -> None:
        self._embedding, self._rotary, layers, self._norm = trunk_parts(model)
        self._head = model.get_output_embeddings()
        if list(layers.children()) != [layer.module for layer in fused] or length_scaling(self._rotary):
            raise LookupError("a layer runs its own code, or RoPE depends on the length")
        if self._embedding.weight.dtype != fused[0].description.attention.output.weight.dtype:
            raise LookupError("the embedding has another dtype than the layers")
        self._stack = stack
        self._table = torch.empty(2, 0, 0)  # The cosines and the sines of the first positions.
        self._uses_rope = [layer.uses_rope for layer in fused]

    def __call__(self, step: Step) -> Tensor:
        """The head's input, as `[rows, features]`."""
        inputs, stand_ins = step.inputs, step.stand_ins
        token = current_step.set(step)  # A shard's modules ask whether this is a probe.
        try:
            hidden = stand_ins.get(self._embedding, self._embedding).forward(inputs.token_ids)
            rope = self._rope_at(inputs.positions)
            ropes = [rope if uses_rope else None for uses_rope in self._uses_rope]
            hidden = self._stack(hidden, step.cache, inputs.batch, ropes, step.wanted_rows, step.adapters)
            return stand_ins.get(self._norm, self._norm)(hidden)
        finally:
            current_step.reset(token)

    def logits(self, step: Step, hidden: Tensor) -> Tensor:
        token = current_step.set(step)
        try:
            return step.stand_ins.get(self._head, self._head)(hidden)
        finally:
            current_step.reset(token)

    def _rope_at(self, positions: Tensor) -> Rope:
        if not positions.is_cpu:  # The host would have to wait for them, and a graph replays the computation for free.
            return self._computed_rope(positions)
        if (length := max(positions.tolist()) + 1) > self._table.shape[1]:
            self._table = torch.stack(self._computed_rope(torch.arange(2 * length, device="cpu")))
        return Rope(*self._table.index_select(1, positions).unbind())

    def _computed_rope(self, positions: Tensor) -> Rope:
        return as_rope(*self._rotary.forward(positions.new_empty(0, dtype=torch.float32), positions[None]))
