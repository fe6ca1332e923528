"""Random LoRA adapters for the byte model."""

import peft
import torch

from hf_paged.cli.adapter_flag import load_adapters, read_adapters
from tests.server.byte_model import byte_model


def save_adapters(folder, *names, **overrides):
    """Returns the value of `--lora-adapters`, and for each name the stock model with that adapter."""
    stocks = {}
    for seed, name in enumerate(names):
        base = byte_model(**overrides)
        torch.manual_seed(seed)
        targets = "all-linear" if seed else ["q_proj", "v_proj"]
        config = peft.LoraConfig(r=4 + seed, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
        stocks[name] = peft.get_peft_model(base, config).eval()
        stocks[name].save_pretrained(folder / str(seed))
    return ",".join(f"{name}={folder / str(seed)}" for seed, name in enumerate(names)), stocks


def with_adapters(model, flag):
    """Loads them as the command does, and returns the server's setting."""
    adapters = read_adapters(flag)
    load_adapters(model, adapters, None)
    return {"lora_adapters": {adapter.name: adapter.peft_name for adapter in adapters}}
