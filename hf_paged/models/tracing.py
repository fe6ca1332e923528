"""Finding out what a model needs of the cache, by watching one short forward."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicCache

from hf_paged.models.attention import StepCache, read_params
from hf_paged.models.caller import ModelCaller
from hf_paged.models.errors import Unsupported, summary
from hf_paged.models.inspection import is_stock
from hf_paged.models.spec import AttentionCall, CacheLayer, MixerCall, ModelSpec, StateSpec
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Redirects, current_step
from hf_paged.ops.operands import AttentionParams
from hf_paged.ops.out_of_memory import is_out_of_memory
from hf_paged.ops.selfcheck import HeadShape

_TRACING = "hf_paged_tracing"
_NUM_TOKENS = 3
_FARTHEST = 1 << 20  # The largest position at which a mask is examined.
# The attention function's tensor arguments that it honours, or that cannot change its result.
_KNOWN_TENSORS = ("s_aux", "alibi_slopes", "scaling", "position_ids", "cache_position")
_STOCK_ONLY = "this architecture runs on stock generate() only"


@dataclass
class _Trace(Redirects):
    names: dict[Any, str]
    # Each with its window and chunk, or None if those cannot describe it.
    masks: list[tuple[Tensor, tuple[int, int] | None]] = field(default_factory=list)
    calls: list[AttentionCall] = field(default_factory=list)
    layers: list[CacheLayer] = field(default_factory=list)
    written: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each layer's keys and values.
    stock_slots: list[int | None] = field(default_factory=list)  # For each call, the layer of stock's cache it reads.
    updates: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # What stock's cache would have been given.
    latest_slot: int | None = None
    mixer_calls: list[MixerCall] = field(default_factory=list)
    states: list[StateSpec] = field(default_factory=list)


class _TracingCache(StepCache):
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        seen: _Trace = current_step.get()
        seen.latest_slot, seen.updates[layer_idx] = layer_idx, (key_states, value_states)
        return key_states, value_states

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Some masks look each position up in a table of this length."""
        return _FARTHEST + 1, 0


class _TracingMixer(StandIn):
    """Gives the module an empty cache of stock's, and notes what it leaves there."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        seen: _Trace = current_step.get()
        cache = _stock_cache(seen.model)

        def swapped(argument: Any) -> Any:
            return cache if isinstance(argument, Cache) else argument

        result = self._module(*map(swapped, args), **{name: swapped(x) for name, x in kwargs.items()})
        layers, states = {}, []
        for index, layer in enumerate(cache.layers):
            for attribute in ("conv_states", "recurrent_states"):
                tensors = getattr(layer, attribute, {})
                for key, tensor in tensors.items():
                    if tensor is not None:
                        layers[index], tensors[key] = layer, None
                        states.append((index, attribute, key, len(seen.states)))
                        seen.states.append(StateSpec(tuple(tensor.shape[1:]), tensor.dtype, tensor.device))
        seen.mixer_calls.append(MixerCall(layers, tuple(states)))
        return result


def trace(caller: ModelCaller) -> ModelSpec:
    """Raises `Unsupported` if the model does anything that the engine's attention cannot."""
    try:
        seen, logits = _traced_forward(caller, {})
    except Unsupported:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if any(name.endswith(".indexer") for name in caller.modules):
            raise Unsupported(f"its sparse attention keeps an index in a cache of its own; {_STOCK_ONLY}") from error
        raise Unsupported(f"the model's code fails on the engine's cache ({summary(error)}); {_STOCK_ONLY}") from error
    if not (seen.calls or seen.states):
        raise Unsupported(f"the model does not call transformers' attention interface; {_STOCK_ONLY}")
    return ModelSpec(
        tuple(seen.calls),
        tuple(seen.layers),
        # Under autocast the values have its dtype, while RoPE widens the keys.
        seen.written[0][1].dtype if seen.written else caller.embedding.weight.dtype,
        logits.shape[-1],
        _stock_window(seen),
        _stock_layers(seen),
        tuple(seen.mixer_calls),
        tuple(seen.states),
        caller.keeps_rows and (is_stock(caller.model) or _keeps_rows(caller, logits)),
    )


def _traced_forward(caller: ModelCaller, arguments: dict[str, Any]) -> tuple[_Trace, Tensor]:
    redirects = caller.probe_redirects(_TRACING, caller.adapters() | {x: _TracingMixer(x) for x in caller.mixers})
    names = {module: name for name, module in caller.modules.items()}
    names |= {twin: names[module] for module, twin in redirects.stand_ins.items() if isinstance(twin, nn.Module)}
    seen = _Trace(**vars(redirects), names=names)
    positions = torch.arange(_NUM_TOKENS, device=caller.device)
    tokens = torch.tensor([caller.probe_tokens(_NUM_TOKENS)], device=caller.device)
    logits, _ = caller.call(seen, arguments | {"input_ids": tokens}, positions[None], _TracingCache(positions), None)
    return seen, logits


def _keeps_rows(caller: ModelCaller, logits: Tensor) -> bool:
    """Someone's own forward may take only a number there, or count on the logits of every token."""
    rows = torch.arange(_NUM_TOKENS - 1, device="cpu")
    try:
        _, kept = _traced_forward(caller, {"logits_to_keep": rows})
    except (TypeError, ValueError, RuntimeError, IndexError, AssertionError):
        return False
    # The head may round differently for another number of rows.
    tolerance = 0.05 * float(logits.nan_to_num(0, 0, 0).float().std())
    return kept.shape[1] == len(rows) and torch.allclose(kept, logits[:, rows], rtol=0.05, atol=tolerance)


def _record_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    seen: _Trace = current_step.get()
    spans: list[tuple[int, int] | None] = [(0, 0)]
    if attention_mask is not None:
        spans = [span for mask, span in seen.masks if mask.is_set_to(attention_mask)]
    if not spans:
        raise Unsupported(f"{type(module).__name__} builds a mask of its own; {_STOCK_ONLY}")
    if spans[0] is None:
        raise Unsupported(f"the model's mask is not causal with a plain window or chunks; {_STOCK_ONLY}")
    # Eager attention, with which admission compares, goes by the mask alone. The others also read this flag.
    if vars(module).get("is_causal") is False and vars(seen.model)["config"]._attn_implementation != "eager":
        raise Unsupported("attention is not causal; the engine serves causal models only")
    if unknown := [name for name, x in options.items() if isinstance(x, Tensor) and name not in _KNOWN_TENSORS]:
        raise Unsupported(f"{type(module).__name__} passes `{unknown[0]}` to attention; {_STOCK_ONLY}")
    if any(x.dim() != 4 or (x.shape[0], x.shape[2]) != (1, _NUM_TOKENS) for x in (query, key, value)):
        raise Unsupported(f"{type(module).__name__} attends to more than the sequence's tokens; {_STOCK_ONLY}")
    shape = HeadShape(query.shape[1], key.shape[1], key.shape[3], value.shape[3])
    layer = next((n for n, (k, v) in enumerate(seen.written) if k is key and v is value), len(seen.layers))
    if writes := layer == len(seen.layers):
        seen.layers.append(CacheLayer(shape, key.device))
        seen.written.append((key, value))
    # An adapter passes `own_window` for a window that the model's mask does not show.
    span = (options["own_window"], 0) if options.get("own_window") else spans[0]
    params = read_params(query, options, *span)._replace(sinks=None, alibi_slopes=None)
    seen.calls.append(AttentionCall(seen.names.get(module, ""), layer, writes, params))
    seen.stock_slots.append(seen.latest_slot)
    seen.latest_slot = None
    return value.repeat_interleave(shape.num_heads // shape.num_kv_heads, dim=1).transpose(1, 2).contiguous(), None


def _record_mask(mask_function: Any, dtype: torch.dtype, device: Any = None, local_size: int = 0, **_: Any) -> Tensor:
    """A window may be far longer than any probe, so it is read from the rule by which stock would build the mask."""
    edges = [2**power for power in range(21)] + [local_size * multiple for multiple in range(4)]
    places = torch.tensor(
        sorted({min(max(0, edge + shift), _FARTHEST) for edge in edges for shift in (-1, 0, 1)}), device=device
    )
    queries, keys = places[:, None], places[None, :]
    visible = mask_function(torch.zeros_like(queries), torch.zeros_like(queries), queries, keys).cpu()

    def describes(span: tuple[int, int]) -> bool:
        firsts = torch.tensor(list(map(AttentionParams(1.0, *span).first_visible, places.tolist())), device="cpu")
        return torch.equal(visible, (keys <= queries).cpu() & (keys.cpu() >= firsts[:, None]))

    # An odd mask is no obstacle until a layer uses it. Qwen2-MoE builds one with a window of 0, and leaves it unused.
    mask = torch.zeros((1, 1, _NUM_TOKENS, _NUM_TOKENS), dtype=dtype, device=device)
    current_step.get().masks.append((mask, next(filter(describes, ((0, 0), (local_size, 0), (0, local_size))), None)))
    return mask


AttentionInterface.register(_TRACING, _record_attention)
AttentionMaskInterface.register(_TRACING, _record_mask)


def _stock_cache(model: Any) -> Any:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def _stock_layers(seen: _Trace) -> tuple[int, ...] | None:
    slots = [slot for call, slot in zip(seen.calls, seen.stock_slots, strict=True) if call.writes and slot is not None]
    if seen.states or not len(slots) == len(seen.updates) == len(seen.layers):
        return None
    pairs = (zip(seen.updates[slot], own, strict=True) for slot, own in zip(slots, seen.written, strict=True))
    return tuple(slots) if all(torch.equal(*pair) for both in pairs for pair in both) else None


def _stock_window(seen: _Trace) -> int | None:
    """Stock's cache takes its window from the config, even for a model whose masks have none."""
    layers = _stock_cache(seen.model).layers
    short = []
    for call, slot in zip(seen.calls, seen.stock_slots, strict=True):
        kept = getattr(layers[slot], "sliding_window", None) if slot is not None and slot < len(layers) else None
        if kept and not 0 < (call.params.window or call.params.chunk) <= kept:
            short.append(kept)
    return min(short, default=None)
