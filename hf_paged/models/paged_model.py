"""A model as it stands when a call begins."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.lazy import lazy_property
from hf_paged.models.caller import ModelCaller
from hf_paged.models.errors import Unsupported
from hf_paged.models.experts import most_grouped_tokens
from hf_paged.models.fingerprint import Fingerprint
from hf_paged.models.forward import PackedForward
from hf_paged.models.fused.describe import describe_layer, uses_rope
from hf_paged.models.fused.stack import FusedLayer
from hf_paged.models.graph_key import graph_key
from hf_paged.models.inspection import has_global_hooks, hook_ids, is_library_code, is_stock
from hf_paged.models.lora.layers import LoraLayers
from hf_paged.models.obstacles import check_for_obstacles
from hf_paged.models.rope import combined, has_original_form, is_rotary, length_scaling, restarts_past_threshold
from hf_paged.models.spec import CacheLayout, ModelSpec
from hf_paged.models.structure import structure_of
from hf_paged.models.tracing import trace
from hf_paged.ops.interface import Ops
from hf_paged.quantization.foreign import expand_compressed, torchao_weight
from hf_paged.quantization.modules import Quantized

_MAX_KNOWN_STRUCTURES = 16
# Of the hidden states of a step in a graph. A larger step takes a card longer than its launches take the host, so a
# graph would add only padding, and scratch memory that an idle engine keeps.
_MAX_GRAPH_FEATURES = 1 << 22


@dataclass(eq=False)
class Findings:
    """What probes have shown about one structure of a model."""

    spec: ModelSpec | str  # Or why the engine cannot serve it.
    mismatches: dict[str, str | None] = field(default_factory=dict)  # For each path that was checked: why it failed.


class PagedModel:
    """Raises `Unsupported` if the engine cannot serve the model. `runner.admission` then gives it its `forward`.

    It remembers the caller's autocast too, since another thread may run the steps.
    """

    forward: PackedForward
    fused: list[FusedLayer]
    ops: Ops

    def __init__(self, module: Any, known: dict[Any, Findings], is_frozen: bool = False) -> None:
        self.module = module
        expand_compressed(module)  # Its hook would not fire in the probes.
        self.lora = LoraLayers(module)
        named = self.lora.modules
        self._modules = list(named.values())
        check_for_obstacles(module, [x for x in self._modules if x not in self.lora.live_dropouts])
        self.caller = ModelCaller(module, self.lora)
        self.device = self.caller.device
        self._device_kinds = sorted({self.device.type, module.device.type} - {"meta"})
        self.autocast, self.needs_inference_mode, self._is_training = self._callers_modes()
        # Autocast to the weights' own dtype, as trainers use it, changes no product.
        self.uses_kernels = all(dtype == self.caller.embedding.weight.dtype for dtype in self.autocast.values())
        self.findings = self._findings(known)
        if isinstance(self.findings.spec, str):
            raise Unsupported(self.findings.spec)
        self.spec = self.findings.spec
        self.caller.keeps_rows = self.spec.keeps_rows

        num_embeddings, self.embedding_width = self.caller.embedding.weight.shape
        if self.spec.num_logits > num_embeddings:
            raise Unsupported("the head has more tokens than the embedding; call resize_token_embeddings")
        shard = vars(module).get("_paged_shard")  # Set if this process holds only a slice of the weights.
        self.vocab_size: int = shard.vocab_size if shard else num_embeddings
        self.num_logits: int = shard.vocab_size if shard else self.spec.num_logits
        text_config = module.config.get_text_config(decoder=True)
        self.context_length: int | None = getattr(text_config, "max_position_embeddings", None)
        self.max_positions = _max_positions(self.context_length, named)
        scalings = {part: x for part in self._modules if is_rotary(part) and (x := length_scaling(part))}
        self.rope_scaling = combined(list(scalings.values()))
        # Up to this length a step's RoPE goes by the positions alone. None if it always does.
        lengths = (x.threshold if has_original_form(part) else 0 for part, x in scalings.items())
        self.plain_rope_length = min(lengths, default=None)
        self.restart_length = None  # A sequence that grows to this length computes all its tokens again.
        if self.rope_scaling and restarts_past_threshold(module):
            self.restart_length = module.config.original_max_position_embeddings + 1
        self.fingerprint = Fingerprint(module, self._modules + self.lora.parts, reads_values=not is_frozen)
        self.slow_layers: dict[str, list[int]] = {}  # By why they are not fused.

    def cache_layout(self, block_size: int) -> CacheLayout:
        return CacheLayout(self.spec.layers, self.spec.dtype, block_size, self.spec.window, self.spec.states)

    def describe_layers(self) -> list[FusedLayer]:
        """The layers whose structure the fused path knows, whether or not they have hooks."""
        named, names, described = self.caller.modules, [call.module_name for call in self.spec.calls], []
        for mixer in self.caller.mixers if self.spec.states else ():
            path = next(name for name, module in named.items() if module is mixer)
            self.slow_layers.setdefault("it is recurrent or convolutional", []).append(_layer_index(path))
        for call in self.spec.calls:
            path, index = call.module_name.rpartition(".")[0], _layer_index(call.module_name)
            cache, siblings = self.spec.layers[call.cache_layer], named.get(path.rpartition(".")[0])
            try:
                if not self.uses_kernels:
                    raise LookupError("autocast is on, with another dtype than the weights'")
                if not call.writes or cache.device != self.device:
                    raise LookupError("it shares another layer's keys, or lies on another device than the embedding")
                if not isinstance(siblings, nn.ModuleList) or names.count(call.module_name) > 1:
                    raise LookupError("it is not called once, from a list of layers")
                attention, layer = named[call.module_name], named[path]
                description = describe_layer(layer, attention, call, cache, self.lora)
                parts = self.lora.within(layer)
                dtypes = {x.dtype for part in parts for x in part._parameters.values() if x is not None}
                if any(dtype.is_floating_point and dtype != self.spec.dtype for dtype in dtypes):
                    raise LookupError("its weights have several dtypes")
                previous, is_last = siblings._modules.get(str(index - 1)), index == len(siblings) - 1
                # Someone's own loop over the layers may read or change the hidden states between them.
                if not all(is_stock(named[owner]) for owner in _owners(path)):
                    previous = None
                described.append(FusedLayer(layer, index, description, uses_rope(attention), previous, is_last))
            except LookupError as cause:
                self.slow_layers.setdefault(str(cause), []).append(index)
        return described

    def watched_modules(self) -> set[nn.Module]:
        """Those with a hook on them or inside them."""
        if has_global_hooks():
            return set(self._modules)
        hooked = {module for module in self._modules if hook_ids(module)}
        if any(map(is_rotary, hooked)):  # The kernels read half of the angles, and the hook may change the other half.
            hooked |= {self.caller.modules.get(call.module_name, self.module) for call in self.spec.calls}
        return {x for x in self._modules if not hooked.isdisjoint(self.lora.within(x))} if hooked else hooked

    def check_prompt(
        self, token_ids: list[int], embeddings: Tensor | None, max_new_tokens: int, min_new_tokens: int
    ) -> None:
        length = len(token_ids if embeddings is None else embeddings)
        if not length:
            raise ValueError("the prompt is empty (0 tokens); give at least 1, such as the tokenizer's BOS")
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise ValueError(
                    f"token id {token_id} is outside the vocabulary of {self.vocab_size} (0 to {self.vocab_size - 1}); "
                    "use the model's own tokenizer"
                )
        if embeddings is not None and embeddings.shape[1] != (width := self.embedding_width):
            raise ValueError(
                f"inputs_embeds has {embeddings.shape[1]} features, but the model's embeddings have {width}"
            )
        # The last token is never fed, so it takes no position.
        if (window := self.spec.stock_window) is not None and length + max_new_tokens - 1 > window:
            raise Unsupported(
                f"a sequence could outgrow the config's sliding window of {window} tokens, which stock's cache honours "
                "and this model's masks do not; ask for fewer tokens, or set config.sliding_window = None"
            )
        if (most := self.max_positions) is not None and length + min_new_tokens - 1 > most:
            raise ValueError(
                f"{length} prompt tokens and {min_new_tokens} new ones go past the model's {most} positions; "
                "shorten the prompt or lower max_new_tokens"
            )

    def has_callers_modes(self) -> bool:
        return self._callers_modes() == (self.autocast, self.needs_inference_mode, self._is_training)

    def modes(self) -> ExitStack:
        """The context in which to run steps, whatever the running thread has set."""
        stack = ExitStack()
        stack.enter_context(torch.no_grad())
        for kind in self._device_kinds:
            if kind in self.autocast or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, self.autocast.get(kind), enabled=kind in self.autocast))
        return stack

    @lazy_property
    def has_experts(self) -> bool:
        return any("expert" in name for name in self.caller.modules)

    @lazy_property
    def has_quantized_kernels(self) -> bool:
        """Whether a kernel may multiply quantized weights, for which it rounds the activations too."""
        modules = self._modules + self.lora.parts
        return any(isinstance(x, Quantized) or torchao_weight(x._parameters.get("weight")) is not None for x in modules)

    @lazy_property
    def runs_callers_code(self) -> bool:
        """Whether a hook or someone's own `forward` would see the tokens of a step."""
        return any(hook_ids(module) or not is_library_code(module) for module in self._modules)

    @lazy_property
    def unfused_forward(self) -> PackedForward:
        """For a step that must return every layer's hidden states, which a run of fused layers never has."""
        if not self.fused:
            return self.forward
        return PackedForward(self.caller, self.spec, self.ops, [], self.watched_modules(), uses_kernels=True)

    @lazy_property
    def buffers(self) -> list[Tensor]:
        """Held for the graphs that read them. A stock forward with dynamic RoPE replaces one, even during a call."""
        return [x for module in self._modules for x in module._buffers.values() if x is not None]

    @lazy_property
    def graph_key(self) -> tuple[Any, ...] | None:
        return graph_key(self)

    @lazy_property
    def batches_adapters(self) -> bool:
        """Whether a graph can hold a step whose rows name their adapters."""
        linears = self.lora.linears.values()
        return bool(linears) and all(map(self.ops.batches_adapters, linears))

    @lazy_property
    def max_graph_tokens(self) -> int:
        stacks = [x for x in self._modules if "is_transposed" in vars(x)] if self.uses_kernels else []
        return min([_MAX_GRAPH_FEATURES // self.embedding_width, *(most_grouped_tokens(x, self.ops) for x in stacks)])

    def _callers_modes(self) -> tuple[dict[str, torch.dtype], bool, bool]:
        autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in self._device_kinds if torch.is_autocast_enabled(kind)
        }
        return autocast, torch.is_inference_mode_enabled(), self.module.training

    def _findings(self, known: dict[Any, Findings]) -> Findings:
        structure = structure_of(self._modules), self.lora.structure, *self.autocast.items()
        if (findings := known.get(structure)) is None:
            try:
                with self.modes():
                    findings = Findings(trace(self.caller))
            except Unsupported as obstacle:
                findings = Findings(str(obstacle))
            if len(known) == _MAX_KNOWN_STRUCTURES:
                del known[next(iter(known))]
            known[structure] = findings
        return findings


def _owners(path: str) -> list[str]:
    """The names of the modules that hold this one, the model's own included."""
    return [".".join(path.split(".")[:depth]) for depth in range(path.count(".") + 1)]


def _layer_index(path: str) -> int:
    return next((int(part) for part in path.split(".") if part.isdigit()), 0)


def _max_positions(limit: int | None, modules: dict[str, nn.Module]) -> int | None:
    """The limit of a model that looks its positions up in a table. RoPE has none, and ALiBi only in MPT."""
    if fixed := next((x for x in modules.values() if "Wqkv" in x._modules and "max_seq_length" in vars(x)), None):
        return int(vars(fixed)["max_seq_length"])
    if not limit or any(hasattr(type(x), "make_weights") for x in modules.values()):  # XGLM's table grows.
        return None
    for path, module in modules.items():
        for name, table in chain(module._parameters.items(), module._buffers.items()):
            is_named = ("pos" in (whole := f"{path}.{name}") or "wpe" in whole) and "post" not in path
            if is_named and table is not None and table.dim() == 2 and limit <= len(table) <= limit + 2:
                return int(limit)
    return None
