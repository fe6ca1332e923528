"""The general path: what a model's own code calls for attention and for its cache during a step."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache, PreTrainedConfig

from hf_paged.models.step import Step, current_step
from hf_paged.ops.operands import AttentionParams

# transformers builds no mask for a name that has no mask function. `tracing` has read the masks' windows beforehand.
PAGED = "hf_paged"
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def paged_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Takes `[1, heads, tokens, features]`, and returns `[1, tokens, heads, features]`, as transformers' own do."""
    step: Step = current_step.get()
    if attention_mask is not None or step.num_calls_done == len(step.spec.calls):
        raise RuntimeError("a hook or wrapper has changed the mask, or calls attention again; unpatch the model")
    call = step.spec.calls[step.num_calls_done]
    step.num_calls_done += 1
    blocks, dtype = step.cache.layers[call.cache_layer], step.cache.dtype_of(call.cache_layer)
    batch, queries = step.batch_on(blocks.device), _by_token(query, dtype)
    if call.writes:
        keys, values = _by_token(key, dtype), _by_token(value, dtype)
        step.ops.write_kv(queries, keys, values, step.cache, call.cache_layer, batch, None)
    params = read_params(query, options, call.params.window, call.params.chunk)
    return step.ops.attention(queries, step.cache, call.cache_layer, batch, params)[None].to(value.dtype), None


AttentionInterface.register(PAGED, paged_attention)


def read_params(query: Tensor, options: dict[str, Any], window: int, chunk: int) -> AttentionParams:
    """From the keyword arguments of transformers' attention functions. Only our own adapters pass `alibi_slopes`."""
    scale, sinks = options.get("scaling"), options.get("s_aux")
    return AttentionParams(
        query.shape[-1] ** -0.5 if scale is None else float(scale),
        window,
        chunk,
        float(options.get("softcap") or 0),
        None if sinks is None else sinks.detach().float().flatten().contiguous(),
        options.get("alibi_slopes"),
    )


def _by_token(heads: Tensor, dtype: torch.dtype) -> Tensor:
    tokens = heads[0].transpose(0, 1)
    return tokens if tokens.dtype is dtype else tokens.to(dtype)


class StepCache(Cache):
    """What the model gets as its cache. It stores nothing, since the attention function writes the blocks.

    It has no layers, so a model that keeps anything else in its cache, outside of a mixer,
    fails on it, and is not admitted.
    """

    def __init__(self, positions: Tensor) -> None:
        super().__init__(layers=[])
        self._positions = positions

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int | None = None) -> int | Tensor:
        """A trunk asks in order to count positions, which it has been given anyway. A layer that asks, as Llama 4's
        do, adds the answer to `arange(num_tokens)`. So it gets the offsets that make this each token's position."""
        if layer_idx is None:
            return 0
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0


def with_attention(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    """A copy that names another attention function. Other threads and models may be using the config itself."""
    twin = copy(config)
    for field, part in vars(config).items():
        if isinstance(part, PreTrainedConfig):
            vars(twin)[field] = with_attention(part, name)
    vars(twin)["_attn_implementation_internal"] = name
    return twin
