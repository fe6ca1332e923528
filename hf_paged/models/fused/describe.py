"""From a decoder layer's modules to the `Layer` that the kernels run.

Each function raises LookupError, with the cause, for a module that it cannot describe. A description is only a
proposal: `runner.admission` compares it with the model's own forward before it serves anything.
"""

from collections.abc import Iterable
from functools import cache
from inspect import unwrap
from typing import Any

from torch import nn

from hf_paged.models.experts import as_expert_mlps
from hf_paged.models.fused import layouts
from hf_paged.models.inspection import global_of, is_stock, is_stock_function, names_in, readable
from hf_paged.models.lora.layers import LoraLayers
from hf_paged.models.mixins import stock_class
from hf_paged.models.parts import as_activation, as_norm, is_half_split_rope
from hf_paged.models.spec import AttentionCall, CacheLayer
from hf_paged.ops.operands import MLP, Adapters, Experts, Layer, Linear, Norm, SelfAttention, SublayerNorms


def describe_layer(layer: Any, attention: nn.Module, call: AttentionCall, cache: CacheLayer, lora: LoraLayers) -> Layer:
    children = _children(layer)
    own_mlp = next((x for x in layouts.MLPS if _names_of(x) <= children.keys()), None)
    names = children.keys() - _names_of(own_mlp or ())
    layout = _matching(layer, layouts.LAYERS, names)
    _check_code(layer, layouts.LAYER_WORDS)
    if children[layout.attention] is not attention:
        raise LookupError(f"{type(layer).__name__} calls attention from an unknown place")
    mlp: MLP | Experts
    if layout.mlp is None:
        mlp = _mlp_of(children, own_mlp or _matching(layer, layouts.MLPS, names), lora)
    else:
        part = children[layout.mlp]
        mlp = _describe_experts(part) if _children(part).keys() == {"gate", "experts"} else describe_mlp(part, lora)
    norms = []
    for before, after in zip(layout.norms_before, layout.norms_after or (None, None), strict=True):
        norm = as_norm(children[before])
        if _setting(layer, "do_layer_norm_before", True):
            norms.append(SublayerNorms(before=norm, after=as_norm(children[after]) if after else None))
        else:
            norms.append(SublayerNorms(after_sum=norm))
    described = _describe_attention(attention, call, cache, lora)
    return Layer(
        described,
        norms[0],
        mlp,
        norms[1],
        residual_scale=float(_setting(layer, "residual_multiplier", 1.0)),
        is_parallel=bool(_setting(layer, "use_parallel_residual", False)),
        all_reduce=_all_reduce_of(lora.within(layer)),
    )


def trunk_parts(model: Any) -> list[Any]:
    """The modules of a `TrunkLayout`, if the model does nothing but call those and its head."""
    trunk = model.base_model
    if set(_children(model).values()) != {trunk, model.get_output_embeddings()}:
        raise LookupError("the model has more than a trunk and a head")
    layout = _matching(trunk, layouts.TRUNKS, _children(trunk))
    _check_code(trunk, layouts.TRUNK_WORDS)
    _check_code(model, layouts.HEAD_WORDS)
    return [trunk._modules[name] for name in layout]


def uses_rope(attention: nn.Module) -> bool:
    return "apply_rotary_pos_emb" in names_in(stock_class(attention).forward) and _setting(attention, "use_rope", True)


def describe_mlp(module: nn.Module, lora: LoraLayers) -> MLP:
    children = _children(module)
    layout = _matching(module, layouts.MLPS, children.keys())
    _check_code(module, layouts.MLP_WORDS)
    return _mlp_of(children, layout, lora)


def _mlp_of(children: dict[str, Any], layout: layouts.MLPLayout, lora: LoraLayers) -> MLP:
    inputs = [lora.as_linear(children[name]) for name in layout.inputs]
    if layout.is_merged:
        inputs = [_half(inputs[0], 0), _half(inputs[0], 1)]
    gate = inputs[0] if len(inputs) == 2 else None
    down = lora.as_linear(children[layout.down])
    if down.weight.shape[1] != len(inputs[-1].weight):
        raise LookupError("its MLP splits the up projection in a way of its own")
    return MLP(gate, inputs[-1], down, as_activation(children[layout.activation]))


def _half(linear: Linear, index: int) -> Linear:
    """Of its output features."""
    weight, bias, adapters = linear
    halved = {name: tuple(x._replace(b=_half(x.b, index)) for x in terms) for name, terms in (adapters or {}).items()}
    rows = slice(index * len(weight) // 2, (index + 1) * len(weight) // 2)
    return Linear(weight[rows], None if bias is None else bias[rows], Adapters(halved) or None)


def attention_layout(attention: nn.Module) -> layouts.AttentionLayout:
    """Judges the module's own code, whatever its children are."""
    layout, forward = _matching(attention, layouts.ATTENTIONS, _children(attention)), stock_class(attention).forward
    _check_code(attention, layouts.ATTENTION_WORDS)
    if uses_rope(attention):
        rope, names = global_of(forward, "apply_rotary_pos_emb"), names_in(forward)
        if not (is_stock_function(rope) and is_half_split_rope(rope, global_of(forward, "rotate_half"))):
            raise LookupError("its RoPE function has been replaced, or pairs the features in another way")
        if any(names.index(norm) > names.index("apply_rotary_pos_emb") for norm in layout.norms):
            raise LookupError("it normalizes queries and keys after RoPE")
    return layout


def _describe_attention(attention: Any, call: AttentionCall, cache: CacheLayer, lora: LoraLayers) -> SelfAttention:
    children, layout = _children(attention), attention_layout(attention)
    norms: list[Norm] = [as_norm(children[name]) for name in layout.norms]
    if any(norm.weight is None or len(norm.weight) != cache.shape.key_dim for norm in norms):
        raise LookupError("it does not normalize queries and keys head by head")
    params = call.params._replace(scale=call.params.scale * attention.scaling) if layout.scales_query else call.params
    projections = tuple(lora.as_linear(children[name]) for name in layout.projections)
    return SelfAttention(
        projections, lora.as_linear(children[layout.output]), params, call.cache_layer, layout.interleaved, *norms
    )


def _describe_experts(block: Any) -> Experts:
    router, experts = block._modules["gate"], block._modules["experts"]
    _check_code(block, layouts.EXPERTS_WORDS)
    _check_code(router, layouts.ROUTER_WORDS)
    names, weight = names_in(stock_class(router).forward), readable(router._parameters.get("weight"))
    if weight is None or [name for name in names if name in ("softmax", "topk")] != ["softmax", "topk"]:
        raise LookupError(f"{type(router).__name__} does not take the best of a softmax")
    renormalize = "sum" in names and _setting(router, "norm_topk_prob", True)
    return Experts(Linear(weight, None), as_expert_mlps(experts), router.top_k, bool(renormalize))


def _all_reduce_of(modules: Iterable[Any]) -> Any:
    """In a shard of a layer, the two output projections each have a `join`, which sums over the shards."""
    joins = [module.join for module in modules if hasattr(type(module), "join")]
    if len(joins) not in (0, 2):
        raise LookupError("its shards are not joined once after attention and once after the MLP")
    return joins[0] if joins else None


def _children(module: nn.Module) -> dict[str, Any]:
    """Dropout is never live on the engine, so a stock one does not count."""
    return {
        name: child
        for name, child in module._modules.items()
        if child is not None and not (type(child) is nn.Dropout and is_stock(child))
    }


@cache
def _names_of(layout: tuple[Any, ...]) -> set[str]:
    return {name for x in layout for name in (x if isinstance(x, tuple) else (x,)) if isinstance(name, str)}


def _matching(module: nn.Module, known: Iterable[Any], children: Iterable[str]) -> Any:
    names = set(children)
    for layout in known:
        if _names_of(layout) == names:
            return layout
    raise LookupError(
        f"{type(module).__name__} has a layout that the fused path does not know ({', '.join(sorted(names))})"
    )


def _check_code(module: nn.Module, words: frozenset[str]) -> None:
    if not is_stock(module):
        raise LookupError(f"{type(module).__name__} has a forward that is not transformers' own")
    if unknown := _unknown_words(stock_class(module).forward, words, tuple(module._modules), tuple(_children(module))):
        raise LookupError(f"{type(module).__name__} uses `{min(unknown)}` in a way that the fused path does not know")


@cache
def _unknown_words(forward: Any, words: frozenset[str], parts: tuple[str, ...], live: tuple[str, ...]) -> list[str]:
    names = set(names_in(forward))
    numbers = [str(x) for x in unwrap(forward).__code__.co_consts if isinstance(x, float) and x not in (0, 1)]
    return [*names - words - set(parts), *set(live) - names, *numbers]


def _setting(module: nn.Module, name: str, default: Any) -> Any:
    return getattr(module, name) if name in names_in(stock_class(module).forward) else default
