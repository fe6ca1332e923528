"""OPT, with the projections and post-norm of OPT-350m."""

from typing import Any

from torch import Tensor

from hf_paged.models.fused.family import Family
from hf_paged.models.inspection import is_plain, plain_weights
from hf_paged.models.step import PagedStep, PlainModules
from hf_paged.ops.interface import LayerWeights, Norm


class PagedOPTAttention:
    def forward(
        self: Any, hidden_states: Tensor, *args: Any, paged_step: PagedStep | None = None, **kwargs: Any
    ) -> Any:
        if (step := paged_step) is None:
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]
        query, key, value = (step.linear(part, hidden_states) for part in (self.q_proj, self.k_proj, self.v_proj))
        return step.linear(self.out_proj, step.attend(query, key, value, self.head_dim, self.scaling)), None


class PagedOPTLayer:
    def forward(
        self: Any, hidden_states: Tensor, *args: Any, paged_step: PagedStep | None = None, **kwargs: Any
    ) -> Any:
        if (step := paged_step) is None:
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]

        def attention(hidden: Tensor) -> Tensor:
            return self.self_attn(hidden_states=hidden, paged_step=step, **kwargs)[0]

        def mlp(hidden: Tensor) -> Tensor:
            return step.linear(self.fc2, self.activation_fn(step.linear(self.fc1, hidden)))

        if self.do_layer_norm_before:
            attended = attention(step.norm(self.self_attn_layer_norm, hidden_states))
            normed, residual = step.add_norm(self.final_layer_norm, attended, hidden_states)
            return residual + mlp(normed)
        normed, _ = step.add_norm(self.self_attn_layer_norm, attention(hidden_states), hidden_states)
        return step.add_norm(self.final_layer_norm, mlp(normed), normed)[0]


class OPT(Family):
    prefix = "OPT"
    layer_mixin = PagedOPTLayer
    attention_mixin = PagedOPTAttention

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._decoder = decoder = model.model.decoder
        self.embedding = decoder.embed_tokens
        self.layers = list(decoder.layers)
        self.num_heads = self.num_kv_heads = model.config.num_attention_heads
        self.mlp_width = model.config.ffn_dim
        self.max_positions = model.config.max_position_embeddings

    def unsupported(self) -> str | None:
        rates = [(self._decoder, self._decoder.layerdrop)]
        rates += [(module, module.dropout) for layer in self.layers for module in (layer, layer.self_attn)]
        return "dropout is live; call model.eval()" if any(module.training and rate for module, rate in rates) else None

    def has_plain_trunk(self) -> bool:
        return is_plain(self.model.model, "OPTModel") and is_plain(self._decoder, "OPTDecoder")

    def enter(self, step: PagedStep, embeddings: Tensor, positions: Tensor) -> Tensor:
        if self._decoder.project_in is not None:
            embeddings = step.linear(self._decoder.project_in, embeddings)
        return embeddings + self._decoder.embed_positions(None, 0, position_ids=positions[None]).to(embeddings.device)

    def leave(self, step: PagedStep, hidden: Tensor) -> Tensor:
        if self._decoder.final_layer_norm is not None:
            hidden = step.norm(self._decoder.final_layer_norm, hidden)
        return hidden if self._decoder.project_out is None else step.linear(self._decoder.project_out, hidden)

    def plain_norm(self, module: Any) -> Norm | None:
        weights = plain_weights(module, "LayerNorm")
        return weights and Norm(*weights, module.eps, centered=True)

    def layer_weights(self, layer: Any, plain: PlainModules) -> LayerWeights:
        attention, linears = layer.self_attn, plain.linears
        if not is_plain(layer.activation_fn, "ReLU"):
            raise KeyError(layer.activation_fn)
        return LayerWeights(
            attention_norm=plain.norms[layer.self_attn_layer_norm],
            query=linears[attention.q_proj],
            key=linears[attention.k_proj],
            value=linears[attention.v_proj],
            output=linears[attention.out_proj],
            mlp_norm=plain.norms[layer.final_layer_norm],
            gate=None,
            up=linears[layer.fc1],
            down=linears[layer.fc2],
            scale=attention.scaling,
            norm_first=layer.do_layer_norm_before,
        )
