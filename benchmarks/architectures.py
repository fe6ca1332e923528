"""Which of transformers' causal language models run on which path: python -m benchmarks.architectures [--write].

Each type is shrunk, given random weights, and compared with stock on a ragged batch. `--write` puts the result in
docs/models.md. It exits with 1 if any type gives other tokens than stock.
"""

import argparse
import copy
import re
import sys
import textwrap
import warnings
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

import hf_paged

PAGE = Path(__file__).parents[1] / "docs/models.md"
START, END = "<!-- The rest of this section is made by benchmarks/architectures.py. -->", "<!-- End. -->"
PROMPTS = [[7, 8, 9], list(range(10, 34)), list(range(60, 49, -1))]
# A config's integer fields by their whole names, and the small value that they get. The first match counts.
SHRUNK = {
    r"vocab_size.*": 128,
    r"(pad|bos|eos)_token_id": 0,
    r"hidden_size|n_embd|d_model|embed_dim|word_embed_proj_dim|out_hidden_size": 64,
    r".*intermediate_size.*|ffn_dim|n_inner": 32,
    r"num_hidden_layers|n_layers?|num_layers": 4,
    r"num_attention_heads|n_heads?|num_heads|attention_heads|num_key_value_heads": 4,
    r"head_dim|(kv|q)_lora_rank|mamba_d_head": 16,
    r"rotary_dim|(qk_rope|qk_nope|v|linear_key|linear_value)_head_dim|hidden_size_per_layer_input": 8,
    r"mamba_(n_heads|d_state|chunk_size)|sliding_window|window_size|attention_chunk_size": 8,
    r"(num|num_local|n_routed)_experts": 4,
    r"num_experts_per_tok|linear_num_(key|value)_heads": 2,
    r"n_group|topk_group|depth|n_shared_experts": 1,
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
# With four layers, these types' defaults would leave out a kind of layer.
EXTRA: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "gemma3n_text": _SLIDING | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SLIDING,
    "gpt_neo": {"attention_types": [[["local", "global"], 2]]},
    "granitemoehybrid": {"layer_types": ["attention", "mamba"] * 2},
    "jamba": {"attn_layer_offset": 0, "attn_layer_period": 2},
    "lfm2": _CONVOLVING,
    "lfm2_moe": _CONVOLVING,
    "mamba2": {"num_heads": 8, "n_groups": 1},
}


def decoder_types() -> list[str]:
    """Leaves out encoders and the halves of encoder-decoders, which transformers also lists as causal models."""
    types = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
    )
    return sorted(name for name in types if not getattr(transformers.CONFIG_MAPPING[name], "is_encoder_decoder", False))


def shrunk(config: Any) -> Any:
    names = [field.name for field in fields(config)]
    small = {name: next((n for rule, n in SHRUNK.items() if re.fullmatch(rule, name)), None) for name in names}
    small = {name: value for name, value in small.items() if value is not None}
    if "kv_lora_rank" in small and "head_dim" in small:  # There it is the width of the rotated part.
        small["head_dim"] = small["qk_rope_head_dim"]
    parts = {name: shrunk(part) for name in config.sub_configs if (part := getattr(config, name, None))}
    return type(config)(**small | parts | EXTRA.get(config.model_type, {}))


def tiny_model(model_type: str) -> Any:
    config = shrunk(transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > 30_000_000:
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def examine(model_type: str) -> tuple[str, str]:
    """Its path, or "wrong" or "unbuilt"; and for stock's, the cause."""
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    try:
        model = tiny_model(model_type)
        expected = [model.generate(torch.tensor([prompt]), **settings)[0, -8:].tolist() for prompt in PROMPTS]
    except Exception:
        return "unbuilt", ""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, PROMPTS)), batch_first=True, padding_side="left")
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()} | settings
    explanation = hf_paged.explain(model, **inputs)
    if explanation.path == "stock":
        return "stock", re.sub(r" by [\d.]+%", "", explanation.reasons[0].partition("; ")[0])
    tokens = hf_paged.patch(model, hf_paged.PagedConfig(max_batch_tokens=16)).generate(**inputs)[:, -8:].tolist()
    return explanation.path if tokens == expected and not model.engine.stats().fallbacks else "wrong", ""


def as_markdown(results: dict[str, tuple[str, str]]) -> str:
    by_path: dict[str, list[str]] = defaultdict(list)
    by_cause: dict[str, list[str]] = defaultdict(list)
    for name, (path, cause) in results.items():
        (by_cause[cause] if path == "stock" else by_path[path]).append(f"`{name}`")
    titles = {
        "fused": "Fused",
        "general": "General",
        "wrong": "Wrong",
        "unbuilt": "Not examined, as the script cannot shrink them",
    }
    paragraphs = [f"With transformers {transformers.__version__}:"]
    paragraphs += [
        f"**{title}** ({len(by_path[path])}): {', '.join(by_path[path])}."
        for path, title in titles.items()
        if by_path[path]
    ]
    rows = [f"| {', '.join(names)} | {cause[0].upper()}{cause[1:]}. |" for cause, names in by_cause.items()]
    table = "\n".join(["| On stock | Why |", "| --- | --- |", *rows])
    return "\n\n".join([*(textwrap.fill(text, 120, break_on_hyphens=False) for text in paragraphs), table])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types (default: all decoders)")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    results = {}
    for name in arguments.types or decoder_types():
        results[name] = examine(name)
        print(name, *results[name], flush=True)
    if arguments.write:
        before, rest = PAGE.read_text(encoding="utf-8").split(START)
        PAGE.write_text(f"{before}{START}\n\n{as_markdown(results)}\n\n{rest[rest.index(END) :]}", encoding="utf-8")
    return int(any(path == "wrong" for path, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
