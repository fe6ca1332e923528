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


_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 2,
               "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16}  # fmt: skip
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16,
             "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 3.0, 5.0, 8.0]}  # fmt: skip
# One model of each kind, named by its type. All layers of the first table's are fused.
FUSED_KINDS = {
    "mistral-window": {"sliding_window": 6},
    "mixtral": {"num_local_experts": 4},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": False},
    "gemma2": _ALTERNATING | {"head_dim": 8, "attn_logit_softcapping": 1.0, "tie_word_embeddings": False},
    "gemma3_text": _ALTERNATING | {"head_dim": 8, "tie_word_embeddings": False},
    "phi3": {},
    "granite": {"embedding_multiplier": 1.7, "residual_multiplier": 0.6, "attention_multiplier": 0.3,
                "logits_scaling": 0.7},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "llama-dynamic-rope": {"max_position_embeddings": 16,
                           "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
    "phi3-longrope": {"original_max_position_embeddings": 16, "rope_parameters": _LONGROPE},
}  # fmt: skip
GENERAL_KINDS = {
    "olmo2": {},
    "cohere": {},
    "gpt_oss": _ALTERNATING | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},  # Sinks.
    "qwen2_moe": _ALTERNATING | _EXPERTS | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "qwen2_moe-no-window": _EXPERTS | {"shared_expert_intermediate_size": 16},  # It builds a mask that no layer uses.
    "llama4_text": {"attention_chunk_size": 6, "floor_scale": 4, "no_rope_layers": [1, 0], "head_dim": 8,
                    "intermediate_size_mlp": 32, "num_local_experts": 2},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8,
                    "qk_nope_head_dim": 8, "v_head_dim": 8},  # Keys wider than values.
    # Shared keys, and another shape in each layer.
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": _ALTERNATING["layer_types"] * 2, "sliding_window": 6,
                    "num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 16, "tie_word_embeddings": False,
                    "vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
}  # fmt: skip
HYBRID_KINDS = {
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_next": _DELTA_RULE | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1], "head_dim": 8},
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
}
KINDS = FUSED_KINDS | GENERAL_KINDS | HYBRID_KINDS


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
    settings |= {"ffn_dim": 48} if shape.startswith("opt") else {"intermediate_size": 48, "num_key_value_heads": 2}
    settings |= copy.deepcopy((SHAPES | KINDS)[shape]) | overrides
    config = transformers.AutoConfig.for_model(shape.split("-")[0], **settings)
    # Stock's SDPA leaves out soft caps and sinks.
    attention = {"attn_implementation": "eager"} if shape in KINDS else {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, **attention).eval()
        # Stock's initial weights are so small that attention would hardly matter, and its biases are zero.
        for name, parameter in model.named_parameters():
            is_scale = ("norm" in name or ".ln_" in name) and name.endswith("weight")
            parameter.normal_(1.0 if is_scale else 0.0, 0.25)
    if shape == "phi3-longrope" and transformers.__version__.startswith("5.17."):
        model.generation_config.use_cache = False  # That version loses the whole text when it drops its cache.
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
    if "dynamic" in str(getattr(stock.config, "rope_parameters", "")):
        stock = copy.deepcopy(stock)  # It would remember the longest text that it has seen.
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
