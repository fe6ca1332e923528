"""A LoRA layer inside a model's own code: our kernels, and each row's own adapter."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from hf_paged.lazy import lazy_property
from hf_paged.models.lora.describe import describe_lora, dropout_rate
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Step, current_step
from hf_paged.ops.interface import Ops
from hf_paged.ops.low_rank import add_adapters
from hf_paged.ops.operands import AdapterBatch, Linear


class AdaptedLinear(StandIn):
    """It never calls the layer itself, which knows only the active adapter."""

    def __init__(self, module: Any, linear: Linear, ops: Ops, uses_kernels: bool, is_head: bool) -> None:
        super().__init__(module)
        self._linear, self._ops, self._uses_kernels, self._is_head = linear, ops, uses_kernels, is_head
        self._bound: dict[int, Callable[[Tensor], Tensor]] = {}

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, hidden.shape[-1])
        is_suited = self._uses_kernels and hidden.dtype is self._linear.weight.dtype
        output = self._plain_product(rows) if is_suited else self._module.base_layer(rows)
        if self._linear.adapters:
            batch = self._adapters_of(len(rows))
            if self._is_batched():
                self._ops.add_adapters((output,), rows, (self._linear,), batch)
            else:
                add_adapters(self._multiply, output, rows, self._linear, batch)
        return output.view(*hidden.shape[:-1], output.shape[1])

    def _is_batched(self) -> bool:
        return self._ops.batches_adapters(self._linear)

    # Kernels are bound at their first use, since the stand-ins inside fused layers seldom have one.

    @lazy_property
    def _plain_product(self) -> Callable[[Tensor], Tensor]:
        return (self._ops.bind_logits if self._is_head else self._ops.bind_linear)(self._linear)

    def _multiply(self, hidden: Tensor, factor: Linear) -> Tensor:
        if id(factor) not in self._bound:
            self._bound[id(factor)] = self._ops.bind_linear(factor)
        return self._bound[id(factor)](hidden)

    def _adapters_of(self, num_rows: int) -> AdapterBatch:
        step: Step = current_step.get()
        batch, inputs = step.adapters, step.inputs
        if batch.choices is None or num_rows == len(batch.choices):
            return batch
        if not self._is_head:
            raise RuntimeError("a LoRA layer gets only some of the tokens, so their adapters are unknown")
        return batch.at((inputs.logit_rows if inputs.head_rows is None else inputs.head_rows)[:num_rows])


class DroppingLinear(AdaptedLinear):
    """One whose dropout is live, as it is when a trainer samples. Raises LookupError unless it is plain otherwise."""

    def __init__(self, module: Any, ops: Ops, is_head: bool) -> None:
        linear = describe_lora(module, ignores_dropout=True)
        super().__init__(module, linear, ops, uses_kernels=True, is_head=is_head)
        named = ((name, terms) for name, terms in (linear.adapters or {}).items() if name is not None)
        self._rates = {id(terms[0].a): dropout_rate(module.lora_dropout[name]) for name, terms in named}

    def _is_batched(self) -> bool:
        return False

    def _multiply(self, hidden: Tensor, factor: Linear) -> Tensor:
        if (rate := self._rates.get(id(factor))) and not current_step.get().is_probe:
            hidden = functional.dropout(hidden, rate)
        return super()._multiply(hidden, factor)
