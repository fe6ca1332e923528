"""The private parts of transformers that this package leans on. Any release may rename them, so `patch` checks them.

A test holds this list to our source: a private name that is used anywhere in the package must be here, unless only
the loading and saving of quantized models use it.
"""

from collections.abc import Callable
from importlib import import_module
from inspect import Parameter, signature
from typing import Any

import transformers

_LOOP = "input_ids logits_processor stopping_criteria generation_config *"
# The methods of GenerationMixin that we call or override. Each has the parameters that we pass by position, and after
# the star those that we pass or read by name.
METHODS = {
    "_sample": f"{_LOOP} synced_gpus streamer",
    "_beam_search": f"{_LOOP} synced_gpus",
    "_assisted_decoding": f"{_LOOP} synced_gpus streamer inputs_tensor assistant_model tokenizer",
    "_get_deprecated_gen_repo": "",
    "_get_logits_processor": "* generation_config input_ids_seq_length encoder_input_ids logits_processor device",
    "_get_stopping_criteria": "generation_config stopping_criteria * tokenizer",
    "_prepare_generation_config": "generation_config",
    "_prepare_special_tokens": "generation_config kwargs_has_attention_mask * device",
    "_prepare_generated_length": (
        "generation_config has_default_max_length has_default_min_length model_input_name input_ids_length "
        "inputs_tensor"
    ),
    "_validate_generated_length": "generation_config input_ids_length * has_default_max_length",
    "_prepare_cache_for_generation": "generation_config model_kwargs",
}


def _prepared_config(model: Any) -> Any:
    config = transformers.GenerationConfig(pad_token_id=0, eos_token_id=1)
    transformers.GenerationMixin._prepare_special_tokens(model, config, True, device="cpu")
    return config


def _callers_cache(model: Any) -> Any:
    cache, config = transformers.DynamicCache(), transformers.GenerationConfig()
    arguments = dict.fromkeys(("cache", "past_key_values", "cache_params"), cache)
    transformers.GenerationMixin._prepare_cache_for_generation(model, config, arguments, None, 1, 1)
    return cache


def _model(model: Any) -> Any:
    return model


def _model_config(model: Any) -> Any:
    return transformers.PreTrainedConfig(attn_implementation="eager")


def _prefix_constraint(model: Any) -> Any:
    return transformers.PrefixConstrainedLogitsProcessor(print, 1)


def _experts_module(model: Any) -> Any:
    return import_module("transformers.integrations.moe")


def _experts_class(model: Any) -> Any:
    return _experts_module(model).use_experts_implementation(type("Experts", (), {"forward": lambda self: None}))


# Most of these exist only once transformers has set them. So each comes with a way to make an object that must have it.
ATTRIBUTES: dict[Callable[[Any], Any], tuple[str, ...]] = {
    _prepared_config: ("_pad_token_tensor", "_eos_token_tensor"),
    _callers_cache: ("_is_user_defined",),
    _model_config: ("_attn_implementation", "_attn_implementation_internal", "_experts_implementation"),
    _model: ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    _prefix_constraint: ("_prefix_allowed_tokens_fn", "_num_beams"),
    _experts_module: ("_default_apply_gate",),
    _experts_class: ("_apply_gate",),
}


def find_incompatibility(model: Any) -> str | None:
    """The cause and the remedy, if this transformers lacks any of them."""
    missing = [gap for name, parameters in METHODS.items() for gap in _missing_from_method(name, parameters)]
    # The objects are made by those methods, so a gap there would show a second time under a wrong name.
    missing = missing or [gap for make, names in ATTRIBUTES.items() for gap in _missing_from(make, names, model)]
    if not missing:
        return None
    return (
        f"transformers {transformers.__version__} has renamed or removed {', '.join(missing)}, which hf_paged needs; "
        "upgrade hf-paged, or install an earlier transformers"
    )


def _missing_from_method(name: str, parameters: str) -> list[str]:
    if not callable(method := getattr(transformers.GenerationMixin, name, None)):
        return [f"`{name}`"]
    found = signature(method).parameters
    if any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in found.values()):
        return []  # Another library's wrapper, which hides the names.
    by_position, _, by_name = (part.split() for part in parameters.partition("*"))
    order = list(found)[1:]
    missing = [wanted for place, wanted in enumerate(by_position) if order[place : place + 1] != [wanted]]
    missing += [wanted for wanted in by_name if wanted not in found]
    return [f"the parameter `{wanted}` of `{name}`" for wanted in missing]


def _missing_from(make: Callable[[Any], Any], names: tuple[str, ...], model: Any) -> list[str]:
    try:
        holder = make(model)
    except Exception:  # Whatever has changed, the names cannot be relied on.
        holder = None
    return [f"`{name}`" for name in names if not hasattr(holder, name)]
