"""Writes a LLaMA checkpoint as a GGUF file for timing: python gguf_export.py MODEL FILE BITS

Its vocabulary is made up. The workloads are token ids, and llama.cpp's server fails a request whose answer is not valid
UTF-8, as real tokens after a random prompt often are not.
"""

import sys

import gguf
import torch
from transformers import AutoModelForCausalLM

_KINDS = gguf.GGMLQuantizationType
_MATRIX_KINDS = {16: _KINDS.BF16, 8: _KINDS.Q8_0, 4: _KINDS.Q4_0}


def export(name: str, path: str, bits: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        sys.exit(f"{name} cannot be converted for llama.cpp here: only LLaMA models with plain RoPE can")

    writer = gguf.GGUFWriter(path, arch="llama")
    for key, value in {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_float32("llama.rope.freq_base", config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{token_id}" for token_id in range(config.vocab_size)])

    gguf_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        values = parameter.detach()
        if ".q_proj." in key or ".k_proj." in key:
            values = _interleave_halves(values, config.head_dim)
        kind = _MATRIX_KINDS[bits] if values.ndim == 2 else _KINDS.F32
        if bits == 4 and ".layers." not in key and values.ndim == 2:
            kind = _KINDS.Q8_0  # As in llama.cpp's own 4-bit files, the vocabulary's matrices keep more bits.
        stem, _, suffix = key.rpartition(".")
        writer.add_tensor(f"{gguf_names[stem]}.{suffix}", gguf.quantize(values.numpy(), kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_halves(rows: torch.Tensor, head_dim: int) -> torch.Tensor:
    """transformers' RoPE pairs a head's feature i with i + head_dim / 2, and llama.cpp's pairs neighbours."""
    return rows[torch.arange(len(rows)).view(-1, 2, head_dim // 2).mT.flatten()]


if __name__ == "__main__":
    export(sys.argv[1], sys.argv[2], int(sys.argv[3]))
