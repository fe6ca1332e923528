"""A model as it stands when a call begins, and its packed forward."""

from array import array
from contextlib import ExitStack
from hashlib import sha256
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.lazy import lazy_property
from hf_paged.models import family_of
from hf_paged.models.inspection import is_plain, plain_linear
from hf_paged.models.model_input import ModelInput
from hf_paged.models.obstacles import find_obstacle
from hf_paged.models.spec import CacheLayout
from hf_paged.models.step import PagedStep, PlainModules
from hf_paged.ops.interface import DTYPES, KVBlocks, LayerStack, LayerWeights, Ops

_ADAPTER_STATE = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")


class Unsupported(ValueError):
    """The engine cannot honour a call as stock would. `generate()` then falls back."""


class PagedModel:
    """Remembers the caller's autocast too, since another thread may run the steps."""

    def __init__(self, module: Any) -> None:
        family = family_of(module)
        assert family
        self.module, self.family = module, family
        self._modules = list(family.model.modules())
        if obstacle := family.patch_layers() or family.unsupported() or find_obstacle(family, self._modules):
            raise Unsupported(obstacle)
        self.device = _execution_device(family.embedding)
        self.vocab_size: int = family.shard.widths.vocabulary if family.shard else family.embedding.weight.shape[0]
        self.embedding_width: int = family.embedding.weight.shape[1]
        self._layer_devices = tuple(_execution_device(layer.self_attn.k_proj, layer) for layer in family.layers)
        self._device_kinds = sorted({device.type for device in self._layer_devices})
        self.autocast, self.needs_inference_mode, self._is_training = self._callers_modes()
        self._plain = PlainModules(
            linears={module: linear for module in self._modules if (linear := plain_linear(module))},
            norms={module: norm for module in self._modules if (norm := family.plain_norm(module))},
            gated_mlps=frozenset(filter(family.is_plain_gated_mlp, self._modules)),
        )
        self._skips_trunk = is_plain(family.model, f"{family.prefix}ForCausalLM") and family.has_plain_trunk()
        # A hook that takes keyword arguments expects those that stock's trunk passes.
        self._skips_trunk &= not any(
            x._forward_hooks_with_kwargs for layer in family.layers for x in (layer, layer.self_attn)
        )
        self._adapter_layers = [
            x for x in self._modules if hasattr(type(x), "merged_adapters") or "merged_adapters" in vars(x)
        ]
        self._stacks: dict[Ops, LayerStack | None] = {}

    def cache_layout(self, block_size: int) -> CacheLayout:
        family = self.family
        # A quantized layer's weights say nothing about its activations.
        dtypes = getattr(family.layers[0].self_attn.k_proj, "weight", None), family.embedding.weight
        dtype = next((x.dtype for x in dtypes if isinstance(x, Tensor) and x.dtype in DTYPES), dtypes[1].dtype)
        dtype = self.autocast.get(self._layer_devices[0].type, dtype)
        own = family.shard.partition if family.shard else family
        return CacheLayout(self._layer_devices, dtype, own.num_heads, own.num_kv_heads, family.head_dim, block_size)

    def check_prompt(self, token_ids: list[int], embeddings: Tensor | None, max_new_tokens: int) -> None:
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
        num_positions = length + max_new_tokens - 1  # The last token is never fed.
        if (window := self.family.window) is not None and num_positions > window:
            raise Unsupported(f"a sequence could outgrow the model's sliding window of {window} tokens")
        if (most := self.family.max_positions) is not None and num_positions > most:
            raise ValueError(
                f"{length} prompt tokens and {max_new_tokens} new ones go past the model's {most} positions; "
                "shorten the prompt or lower max_new_tokens"
            )

    def has_callers_modes(self) -> bool:
        return self._callers_modes() == (self.autocast, self.needs_inference_mode, self._is_training)

    def _callers_modes(self) -> tuple[dict[str, torch.dtype], bool, bool]:
        autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in self._device_kinds if torch.is_autocast_enabled(kind)
        }
        return autocast, torch.is_inference_mode_enabled(), self.family.model.training

    def fingerprint(self) -> bytes:
        """Changes with the adapter in use, and with most changes to the weights. A stream asks after every token."""
        modules = self._modules
        # accelerate's hooks move offloaded weights in and out all the time.
        settled = () if any("_hf_hook" in module.__dict__ for module in modules) else modules
        weights = [x for module in settled for x in module._parameters.values() if type(x) is nn.Parameter]
        numbers = array("Q", map(Tensor.data_ptr, weights))
        numbers.extend([0 if tensor.is_inference() else tensor._version for tensor in weights])
        for module in modules:
            if module._forward_hooks or module._forward_pre_hooks:
                numbers.extend([*module._forward_hooks, *module._forward_pre_hooks])
        adapters = [getattr(module, name, None) for module in self._adapter_layers for name in _ADAPTER_STATE]
        return sha256(numbers.tobytes() + repr(adapters).encode()).digest()

    @lazy_property
    def graph_key(self) -> tuple[Any, ...] | None:
        """All that a recording of `hidden_states` depends on besides its inputs, or None if it cannot be recorded."""
        layers = self._layer_weights
        if layers is None or not all(is_plain(module, type(module).__name__) for module in self._outer_leaves()):
            return None
        tensors = chain(self.family.model.parameters(), self.family.model.buffers())
        scalars = [(layer.scale, layer.norm_first) for layer in layers], [x.eps for x in self._plain.norms.values()]
        return [(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors], scalars

    def modes(self) -> ExitStack:
        """The context in which to run steps, whatever the running thread has set."""
        stack = ExitStack()
        stack.enter_context(torch.no_grad())
        for kind in self._device_kinds:
            if kind in self.autocast or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, self.autocast.get(kind), enabled=kind in self.autocast))
        return stack

    def logits(self, ops: Ops, cache: KVBlocks, inputs: ModelInput) -> Tensor:
        """Run the step, and return float32 `[len(inputs.logit_rows), vocabulary]`."""
        if self._skips_trunk:
            return self.head(ops, cache, inputs, self.hidden_states(ops, cache, inputs))
        if inputs.embeddings:
            tokens = {"inputs_embeds": self._embed(inputs)}
        else:
            tokens = {"input_ids": inputs.token_ids[None].long()}
        step = PagedStep(ops, cache, inputs.batch, self._plain)
        outputs = self.family.model(
            **tokens,
            position_ids=inputs.positions[None].long(),
            # transformers takes a four-dimensional mask as it is, and so builds none.
            attention_mask=torch.ones((1, 1, 1, 1), dtype=torch.bool, device=self.device),
            logits_to_keep=inputs.logit_rows.tolist(),  # A tensor would lie on the first card, not the last.
            use_cache=False,
            return_dict=True,
            paged_step=step,
        )
        if step.num_layers_done != len(self.family.layers):
            raise RuntimeError("a wrapper or hook on the model drops the argument `paged_step`; pass it on, or unpatch")
        return outputs.logits[0].to(torch.float32, copy=True)

    def hidden_states(self, ops: Ops, cache: KVBlocks, inputs: ModelInput) -> Tensor:
        """The last layer's output at the rows that need logits."""
        step = PagedStep(ops, cache, inputs.batch, self._plain)
        hidden = self.family.enter(step, self._embed(inputs), inputs.positions)
        if ops not in self._stacks:
            layers = None if self.family.shard else self._layer_weights  # A stack cannot stop to sum over the ranks.
            self._stacks[ops] = ops.layer_stack(layers, self.family.head_dim) if layers else None
        stack = self._stacks[ops]
        if stack and hidden.dtype == cache.layers[0].dtype and not ops.torch_multiplies_faster(hidden):
            return stack(hidden[0], cache, inputs.batch, step.rope, inputs.logit_rows)
        for layer in self.family.layers:
            hidden = nn.Module.__call__(layer, hidden, paged_step=step)  # Past gradient checkpointing.
        return hidden[0].index_select(0, inputs.logit_rows.to(hidden.device))

    def head(self, ops: Ops, cache: KVBlocks, inputs: ModelInput, hidden: Tensor) -> Tensor:
        if not len(hidden):
            return hidden.new_empty((0, self.vocab_size), dtype=torch.float32)
        step = PagedStep(ops, cache, inputs.batch, self._plain)
        return step.logits(self.family.model.lm_head, self.family.leave(step, hidden[None]))

    def _embed(self, inputs: ModelInput) -> Tensor:
        embeddings = self.family.embedding(inputs.token_ids[None])
        for first_row, given in inputs.embeddings:
            embeddings[0, first_row : first_row + len(given)] = given
        return embeddings

    @lazy_property
    def _layer_weights(self) -> tuple[LayerWeights, ...] | None:
        """The layers' weights, if nothing but stock code would run between the first layer and the last."""
        family, prefix = self.family, self.family.prefix
        if self.autocast or not self._skips_trunk or set(self._layer_devices) != {self.device}:
            return None
        if not all(
            is_plain(x, f"{prefix}DecoderLayer") and is_plain(x.self_attn, f"{prefix}Attention") for x in family.layers
        ):
            return None
        try:
            layers = tuple(family.layer_weights(layer, self._plain) for layer in family.layers)
        except KeyError:
            return None
        parts = (part for layer in layers for part in vars(layer).values() if isinstance(part, tuple))
        return layers if len({x.dtype for part in parts for x in part if isinstance(x, Tensor)}) == 1 else None

    def _outer_leaves(self) -> list[nn.Module]:
        inside_layers = {module for layer in self.family.layers for module in layer.modules()}
        return [module for module in self._modules if not module._modules and module not in inside_layers]


def _execution_device(*candidates: nn.Module) -> torch.device:
    """That of the first with any tensors: a quantized module may hide its own."""
    module, device = next((x, tensor.device) for x in candidates for tensor in chain(x.parameters(), x.buffers()))
    if device.type == "meta":  # Offloaded by accelerate, or never loaded.
        hooks = [vars(part)["_hf_hook"] for part in module.modules() if "_hf_hook" in vars(part)]
        places = [hook.execution_device for hook in hooks if getattr(hook, "execution_device", None) is not None]
        if not places:
            raise Unsupported("the model's weights are on the meta device")
        device = torch.empty(0, device=places[0]).device
    return device
