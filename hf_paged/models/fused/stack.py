"""Consecutive fused layers as one call, inside the model's own loop over its layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Step, current_step
from hf_paged.ops.checks import is_cast_by_autocast
from hf_paged.ops.operands import Layer, LayerStack


class FusedLayer(NamedTuple):
    module: nn.Module
    number: int  # In the model's list of layers.
    description: Layer
    uses_rope: bool
    previous: nn.Module | None  # The layer before it in the model's list.
    is_last: bool


def stack_stand_ins(run: Sequence[FusedLayer], stack: LayerStack) -> dict[nn.Module, StandIn]:
    stand_ins: dict[nn.Module, StandIn] = {x.module: DeferredLayer(x, x is run[0]) for x in run[:-1]}
    stand_ins[run[-1].module] = _Closing(run[-1], len(run) == 1, stack)
    return stand_ins


class DeferredLayer(StandIn):
    """The model may give each layer another RoPE, so a layer only notes its own, and hands its input on unchanged."""

    def __init__(self, layer: FusedLayer, is_first: bool) -> None:
        super().__init__(layer.module)
        self._is_first, self._uses_rope = is_first, layer.uses_rope
        self._weight = layer.description.attention.output.weight

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        step: Step = current_step.get()
        if self._is_first:
            # A wrapper around the model's forward can turn autocast on, which no call can see beforehand.
            is_suited = hidden_states.dtype == self._weight.dtype and not is_cast_by_autocast(hidden_states)
            step.deferred_input, step.deferred_ropes = hidden_states if is_suited else None, []
        if step.deferred_input is None:
            return self._module(hidden_states, *args, **kwargs)
        if hidden_states is not step.deferred_input:
            raise RuntimeError("the model changes the hidden states between its layers")
        step.deferred_ropes.append(step.rope(*kwargs["position_embeddings"]) if self._uses_rope else None)
        step.num_calls_done += 1
        return hidden_states


class _Closing(DeferredLayer):
    """The last layer of a run computes them all."""

    def __init__(self, layer: FusedLayer, is_first: bool, stack: LayerStack) -> None:
        super().__init__(layer, is_first)
        self._stack, self._is_last = stack, layer.is_last

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        hidden = super().__call__(hidden_states, *args, **kwargs)
        step: Step = current_step.get()
        if step.deferred_input is None:
            return hidden
        rows = step.wanted_rows if self._is_last else None
        output = self._stack(hidden[0], step.cache, step.inputs.batch, step.deferred_ropes, rows, step.adapters)
        if rows is None:
            return output[None]
        return torch.zeros_like(hidden).index_copy_(1, rows.long(), output[None])
