"""The shapes of decoder layer that the fused path knows. A module matches the layout that names all its children."""

from typing import NamedTuple


class LayerLayout(NamedTuple):
    attention: str
    mlp: str | None  # None if the MLP's parts are the layer's own children.
    norms_before: tuple[str, str]  # Of attention, and of the MLP.
    norms_after: tuple[str, str] | None = None


class AttentionLayout(NamedTuple):
    projections: tuple[str, ...]
    output: str
    norms: tuple[str, ...] = ()  # Of each head's query, and of its key.
    interleaved: bool = False
    scales_query: bool = False  # Whether it multiplies the query by `scaling` itself, and passes attention a 1.


class MLPLayout(NamedTuple):
    inputs: tuple[str, ...]  # The gate, if there is one, and the up projection.
    activation: str
    down: str
    is_merged: bool = False  # Whether one matrix holds the gate above the up projection.


class TrunkLayout(NamedTuple):
    embedding: str
    rotary: str
    layers: str
    norm: str


_QKV = "q_proj", "k_proj", "v_proj"

TRUNKS = (
    TrunkLayout("embed_tokens", "rotary_emb", "layers", "norm"),
    TrunkLayout("embed_in", "rotary_emb", "layers", "final_layer_norm"),  # GPT-NeoX
)
LAYERS = (
    # LLaMA, Mistral, Mixtral, Qwen2, Qwen3, Phi-3, Granite, SmolLM3 and their many lookalikes
    LayerLayout("self_attn", "mlp", ("input_layernorm", "post_attention_layernorm")),
    # Gemma 2 and 3
    LayerLayout(
        "self_attn",
        "mlp",
        ("input_layernorm", "pre_feedforward_layernorm"),
        ("post_attention_layernorm", "post_feedforward_layernorm"),
    ),
    LayerLayout("attn", "mlp", ("ln_1", "ln_2")),  # GPT-2
    LayerLayout("attention", "mlp", ("input_layernorm", "post_attention_layernorm")),  # GPT-NeoX
    LayerLayout("self_attn", None, ("self_attn_layer_norm", "final_layer_norm")),  # OPT
)
ATTENTIONS = (
    AttentionLayout(_QKV, "o_proj"),
    AttentionLayout(_QKV, "o_proj", ("q_norm", "k_norm")),  # Qwen3, Gemma 3
    AttentionLayout(("qkv_proj",), "o_proj"),  # Phi-3
    AttentionLayout(("c_attn",), "c_proj"),  # GPT-2
    AttentionLayout(("query_key_value",), "dense", interleaved=True),  # GPT-NeoX
    AttentionLayout(_QKV, "out_proj", scales_query=True),  # OPT
)
MLPS = (
    MLPLayout(("gate_proj", "up_proj"), "act_fn", "down_proj"),
    MLPLayout(("gate_up_proj",), "activation_fn", "down_proj", is_merged=True),  # Phi-3
    MLPLayout(("up_proj",), "act_fn", "down_proj"),
    MLPLayout(("c_fc",), "act", "c_proj"),  # GPT-2
    MLPLayout(("dense_h_to_4h",), "act", "dense_4h_to_h"),  # GPT-NeoX
    MLPLayout(("fc1",), "activation_fn", "fc2"),  # OPT
)

# What a module's `forward` may mention besides its children. Any other name, such as OLMo's `clip_qkv`, could stand
# for something that the description lacks and that only shows on inputs which no short probe reaches.
_SHAPING = "shape size view reshape transpose contiguous chunk split getattr hasattr ValueError training dropout"
LAYER_WORDS = frozenset(
    f"{_SHAPING} nn functional residual_multiplier use_parallel_residual do_layer_norm_before "
    "crossattention ln_cross_attn".split()
)
_ATTENTION = """head_dim head_size split_size num_heads num_attention_heads num_key_value_heads layer_idx update config
    _attn_implementation ALL_ATTENTION_FUNCTIONS get_interface eager_attention_forward attention_dropout p scaling
    sliding_window attn_logit_softcapping apply_rotary_pos_emb use_rope"""
# GPT-2's cross-attention, which a decoder alone never runs, and its more precise eager attention.
_GPT2 = """isinstance EncoderDecoderCache is_updated get cross_attention_cache self_attention_cache q_attn layers keys
    values reorder_and_upcast_attn _upcast_and_reordered_attn"""
ATTENTION_WORDS = frozenset(f"{_SHAPING} {_ATTENTION} {_GPT2}".split())
MLP_WORDS = frozenset(_SHAPING.split())
EXPERTS_WORDS = frozenset(f"{_SHAPING} jitter_noise torch empty_like uniform_".split())
_ROUTING = "hidden_dim F linear weight torch nn functional softmax float topk top_k sum norm_topk_prob to dtype"
ROUTER_WORDS = frozenset(f"reshape {_ROUTING}".split())
_TRUNK = """ValueError DynamicCache config get_seq_length torch arange shape device unsqueeze isinstance dict enumerate
    create_causal_mask create_sliding_window_causal_mask sliding_window has_sliding_layers layer_types num_hidden_layers
    BaseModelOutputWithPast MoeModelOutputWithPast"""
TRUNK_WORDS = frozenset(_TRUNK.split())
_HEAD = """last_hidden_state slice_logits_to_keep isinstance int slice cache past_key_values hidden_states attentions
    config vocab_size loss_function output_router_logits router_logits load_balancing_loss_func num_experts
    num_experts_per_tok router_aux_loss_coef to device CausalLMOutputWithPast MoeCausalLMOutputWithPast"""
HEAD_WORDS = frozenset(_HEAD.split())
