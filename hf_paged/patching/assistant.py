"""Whether the engine can run a call's `assistant_model`, and with which settings."""

from numbers import Real
from typing import Any

from transformers import PreTrainedModel

from hf_paged.distributed.shard import shard_of
from hf_paged.engine.engine import Engine
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.models.errors import Unsupported
from hf_paged.runner.assistant import Assistant

_DEFAULTS = {"num_assistant_tokens": 20, "assistant_confidence_threshold": 0.4}  # Stock's.
# These ask for drafts that read the model's insides, or for other tokens than its own.
_STOCK_ONLY = ("speculation_type", "assistant_ensemble_weight")


def find_assistant(engine: Engine, target: ModelSnapshot, config: Any, arguments: dict[str, Any]) -> Assistant | None:
    """Raises `Unsupported` if stock must take the call."""
    module = arguments.get("assistant_model")
    if module is None or config.num_beams > 1 or config.prompt_lookup_num_tokens is not None:
        return None  # Stock does not use it either.
    if arguments.get("assistant_tokenizer") is not None:
        raise Unsupported("the assistant_model has another tokenizer; use one with the model's own")
    for name in _STOCK_ONLY:
        if getattr(config, name, None) is not None:
            raise Unsupported(f"with {name}, an assistant_model needs stock's decoding loop; leave it out")
    module = module.get_base_model() if hasattr(type(module), "get_base_model") else module
    if not isinstance(module, PreTrainedModel) or module.config.is_encoder_decoder or shard_of(module):
        raise Unsupported("the assistant_model is not a whole decoder-only model; load it with AutoModelForCausalLM")
    try:
        snapshot = engine.snapshot_of_assistant(module)
    except Unsupported as obstacle:
        raise Unsupported(f"in the assistant_model, {obstacle}") from None
    if target.limits.has_states or snapshot.limits.has_states:
        raise Unsupported("a recurrent state cannot forget an assistant_model's wrong guess; leave it out")
    model = snapshot.model
    if model.num_logits != target.model.num_logits or model.vocab_size < target.model.vocab_size:
        raise Unsupported("the assistant_model has another vocabulary; use one with the model's own")
    num_tokens, threshold = (_setting(name, module.generation_config, config) for name in _DEFAULTS)
    return Assistant(model, snapshot.runner, snapshot.limits, int(num_tokens), threshold)


def _setting(name: str, own: Any, of_call: Any) -> float:
    """Stock reads only the assistant's own config. The call's has the default unless the caller gave another."""
    values = (getattr(of_call, name, None), getattr(own, name, None))
    value = next((value for value in values if value not in (None, _DEFAULTS[name])), _DEFAULTS[name])
    if not (isinstance(value, Real) and 0 <= float(value) < float("inf")):
        raise ValueError(f"`{name}` must be a number that is not negative, not {value!r}")
    return float(value)
