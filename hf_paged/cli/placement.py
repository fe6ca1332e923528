"""Which cards a command loads its model on."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

_MOST_OF_A_CARD = 0.85  # The rest is for the cache and the activations.
_SHARE_OF_16_BITS = {"int8": 0.56, "int4": 0.38}


def choose_device_map(config: Any, dtype: str, quantize: str | None, trust_remote_code: bool = False) -> Any:
    """One card if the weights fit on it. A model that is spread has no CUDA graphs, and uses one card at a time."""
    if torch.cuda.device_count() == 1:
        return "auto"
    with torch.device("meta"):
        num_weights = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code).num_parameters()
    chosen = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
    weight_bytes = 2 * _SHARE_OF_16_BITS[quantize] if quantize else chosen.itemsize
    card = torch.cuda.current_device()
    return {"": card} if num_weights * weight_bytes <= _MOST_OF_A_CARD * torch.cuda.mem_get_info(card)[0] else "auto"
