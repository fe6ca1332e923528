"""The step that the current thread is running. Some layers drop keyword arguments, so it cannot travel as one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hf_paged.lazy import lazy_property
from hf_paged.models.model_input import ModelInput
from hf_paged.models.spec import MixerCall, ModelSpec
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import AdapterBatch, AttentionBatch, KVBlocks, Rope


@dataclass
class Redirects:
    """What a model's code finds in place of its own parts, by module. See `mixins.Redirected`."""

    model: Any
    stand_ins: Mapping[Any, Any]
    configs: Mapping[Any, Any]
    is_probe: bool  # Whether the forward only examines the model, and serves no request.


@dataclass
class Step(Redirects):
    ops: Ops
    cache: KVBlocks
    states: list[Tensor]  # `[slots, ...]` for each of the spec's states.
    inputs: ModelInput
    spec: ModelSpec
    is_unobserved: bool  # Whether nothing but stock code runs outside the layers.
    adapters: AdapterBatch  # Of the tokens that the running module has been given.
    num_calls_done: int = 0
    num_mixer_calls_done: int = 0
    memo: dict[Any, Any] = field(default_factory=dict)  # What one layer works out for all.
    _ropes: dict[int, tuple[Tensor, Rope]] = field(default_factory=dict)  # By `cos`, which it keeps alive.
    deferred_input: Tensor | None = None  # See `fused.stack`.
    deferred_ropes: list[Rope | None] = field(default_factory=list)

    @property
    def wanted_rows(self) -> Tensor | None:
        """Set if nothing will look at the other tokens' last hidden states."""
        return self.inputs.head_rows if self.is_unobserved else None

    @lazy_property
    def query_starts(self) -> list[int]:
        return self.inputs.batch.query_starts.tolist()

    def rope(self, cos: Tensor, sin: Tensor, exact: tuple[Tensor, Tensor] | None = None) -> Rope:
        """What the model passes its layers, as the kernels take it. `exact` has the same before it was rounded."""
        if id(cos) not in self._ropes:
            self._ropes[id(cos)] = cos, as_rope(*exact or (cos, sin))
        return self._ropes[id(cos)][1]

    def next_mixer_call(self) -> MixerCall:
        self.num_mixer_calls_done += 1
        return self.spec.mixer_calls[self.num_mixer_calls_done - 1]

    def batch_on(self, device: torch.device) -> AttentionBatch:
        batch = self.inputs.batch
        if device == batch.slots.device:
            return batch
        if device not in self.memo:
            moved: dict[str, Any] = {name: x.to(device) for name, x in vars(batch).items() if isinstance(x, Tensor)}
            self.memo[device] = replace(batch, plan=None, **moved)
        return self.memo[device]


def as_rope(cos: Tensor, sin: Tensor) -> Rope:
    """transformers repeats each angle for the second half of the features, and the kernels take it once."""
    return Rope(*(x[0, :, : x.shape[2] // 2].float().contiguous() for x in (cos, sin)))


current_step: ContextVar[Any] = ContextVar("current_step", default=None)


@contextmanager
def restoring_current_step() -> Iterator[None]:
    """Ctrl-C can land just before a forward resets `current_step`, and would leave the stand-ins on the model."""
    before = current_step.get()
    try:
        yield
    finally:
        current_step.set(before)
