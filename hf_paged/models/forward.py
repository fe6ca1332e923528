"""One path through a model: its own forward on packed tokens, with our kernels standing in where they can."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.models.attention import PAGED, StepCache
from hf_paged.models.caller import ModelCaller
from hf_paged.models.delta_rule import GatedDeltaRule
from hf_paged.models.experts import GroupedExperts
from hf_paged.models.fused.attention import RotaryAttention
from hf_paged.models.fused.describe import describe_mlp
from hf_paged.models.fused.stack import DeferredLayer, FusedLayer, stack_stand_ins
from hf_paged.models.fused.trunk import FusedTrunk
from hf_paged.models.inspection import has_global_hooks, hook_ids, is_stock
from hf_paged.models.lora.stand_in import AdaptedLinear, DroppingLinear
from hf_paged.models.mixers import Mixer
from hf_paged.models.model_input import ModelInput, ModelOutput
from hf_paged.models.parts import as_linear, as_norm
from hf_paged.models.rope import Rotary, is_rotary, length_scaling
from hf_paged.models.spec import ModelSpec
from hf_paged.models.stand_in import Kernel, QuantizedEmbedding
from hf_paged.models.step import Step
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import KVBlocks


class PackedForward:
    """`fused` layers run from their descriptions, and all others by their own code. `watched` modules have hooks on
    or inside them, so they are called as they are."""

    def __init__(
        self, caller: ModelCaller, spec: ModelSpec, ops: Ops, fused: Sequence[FusedLayer], watched: set[nn.Module],
        *, uses_kernels: bool, is_probe: bool = False,
    ) -> None:  # fmt: skip
        self._caller, self._spec, self._ops = caller, spec, ops
        self._watched, self._uses_kernels, self._has_fused = watched, uses_kernels, bool(fused)
        self._attentions = {caller.modules[call.module_name] for call in spec.calls}
        self._has_rope_hook = has_global_hooks() or any(map(is_rotary, watched))
        self._head = caller.model.get_output_embeddings()
        self._stand_ins: dict[Any, Any] = {
            module: AdaptedLinear(module, linear, ops, uses_kernels, is_head=module is self._head)
            for module, linear in caller.lora.linears.items()
        }
        stand_ins = self._stand_ins
        for run in _consecutive(fused):
            stack = ops.layer_stack([layer.description for layer in run])
            stand_ins |= stack_stand_ins(run, stack)
        self.is_unobserved = True  # Whether nothing but stock code and our kernels runs outside the layers.
        self._visit(caller.model, is_in_layer=False)
        stand_ins |= caller.adapters()  # After the visit, so that the modules inside them get kernels too.
        self._trunk = None
        if fused and self.is_unobserved:
            with suppress(LookupError):
                self._trunk = FusedTrunk(caller.model, fused, stack)
        self._owns_logits = self.is_unobserved and self._head in stand_ins
        self._redirects = caller.probe_redirects(PAGED, stand_ins) if is_probe else caller.redirects(PAGED, stand_ins)
        self._is_spread = {layer.device for layer in spec.layers + spec.states} != {caller.device}

    def __call__(self, cache: KVBlocks, states: list[Tensor], inputs: ModelInput) -> ModelOutput:
        step = self._step(cache, states, inputs)
        if self._trunk and not inputs.embeddings:
            logits, output = self._trunk.logits(step, self._trunk(step)), None
        else:
            logits, output = self._run_own_code(step)
        # A hook may have kept the tensor that it saw.
        logits = logits[: inputs.num_logits].to(torch.float32, copy=not self._owns_logits).contiguous()
        return ModelOutput(logits, output.hidden_states if output and inputs.wants_hidden_states else ())

    def begin(self, cache: KVBlocks, inputs: ModelInput) -> Tensor:
        """The part of a padded step that a graph holds. Where the head can be run apart, it is left to `finish`: it
        then skips the padding, and the graph neither copies nor keeps the logits."""
        step = self._step(cache, [], inputs)
        return self._trunk(step) if self._trunk else self._run_own_code(step)[0]

    def finish(self, cache: KVBlocks, inputs: ModelInput, rows: Tensor, num_wanted: int) -> Tensor:
        """The first `num_wanted` logits, from what `begin` gave."""
        if self._trunk:
            rows = self._trunk.logits(self._step(cache, [], inputs), rows[: num_wanted or 1])
        return (rows if len(rows) == num_wanted else rows[:num_wanted]).float().contiguous()

    def _step(self, cache: KVBlocks, states: list[Tensor], inputs: ModelInput) -> Step:
        return Step(
            **vars(self._redirects), ops=self._ops, cache=cache, states=states, inputs=inputs, spec=self._spec,
            adapters=inputs.adapter_batch(), is_unobserved=self.is_unobserved,
        )  # fmt: skip

    def _run_own_code(self, step: Step) -> tuple[Tensor, Any]:
        rows = step.inputs.head_rows
        positions = step.inputs.positions.long()
        if rows is not None:  # Only an index on the host suits a head that lies on another device.
            rows = rows.long().cpu() if self._is_spread else rows.long()
        arguments = self._arguments(step.inputs)
        logits, output = self._caller.call(step, arguments, positions[None], StepCache(positions), rows)
        if (step.num_calls_done, step.num_mixer_calls_done) != (len(self._spec.calls), len(self._spec.mixer_calls)):
            raise RuntimeError("a hook or wrapper has kept a layer from running; unpatch the model")
        return logits[0], output

    def _arguments(self, inputs: ModelInput) -> dict[str, Any]:
        arguments: dict[str, Any] = {"output_hidden_states": True} if inputs.wants_hidden_states else {}
        token_ids = inputs.token_ids[None].long()
        if not inputs.embeddings:
            return arguments | {"input_ids": token_ids}
        embeddings = self._caller.embedding(token_ids)
        for first_row, given in inputs.embeddings:
            embeddings[0, first_row : first_row + len(given)] = given
        return arguments | {"inputs_embeds": embeddings}

    def _visit(self, module: nn.Module, is_in_layer: bool) -> None:
        """Give the module a stand-in if there is one for it, and otherwise its parts."""
        if module in self._caller.lora.linears:
            return
        if not is_in_layer and (hook_ids(module) or has_global_hooks() or not is_stock(module)):
            self.is_unobserved = False
        if is_rotary(module):
            keeps_unrounded = self._has_fused and is_stock(module) and module not in self._watched
            if keeps_unrounded or length_scaling(module):
                self._stand_ins[module] = Rotary(module, keeps_unrounded)
                return
        if module in self._caller.mixers:
            self._stand_ins[module] = self._mixer_for(module)
        elif self._uses_kernels and module not in self._watched and (kernel := self._kernel_for(module)):
            self._stand_ins[module] = kernel
            return
        elif self._uses_kernels and module in self._attentions and not self._has_rope_hook:
            with suppress(LookupError):
                self._stand_ins[module] = RotaryAttention(module)
        for child in module._modules.values():
            if child is not None and not isinstance(self._stand_ins.get(child), DeferredLayer):
                self._visit(child, is_in_layer or isinstance(module, nn.ModuleList))

    def _mixer_for(self, module: nn.Module) -> Any:
        if self._uses_kernels and not has_global_hooks():
            with suppress(LookupError):
                return GatedDeltaRule(module)
        return Mixer(module)

    def _kernel_for(self, module: Any) -> Any:
        ops = self._ops
        with suppress(LookupError):
            if self._caller.lora.is_lora_linear(module):
                return DroppingLinear(module, ops, is_head=module is self._head)
            if "is_transposed" in vars(module):
                return GroupedExperts(module, ops)
            if isinstance(module, nn.Embedding):
                return QuantizedEmbedding(module)
            if "Norm" in type(module).__name__:
                norm = as_norm(module)
                weight = self._caller.embedding.weight if norm.weight is None else norm.weight
                return Kernel(module, ops.bind_norm(norm), weight.dtype)
            if not module._modules:
                linear = as_linear(module)
                # The head's result stays in float32, so that near ties are not rounded into ties.
                multiply = ops.bind_logits(linear) if module is self._head else ops.bind_linear(linear)
                return Kernel(module, _joined(multiply, module), linear.weight.dtype)
            mlp = describe_mlp(module, self._caller.lora)
            if any(linear and linear.adapters for linear in (mlp.gate, mlp.up, mlp.down)):
                return None
            joining = next((part for part in module.children() if hasattr(type(part), "join")), None)
            return Kernel(module, _joined(ops.bind_mlp(mlp), joining), mlp.up.weight.dtype)
        return None


def _consecutive(layers: Sequence[FusedLayer]) -> list[list[FusedLayer]]:
    runs: list[list[FusedLayer]] = []
    for layer in layers:
        if not (runs and layer.previous is runs[-1][-1].module):
            runs.append([])
        runs[-1].append(layer)
    return runs


def _joined(kernel: Any, module: Any) -> Any:
    """A shard of a linear layer has a `join`, which combines its result with the other shards'."""
    return (lambda hidden: module.join(kernel(hidden))) if hasattr(type(module), "join") else kernel
