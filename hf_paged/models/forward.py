"""One path through a model: its own forward on packed tokens, with our kernels standing in where they can."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.models.attention import PAGED, StepCache
from hf_paged.models.caller import ModelCaller
from hf_paged.models.experts import GroupedExperts
from hf_paged.models.fused.describe import describe_mlp
from hf_paged.models.fused.stack import FusedLayer, stack_stand_ins
from hf_paged.models.inspection import has_global_hooks, hook_ids, is_stock
from hf_paged.models.model_input import ModelInput
from hf_paged.models.parts import as_linear, as_norm
from hf_paged.models.rope import Rotary, is_rotary, length_scaling
from hf_paged.models.spec import ModelSpec
from hf_paged.models.stand_in import Kernel
from hf_paged.models.step import Step
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import KVBlocks, Linear


class PackedForward:
    """`fused` layers run from their descriptions, and all others by their own code. `watched` modules have hooks on
    or inside them, so they are called as they are."""

    def __init__(
        self, caller: ModelCaller, spec: ModelSpec, ops: Ops, fused: Sequence[FusedLayer], watched: set[nn.Module],
        *, uses_kernels: bool, is_probe: bool = False,
    ) -> None:  # fmt: skip
        self._caller, self._spec, self._ops = caller, spec, ops
        stand_ins = caller.adapters()
        for _, members in groupby(enumerate(fused), key=lambda pair: pair[1].call_index - pair[0]):
            run = [layer for _, layer in members]
            stand_ins |= stack_stand_ins(ops, run, is_last=run[-1].call_index == len(spec.calls) - 1)
        self._head = caller.model.get_output_embeddings()
        self._dtype = caller.embedding.weight.dtype
        # Whether nothing but stock code and our kernels runs outside the layers.
        self.is_unobserved = True
        self._visit(caller.model, stand_ins, watched, uses_kernels, bool(fused))
        self._owns_logits = self.is_unobserved and self._head in stand_ins
        self._redirects = caller.probe_redirects(PAGED, stand_ins) if is_probe else caller.redirects(PAGED, stand_ins)
        self._is_spread = {layer.device for layer in spec.layers} != {caller.device}

    def __call__(self, cache: KVBlocks, inputs: ModelInput) -> Tensor:
        """Float32 `[inputs.num_logits, vocabulary]`, which the caller may overwrite."""
        rows = None
        if inputs.num_logits < inputs.num_tokens:  # Not every model takes an empty list of rows.
            rows = inputs.logit_rows if inputs.num_logits else inputs.logit_rows.new_zeros(1)
        step = Step(
            **vars(self._redirects), ops=self._ops, cache=cache, inputs=inputs, calls=self._spec.calls,
            wanted_rows=rows if self.is_unobserved else None,
        )  # fmt: skip
        positions = inputs.positions.long()
        if rows is not None:  # Only an index on the host suits a head that lies on another device.
            rows = rows.long().cpu() if self._is_spread else rows.long()
        logits = self._caller.call(step, self._tokens(inputs), positions[None], StepCache(positions), rows)
        if step.num_calls_done != len(step.calls):
            raise RuntimeError("a hook or wrapper has kept a layer from running; unpatch the model")
        # A hook may have kept the tensor that it saw.
        return logits[0, : inputs.num_logits].to(torch.float32, copy=not self._owns_logits).contiguous()

    def _tokens(self, inputs: ModelInput) -> dict[str, Tensor]:
        token_ids = inputs.token_ids[None].long()
        if not inputs.embeddings:
            return {"input_ids": token_ids}
        embeddings = self._caller.embedding(token_ids)
        for first_row, given in inputs.embeddings:
            embeddings[0, first_row : first_row + len(given)] = given
        return {"inputs_embeds": embeddings}

    def _visit(
        self, module: nn.Module, stand_ins: dict[Any, Any], watched: set[nn.Module], uses_kernels: bool, has_fused: bool,
        is_in_layer: bool = False,
    ) -> None:  # fmt: skip
        if not is_in_layer and (hook_ids(module) or has_global_hooks() or not is_stock(module)):
            self.is_unobserved = False
        if is_rotary(module):
            keeps_unrounded = has_fused and is_stock(module) and module not in watched
            if keeps_unrounded or length_scaling(module):
                stand_ins[module] = Rotary(module, keeps_unrounded)
        elif uses_kernels and module not in watched and (kernel := self._kernel_for(module)):
            stand_ins[module] = kernel
        else:
            for child in module._modules.values():
                if child is not None and child not in stand_ins:
                    is_layer = is_in_layer or isinstance(module, nn.ModuleList)
                    self._visit(child, stand_ins, watched, uses_kernels, has_fused, is_layer)

    def _kernel_for(self, module: Any) -> Any:
        ops = self._ops
        with suppress(LookupError):
            if "is_transposed" in vars(module):
                return GroupedExperts(module, ops)
            if "Norm" in type(module).__name__:
                norm = as_norm(module)
                return Kernel(module, ops.bind_norm(norm), self._dtype if norm.weight is None else norm.weight.dtype)
            if not module._modules:
                linear = as_linear(module)
                multiply = partial(_logits, ops, linear) if module is self._head else ops.bind_linear(linear)
                return Kernel(module, _joined(multiply, module), linear.weight.dtype)
            mlp = describe_mlp(module)
            joining = next((part for part in module.children() if hasattr(type(part), "join")), None)
            return Kernel(module, _joined(ops.bind_mlp(mlp), joining), mlp.up.weight.dtype)
        return None


def _logits(ops: Ops, head: Linear, hidden: Tensor) -> Tensor:
    """In float32, so that near ties are not rounded into ties."""
    return ops.logits(hidden, head)


def _joined(kernel: Any, module: Any) -> Any:
    """A shard of a linear layer has a `join`, which combines its result with the other shards'."""
    return (lambda hidden: module.join(kernel(hidden))) if hasattr(type(module), "join") else kernel
