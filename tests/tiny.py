"""Tiny random models, and stock's answers for each prompt alone."""

import copy
import random

import torch
import transformers

import hf_paged

VOCAB, PAD, EOS = 97, 0, 2
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 32}  # fmt: skip
SHAPES = {
    "llama-gqa": {},
    "llama-mha": {"num_key_value_heads": 4},
    "llama-mqa": {"num_key_value_heads": 1},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-head-dim": {"head_dim": 24},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-gelu": {"hidden_act": "gelu"},
    "llama-linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "llama-llama3-rope": {"rope_parameters": _LLAMA3 | {"rope_theta": 1e4}},
    "llama-yarn-rope": {"rope_parameters": _YARN | {"rope_theta": 1e4}},
    "mistral": {"sliding_window": 128},
    "qwen2": {},
    "opt": {},
    "opt-350m": {"word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "opt-bare": {"enable_bias": False, "layer_norm_elementwise_affine": False},
}


def stock_model(shape="llama-gqa", seed=0, **overrides):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "pad_token_id": PAD,
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }
    if shape.startswith("opt"):
        config = transformers.OPTConfig(**settings | {"ffn_dim": 48} | SHAPES[shape] | overrides)
    else:
        settings |= {"intermediate_size": 48, "num_key_value_heads": 2}
        kind = getattr(transformers, shape.split("-")[0].capitalize() + "Config")
        config = kind(**settings | copy.deepcopy(SHAPES[shape]) | overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        # Stock's initial weights are so small that attention would hardly matter, and its biases are zero.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name and name.endswith("weight") else 0.0, 0.25)
    return model


def model_pair(shape="llama-gqa", seed=0, **paged_config):
    """A stock model and a patched copy of it."""
    stock = stock_model(shape, seed)
    return stock, hf_paged.patch(copy.deepcopy(stock), hf_paged.PagedConfig(**paged_config))


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, VOCAB) for _ in range(length)] for length in lengths]


def left_padded(prompts, device="cpu"):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[PAD] * (width - len(p)) + p for p in prompts], device=device),
        "attention_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device),
    }


def stock_rows(stock, prompt, **settings):
    """The new tokens of each row that stock returns for this prompt alone, up to its EOS."""
    rows = stock.generate(**left_padded([prompt], stock.device), **settings)[:, len(prompt) :].tolist()
    return [until_eos(row, settings.get("eos_token_id", EOS)) for row in rows]


def until_eos(row, eos=EOS):
    eos_ids = eos if isinstance(eos, list) else [eos]
    return row[: next((place + 1 for place, token in enumerate(row) if token in eos_ids), len(row))]


def served(model, **arguments):
    """`model.generate`, checked to have run on the engine and to have given every block back."""
    before = model.engine.stats()
    outputs = model.generate(**arguments)
    after = model.engine.stats()
    assert after.fallbacks == before.fallbacks
    assert after.steps > before.steps
    assert after.blocks_used == 0
    return outputs


def assert_matches_stock(stock, paged, prompts, **settings):
    inputs = left_padded(prompts, paged.device)
    width = inputs["input_ids"].shape[1]
    rows = served(paged, **inputs, **settings)[:, width:].tolist()
    expected = [row for prompt in prompts for row in stock_rows(stock, prompt, **settings)]
    assert [until_eos(row, settings.get("eos_token_id", EOS)) for row in rows] == expected


def token_ids(results):
    return [output.token_ids for result in results for output in result.outputs]
