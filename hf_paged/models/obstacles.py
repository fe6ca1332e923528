"""Changes to a model that no path can honour, and that the numerical check would miss or could not survive."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from hf_paged.models.adapters import check_adapter
from hf_paged.models.errors import Unsupported
from hf_paged.models.inspection import is_stock_function, pre_hooks


def check_for_obstacles(model: Any, modules: list[nn.Module]) -> None:
    if hasattr(vars(model).get("forward"), "_torchdynamo_orig_callable"):
        raise Unsupported("the model's forward is compiled; leave out torch.compile")
    if not isinstance(getattr(model.get_input_embeddings(), "weight", None), Tensor):
        raise Unsupported("the input embedding has no `weight`; use an nn.Embedding, or a subclass of it")
    config = model.config.get_text_config(decoder=True)
    if not getattr(config, "is_causal", True):
        raise Unsupported("attention is not causal; the engine serves causal models only")
    if (function := AttentionInterface().get(config._attn_implementation)) and not is_stock_function(function):
        raise Unsupported("the attention function has been replaced; load the model with attn_implementation='sdpa'")
    if any(getattr(x, "alora_invocation_tokens", None) for x in vars(model).get("peft_config", {}).values()):
        raise Unsupported("an aLoRA adapter applies to only some of a row's tokens; use plain LoRA")
    for module in modules:
        _check_module(module)
        check_adapter(module)
    if shard := vars(model).get("_paged_shard"):
        shard.check_whole(model)


def _check_module(module: Any) -> None:
    own = vars(module)
    if module.training and _is_random(module):
        raise Unsupported("dropout is live; call model.eval(), or set disable_dropout=True in TRL's config")
    if (own.get("_compiled_call_impl") or "_orig_mod" in module._modules) and _holds_attention(module):
        raise Unsupported("a layer is compiled; leave out torch.compile")
    hooks = pre_hooks(module) if module._forward_pre_hooks else {}
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks.values()):
        raise Unsupported("adapter_names is for another kind of adapter than LoRA, or an unknown PEFT; use set_adapter")
    if (
        any(key in module._forward_pre_hooks_with_kwargs for key in hooks)
        and not hasattr(module, "get_input_embeddings")
        and _holds_attention(module)
    ):
        raise Unsupported(
            "a pre-hook on a layer takes keyword arguments, and might change the mask or the positions; register it "
            "without with_kwargs"
        )
    for tensor in module._parameters.values():
        if type(tensor).__name__ == "DTensor":
            raise Unsupported("the weights are sharded as DTensors; use tp_size in place of tp_plan")
    if "_is_fsdp_managed_module" in own or hasattr(module._parameters.get("weight"), "ds_id"):
        raise Unsupported("FSDP or DeepSpeed ZeRO-3 gathers the weights layer by layer; generate from a whole copy")


def _is_random(module: Any) -> bool:
    """Whether it would draw random numbers in train mode."""
    if isinstance(module, nn.Dropout):
        return bool(module.p)
    rates = (value for name, value in vars(module).items() if "drop" in name or "jitter" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _holds_attention(module: nn.Module) -> bool:
    return any(type(part).__name__.endswith("Attention") for part in module.modules())
