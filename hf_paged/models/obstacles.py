"""Changes to a model, of any family, that the paged forward would pass over."""

import sys
from typing import Any

from torch import Tensor, nn

from hf_paged.models.fused.family import Family
from hf_paged.models.inspection import has_stock_code, is_stock_function
from hf_paged.models.mixins import stock_class


def find_obstacle(family: Family, modules: list[nn.Module]) -> str | None:
    return (
        _model_obstacle(family)
        or next(filter(None, map(_module_obstacle, modules)), None)
        or _attention_obstacle(family)
    )


def _model_obstacle(family: Family) -> str | None:
    model = family.model
    if hasattr(vars(model).get("forward"), "_torchdynamo_orig_callable") or model._compiled_call_impl:
        return "the model's forward is compiled"
    if not (
        has_stock_code(model, f"{family.prefix}ForCausalLM") and has_stock_code(model.model, f"{family.prefix}Model")
    ):
        return "the model's class has its own forward"
    if family.shard:
        if replaced := family.shard.find_replaced(family):
            return f"a sharded layer has been wrapped, resized or replaced ({type(replaced).__name__})"
        return None
    if not isinstance(table := getattr(family.embedding, "weight", None), Tensor):
        return "the input embedding has no `weight`"
    if getattr(model.lm_head, "out_features", len(table)) != len(table):
        return "the head and the embedding differ in their vocabulary"
    return None


def _attention_obstacle(family: Family) -> str | None:
    config = family.model.config
    source = sys.modules[stock_class(family.layers[0].self_attn).__module__]
    functions = (
        source.ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation, source.eager_attention_forward),
        getattr(source, "apply_rotary_pos_emb", None),
    )
    if not all(function is None or is_stock_function(function) for function in functions):
        return "the attention or RoPE function has been replaced"
    if not getattr(config, "is_causal", True):
        return "attention is not causal"
    widths = family.num_heads * family.head_dim, family.num_kv_heads * family.head_dim
    for index, layer in enumerate(family.layers):
        attention = layer.self_attn
        if layer._forward_pre_hooks_with_kwargs or attention._forward_pre_hooks_with_kwargs:
            return f"a pre-hook of layer {index} takes keyword arguments, and might change the mask or the positions"
        parts = zip((attention.q_proj, attention.k_proj), widths, strict=True)
        if not family.shard and any(getattr(part, "out_features", width) != width for part, width in parts):
            return f"layer {index} has other heads than the config says"
    return None


def _module_obstacle(module: Any) -> str | None:
    if module.training and isinstance(module, nn.Dropout) and module.p:
        return "dropout is live; call model.eval()"
    for hook in module._forward_pre_hooks.values():
        if {"adapter_names", "alora_offsets"} & getattr(hook, "keywords", {}).keys():
            return "adapter_names and aLoRA choose an adapter for each row of a padded batch"
    for tensor in module._parameters.values():
        if type(tensor).__name__ == "DTensor":
            return "the weights are sharded as DTensors"
    if "_is_fsdp_managed_module" in vars(module) or hasattr(module._parameters.get("weight"), "ds_id"):
        return "FSDP or DeepSpeed ZeRO-3 gathers the weights, so all ranks must step together"
    return None
