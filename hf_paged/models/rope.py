"""Rotary embeddings whose frequencies depend on the length of the text: dynamic NTK scaling and LongRoPE.

transformers takes that length from the largest position in a forward. For a prompt alone, that is the prompt's length
for all of its tokens, and each later token's own position plus one. The engine gives every token exactly that.
"""

from collections import defaultdict
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_paged.models.inspection import is_stock, names_in
from hf_paged.models.mixins import stock_class
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Step, current_step


class LengthScaling(NamedTuple):
    threshold: int  # Up to this length the frequencies are the original ones.
    is_gradual: bool  # Whether they go on changing past it.

    def regime(self, length: int) -> int:
        """A length that stands for all those with the same frequencies, or 0 for the original ones."""
        return 0 if length <= self.threshold else length if self.is_gradual else self.threshold + 1


def is_rotary(module: nn.Module) -> bool:
    return "rope_type" in vars(module)


def length_scaling(module: Any) -> LengthScaling | None:
    """Of a rotary module, which may hold one type of RoPE for each type of layer."""
    types = module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}
    found = []
    for layer_type, rope_type in types.items():
        if "dynamic" in rope_type:
            found.append(LengthScaling(module.original_max_seq_len, True))
        elif rope_type == "longrope":
            parameters = module.config.rope_parameters
            found.append(
                LengthScaling(parameters.get(layer_type, parameters)["original_max_position_embeddings"], False)
            )
    return combined(found)


def combined(scalings: list[LengthScaling]) -> LengthScaling | None:
    if len(set(scalings)) > 1:
        return LengthScaling(min(scaling.threshold for scaling in scalings), True)
    return scalings[0] if scalings else None


def has_original_form(module: Any) -> bool:
    """Whether a rotary module is an ordinary one up to its threshold: only transformers' decorator knows of lengths."""
    is_plain = is_stock(module) and isinstance(module.rope_type, str) and "original_inv_freq" in module._buffers
    return is_plain and {"rope_type", "config"}.isdisjoint(names_in(stock_class(module).forward))


def restarts_past_threshold(model: Any) -> bool:
    """Phi-3 throws its cache away when a text outgrows the threshold, and computes all its tokens again."""
    methods = (vars(cls).get("prepare_inputs_for_generation") for cls in type(model).__mro__)
    return any("original_max_position_embeddings" in names_in(method) for method in methods if method)


def _original_form(module: Any) -> Any:
    """A copy that does not look at the positions on the host, so that a CUDA graph can hold it."""
    twin = copy(module)
    vars(twin)["rope_type"] = "default"
    # A forward over a long text leaves its length as a tensor, and reading that would wait for the card.
    longest = getattr(module, "max_seq_len_cached", 0)
    if module.rope_type == "longrope" or isinstance(longest, Tensor) or longest > module.original_max_seq_len:
        vars(twin)["_buffers"] = module._buffers | {"inv_freq": module.original_inv_freq}
    return twin


class Rotary(StandIn):
    def __init__(self, module: Any, keeps_unrounded: bool) -> None:
        super().__init__(module)
        self._scaling, self._keeps_unrounded = length_scaling(module), keeps_unrounded

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        step: Step = current_step.get()
        # The module rounds its result to the dtype of `x`. The fused layers can use it as it was before that.
        widens = self._keeps_unrounded and x.dtype.itemsize < 4
        like = x.new_empty(0, dtype=torch.float32) if widens else x
        if self._scaling and step.inputs.rope_lengths:
            result = self._by_regime(self._scaling, step, like, position_ids, args, kwargs)
        elif self._scaling:
            result = _original_form(self._module)(like, position_ids, *args, **kwargs)
        else:
            result = self._module(like, position_ids, *args, **kwargs)
        if not widens:
            return result
        rounded = result[0].to(x.dtype), result[1].to(x.dtype)
        step.rope(*rounded, exact=result)
        return rounded

    def _by_regime(
        self,
        scaling: LengthScaling,
        step: Step,
        x: Tensor,
        positions: Tensor,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        rows = defaultdict(list)
        for row, length in enumerate(step.inputs.rope_lengths):
            rows[scaling.regime(length)].append(row)
        # The module remembers the longest length that it has seen, so work on a copy, from the shortest length up.
        twin = copy(self._module)
        vars(twin)["_buffers"] = {name: buffer.clone() for name, buffer in twin._buffers.items()}
        last = torch.zeros_like(positions[..., :1])
        twin(x, last, *args, **kwargs)
        parts = []
        for length in sorted(rows):
            own = torch.cat((positions[..., rows[length]], last + max(0, length - 1)), dim=-1)
            parts.append(twin(x, own, *args, **kwargs))
        order = torch.tensor([row for length in sorted(rows) for row in rows[length]]).argsort()

        def joined(pieces: Any) -> Tensor:
            return torch.cat([piece[..., :-1, :] for piece in pieces], dim=-2)[..., order, :]

        return joined(parts) if isinstance(parts[0], Tensor) else tuple(map(joined, zip(*parts, strict=True)))
