"""LLaMA."""

from typing import Any

from torch import Tensor

from hf_paged.models.fused.family import Family
from hf_paged.models.inspection import is_plain, plain_weights
from hf_paged.models.step import PagedStep, PlainModules
from hf_paged.ops.interface import LayerWeights, Norm, Rope


class PagedLlamaAttention:
    def forward(
        self: Any, hidden_states: Tensor, *args: Any, paged_step: PagedStep | None = None, **kwargs: Any
    ) -> Any:
        if (step := paged_step) is None:
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]
        if step.rope is None:  # The stock trunk has computed it.
            halves = (x[0, :, : self.head_dim // 2].float().contiguous() for x in kwargs["position_embeddings"])
            step.rope = Rope(*halves)
        query, key, value = (step.linear(part, hidden_states) for part in (self.q_proj, self.k_proj, self.v_proj))
        return step.linear(self.o_proj, step.attend(query, key, value, self.head_dim, self.scaling)), None


class PagedLlamaLayer:
    def forward(
        self: Any, hidden_states: Tensor, *args: Any, paged_step: PagedStep | None = None, **kwargs: Any
    ) -> Any:
        if (step := paged_step) is None:
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]
        normed = step.norm(self.input_layernorm, hidden_states)
        attended, _ = self.self_attn(hidden_states=normed, paged_step=step, **kwargs)
        normed, residual = step.add_norm(self.post_attention_layernorm, attended, hidden_states)
        if (mlp := self.mlp) not in step.plain.gated_mlps:
            return residual + mlp(normed)
        gated = step.ops.silu_mul(step.linear(mlp.gate_proj, normed), step.linear(mlp.up_proj, normed))
        return residual + step.linear(mlp.down_proj, gated)


class Llama(Family):
    prefix = "Llama"
    layer_mixin = PagedLlamaLayer
    attention_mixin = PagedLlamaAttention

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._trunk = trunk = model.model
        self.embedding = trunk.embed_tokens
        self.window = getattr(model.config, "sliding_window", None)  # Stock's cache honours it for any family.
        self.layers = list(trunk.layers)[: model.config.num_hidden_layers]
        self.num_heads, self.num_kv_heads = model.config.num_attention_heads, model.config.num_key_value_heads
        self.mlp_width = model.config.intermediate_size

    def unsupported(self) -> str | None:
        rope_type = getattr(self._trunk.rotary_emb, "rope_type", "default")
        if "dynamic" in rope_type or rope_type == "longrope":
            return f"{rope_type} RoPE takes its frequencies from the longest sequence of a batch"
        if any(layer.self_attn.training and layer.self_attn.attention_dropout for layer in self.layers):
            return "dropout is live; call model.eval()"
        return None

    def has_plain_trunk(self) -> bool:
        return is_plain(self._trunk, f"{self.prefix}Model") and is_plain(
            self._trunk.rotary_emb, f"{self.prefix}RotaryEmbedding"
        )

    def enter(self, step: PagedStep, embeddings: Tensor, positions: Tensor) -> Tensor:
        rotary = self._trunk.rotary_emb
        angles = positions[:, None] * rotary.inv_freq.to(positions.device).float()
        step.rope = Rope(angles.cos(), angles.sin())
        if rotary.attention_scaling != 1:
            step.rope = Rope(*(x * rotary.attention_scaling for x in step.rope))
        return embeddings

    def leave(self, step: PagedStep, hidden: Tensor) -> Tensor:
        return step.norm(self._trunk.norm, hidden)

    def plain_norm(self, module: Any) -> Norm | None:
        weights = plain_weights(module, f"{self.prefix}RMSNorm")
        return weights and Norm(*weights, module.variance_epsilon, centered=False)

    def is_plain_gated_mlp(self, module: Any) -> bool:
        return is_plain(module, f"{self.prefix}MLP") and is_plain(module.act_fn, "SiLU", "SiLUActivation")

    def layer_weights(self, layer: Any, plain: PlainModules) -> LayerWeights:
        attention, mlp, linears = layer.self_attn, layer.mlp, plain.linears
        if mlp not in plain.gated_mlps:
            raise KeyError(mlp)
        return LayerWeights(
            attention_norm=plain.norms[layer.input_layernorm],
            query=linears[attention.q_proj],
            key=linears[attention.k_proj],
            value=linears[attention.v_proj],
            output=linears[attention.o_proj],
            mlp_norm=plain.norms[layer.post_attention_layernorm],
            gate=linears[mlp.gate_proj],
            up=linears[mlp.up_proj],
            down=linears[mlp.down_proj],
            scale=attention.scaling,
            norm_first=True,
        )
