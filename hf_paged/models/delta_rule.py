"""The gated delta rule of Qwen3.5 and Qwen3-Next on packed tokens, with the states updated where they lie."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_paged.models.inspection import hook_ids, is_stock, readable
from hf_paged.models.mixins import stock_class
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Step, current_step
from hf_paged.ops.operands import StateBatch

_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")


class GatedDeltaRule(StandIn):
    """Raises LookupError for a module that must run its own code. Its projections and its norm are still called."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        owner = stock_class(module).forward.__qualname__.removesuffix(".forward")
        if owner not in _CLASSES or module.activation != "silu" or type(module.conv1d) is not nn.Conv1d:
            raise LookupError("it is another kind of mixer")
        if any(hook_ids(part) or not is_stock(part) for part in (module, module.conv1d)):
            raise LookupError("it has hooks")
        weight = readable(module.conv1d.weight)
        assert weight is not None
        self._taps = weight[:, 0].T  # [kernel size, channels]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        step: Step = current_step.get()
        module, hidden = self._module, hidden_states
        states = {attribute: step.states[index] for _, attribute, _, index in step.next_mixer_call().states}
        batch, windows = _indices(step, len(self._taps), hidden.device)
        if "in_proj_qkvz" in module._modules:
            *heads, gate, beta, decay = module.fix_query_key_value_ordering(
                module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
            )
            mixed = torch.cat([part.flatten(2) for part in heads], dim=2)
        else:
            parts = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
            mixed, gate, beta, decay = (part(hidden) for part in parts)
        mixed = self._convolve(mixed[0], states["conv_states"], batch, windows)
        query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=1)
        log_decay = -module.A_log.float().exp() * functional.softplus(decay[0].float() + module.dt_bias)
        output = step.ops.gated_delta_rule(
            query.unflatten(1, (-1, module.head_k_dim)),
            key.unflatten(1, (-1, module.head_k_dim)),
            value.unflatten(1, (-1, module.head_v_dim)),
            log_decay,
            beta[0].float().sigmoid(),
            states["recurrent_states"],
            batch,
        )
        normed = module.norm(output.reshape(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
        return module.out_proj(normed.reshape(1, hidden.shape[1], -1))

    def _convolve(self, inputs: Tensor, states: Tensor, batch: StateBatch, windows: Tensor) -> Tensor:
        """A sequence's state is its latest inputs. Only this class reads it, so it lies by token, not by channel."""
        states = states.view(len(states), len(self._taps), -1)
        rows = torch.cat((states.index_select(0, batch.slots).flatten(0, 1).to(inputs.dtype), inputs))
        latest = rows.index_select(0, windows[batch.query_starts[1:] - 1].flatten())
        states.index_copy_(0, batch.slots.long(), latest.view(-1, *states.shape[1:]).to(states.dtype))
        columns = [*(rows.index_select(0, column) for column in windows.T[:-1]), inputs]
        taps, bias = self._taps.float().contiguous(), self._module.conv1d.bias
        total = columns[0] * taps[0] if bias is None else torch.addcmul(bias.float(), columns[0], taps[0])
        for column, tap in zip(columns[1:], taps[1:], strict=True):
            total.addcmul_(column, tap)
        return functional.silu(total, inplace=True).to(inputs.dtype)


def _indices(step: Step, kernel_size: int, device: torch.device) -> tuple[StateBatch, Tensor]:
    """The step's states, and for each token its window of rows. The rows are all the states' inputs, then the new."""
    if (key := (_indices, kernel_size, device)) not in step.memo:
        first_new, windows = len(step.inputs.state_slots) * kernel_size, []
        for index, (start, end) in enumerate(pairwise(step.query_starts)):
            rows = [
                *range(index * kernel_size + 1, (index + 1) * kernel_size),
                *range(first_new + start, first_new + end),
            ]
            windows += [rows[token : token + kernel_size] for token in range(end - start)]
        slots = torch.tensor(step.inputs.state_slots, dtype=torch.int32, device=device)
        step.memo[key] = StateBatch(step.batch_on(device).query_starts, slots), torch.tensor(windows, device=device)
    return step.memo[key]
