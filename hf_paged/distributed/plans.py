"""How each family's modules are split over the ranks. Every rank holds the other modules whole."""

from typing import Any

from torch import nn

from hf_paged.distributed.partition import Split, Widths

_HEADS = {"self_attn.q_proj": Split.QUERY, "self_attn.k_proj": Split.KEY_VALUE, "self_attn.v_proj": Split.KEY_VALUE}
_OPT = {"self_attn.out_proj": Split.ATTENTION_OUTPUT, "fc1": Split.MLP_INPUT, "fc2": Split.MLP_OUTPUT}
_LLAMA = {
    "self_attn.o_proj": Split.ATTENTION_OUTPUT,
    "mlp.gate_proj": Split.MLP_INPUT,
    "mlp.up_proj": Split.MLP_INPUT,
    "mlp.down_proj": Split.MLP_OUTPUT,
}


def widths_of(family: Any) -> Widths:
    vocab_size = family.model.config.vocab_size
    return Widths(family.num_heads, family.num_kv_heads, family.head_dim, family.mlp_width, vocab_size)


def split_modules(family: Any) -> dict[nn.Module, Split]:
    splits = _HEADS | (_OPT if isinstance(family, OPT) else _LLAMA)
    inner = {layer.get_submodule(path): split for layer in family.layers for path, split in splits.items()}
    return {family.embedding: Split.VOCABULARY, family.model.lm_head: Split.VOCABULARY} | inner
