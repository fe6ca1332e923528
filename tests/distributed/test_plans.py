"""Models are split as their `tp_plan` says, or refused by name."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import distributed

import hf_paged
from tests.distributed.ranks import on_ranks, sharded
from tests.tiny import EOS, PAD, VOCAB, assert_matches_stock, left_padded, random_prompts, served

PROMPTS = random_prompts(5, 19)
SMALL = {
    "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "qwen3": {"attention_bias": True},  # A norm for each head.
    "gemma3_text": WINDOWS,  # Sandwich norms, and a scaled embedding that is tied to the head.
    "phi3": {},  # Merged projections.
    "phi": {},  # A bias in the head.
    "gpt_neox": {},  # Each head's query, key and value lie together, and the checkpoint names the head differently.
    "granite_swa": WINDOWS,  # Sinks.
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 12},  # Expert 10 sorts before expert 2 by name.
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 40},  # Transposed experts.
    "glm4_moe": ROUTED,  # Shared experts, and a buffer in the checkpoint.
    "deepseek_v2": ROUTED | LATENT | {"num_key_value_heads": 4},  # Latent attention.
}
FUSED = ("qwen3", "gemma3_text", "phi3", "gpt_neox", "mixtral", "qwen3_moe")


def small_config(model_type, **fields):
    return transformers.AutoConfig.for_model(model_type, **SMALL | KINDS.get(model_type, {}) | fields)


def save(folder, model_type):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(small_config(model_type))
        for name, tensor in model.state_dict().items():
            tensor.normal_(float("norm" in name and name.endswith("weight")), 0.25)
    model.save_pretrained(folder / model_type)
    return folder / model_type


def check_kinds(folders):
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    for folder in folders:
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        model = sharded(folder, block_size=4, max_batch_tokens=16)
        inputs = left_padded(PROMPTS[1:]) | settings
        expected = stock.generate(**inputs).logits
        torch.testing.assert_close(served(model, **inputs).logits, expected, atol=1e-4, rtol=0)
        assert_matches_stock(stock, model, PROMPTS, max_new_tokens=5, num_beams=2)
        assert model.config.num_attention_heads == SMALL["num_attention_heads"]
        if folder.name in FUSED:
            assert len(model._paged_client.snapshot(model).model.fused) == 2, folder.name
            model._paged_client.tp_group.calls.clear()
            served(model, **left_padded(PROMPTS[:1]), max_new_tokens=1)
            assert model._paged_client.tp_group.calls["all_reduce"] == 1 + 2 * 2
        # Hooks make the split modules run their own forwards, in place of the kernels.
        for module in model.modules():
            module.register_forward_hook(lambda *_: None)
        torch.testing.assert_close(served(model, **inputs).logits, expected, atol=1e-4, rtol=0)
        whole = [name for name, x in model.named_parameters() if x.shape == stock.get_parameter(name).shape]
        assert [name for name in whole if not re.search(r"norm|_a_proj|bias|\.gate\.|router", name)] == []
        distributed.barrier()


# Three ranks split unevenly, and two of them share a KV head.
@pytest.mark.parametrize("num_ranks", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_each_kind_of_plan_gives_stocks_logits(tmp_path, num_ranks):
    on_ranks(num_ranks, check_kinds, [save(tmp_path, model_type) for model_type in KINDS])


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("gpt2", {}, "no tp_plan"),
        ("olmo2", {}, r"Olmo2Attention.[qk]_norm normalizes several heads together"),
        ("cohere", {"use_qk_norm": True}, "normalizes several heads together"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers keep a recurrent state"),
        ("qwen3_next", EXPERTS | {"num_experts": 4}, "linear_attention layers keep a recurrent state"),
        # Its activation depends on the mean of all features, though its plan splits them.
        (
            "gemma3n_text",
            {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0]},
            "parts of Gemma3nTextMLP do not add up",
        ),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_weights_load(tmp_path, model_type, fields, cause):
    small_config(model_type, **fields).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot shard .*{cause}.*; use tp_size=1"):
        hf_paged.AutoModelForCausalLM.from_pretrained(tmp_path, tp_size=2, device_map="cpu")


def test_a_style_that_we_do_not_know_is_refused(tmp_path):
    config = small_config("llama")
    config.base_model_tp_plan = config.base_model_tp_plan | {"layers.*.mlp.up_proj": "sequence_parallel"}
    with pytest.raises(ValueError, match=r"LlamaMLP.up_proj \(sequence_parallel\); use tp_size=1"):
        hf_paged.AutoModelForCausalLM.from_pretrained(tmp_path, config=config, tp_size=2, device_map="cpu")


def check_a_missing_expert(folder):
    with pytest.raises((ValueError, RuntimeError), match=r"lacks a part of model.layers.0.mlp.experts.gate_up_proj"):
        sharded(folder)


def test_a_checkpoint_that_lacks_an_expert_is_refused(tmp_path):
    file = save(tmp_path, "mixtral") / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    del tensors["model.layers.0.block_sparse_moe.experts.1.w3.weight"]
    save_file(tensors, file)
    on_ranks(2, check_a_missing_expert, file.parent)
