"""Older models that compute attention themselves. An adapter hands their queries, keys and values to the engine.

An adapter stands in for a module during a step. The eager forward that checks it runs the module itself.
"""

from functools import cache
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, Cache

from hf_paged.models.errors import Unsupported
from hf_paged.models.inspection import global_of, has_global_hooks, hook_ids, is_stock, is_stock_function, names_in
from hf_paged.models.mixins import stock_class
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import current_step


def attention_adapter(module: nn.Module) -> Any:
    """None for a module that needs none, or whose forward is not transformers' own."""
    adapter = _adapter_class(stock_class(module).forward)
    return adapter(module) if adapter and is_stock(module) and adapter.suits(module) else None


def check_adapter(module: nn.Module) -> None:
    """Raises `Unsupported` if an adapter would skip something that the user has added to the module."""
    if attention_adapter(module) is None:
        return
    # Stock shows attention weights to the hooks on these, and the engine never computes any.
    skipped = [module, *(x for name, x in module.named_children() if name in ("attn_dropout", "attention_dropout"))]
    if has_global_hooks() or any(map(hook_ids, skipped)):
        raise Unsupported(
            f"a hook watches {type(module).__name__}, whose code the engine replaces; hook its projections or the "
            "layer around it"
        )
    if hasattr(module, "_attn") and not is_stock_function(module._attn):
        raise Unsupported(f"{type(module).__name__}._attn has been replaced; use transformers' own")


class _Adapter(StandIn):
    """By default it runs the module's own forward as if it were the module, so what it defines overrides."""

    @staticmethod
    def suits(module: Any) -> bool:
        """Newer versions of transformers have moved several of these models to the attention interface."""
        return "ALL_ATTENTION_FUNCTIONS" not in names_in(stock_class(module).forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return stock_class(self._module).forward(self, *args, **kwargs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
        """Takes `[1, heads, tokens, features]`, and returns `[1, tokens, heads, features]`."""
        step = current_step.get()
        function = AttentionInterface()[step.configs[step.model]._attn_implementation]
        return function(self._module, query, key, value, mask, **options)[0]

    def _show_cache(self, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> None:
        """The cache stores nothing. It learns from this call which of stock's layers the engine's blocks stand for."""
        for argument in arguments.values():  # Its name differs between models and versions.
            if isinstance(argument, Cache):
                argument.update(key, value, self.layer_idx)


class _GPTJ(_Adapter):
    """Also CodeGen and GPT-NeoX-Japanese. All have a method `_attn` that does nothing but attend."""

    def _attn(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None) -> Any:
        return self._attend(query, key, value, attention_mask).transpose(1, 2), None


class _GPTNeo(_Adapter):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        # Its window is in a mask of its own, whose last row shows how far back a query sees.
        self._window = int(module.bias[0, 0, -1].sum()) if module.attention_type == "local" else 0

    def _attn(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None) -> Any:
        attended = self._attend(query, key, value, attention_mask, scaling=1.0, own_window=self._window)
        return attended.transpose(1, 2), None


class _GPT(_Adapter):
    def _attn(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *_: Any) -> Any:
        return [self._attend(query, key.mT, value, attention_mask, scaling=None if self.scale else 1.0).transpose(1, 2)]


class _XGLM(_Adapter):
    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **others: Any) -> Any:
        query, key, value = (_heads(x(hidden_states), self.head_dim) for x in (self.q_proj, self.k_proj, self.v_proj))
        self._show_cache(key, value, others)
        return self.out_proj(self._attend(query, key, value, attention_mask, scaling=self.scaling).flatten(2)), None


class _XGLMPositions(_Adapter):
    """Its table grows to the cached length plus the new tokens. In a packed step only the positions tell the length."""

    def __call__(self, position_ids: Tensor, *_: Any) -> Tensor:
        return self._module.forward(position_ids, int(position_ids.max()) + 1 - position_ids.shape[1])


class _Bloom(_Adapter):
    @staticmethod
    def suits(module: Any) -> bool:
        return _Adapter.suits(module) and not (module.slow_but_exact and module.pretraining_tp > 1)

    def __call__(self, hidden_states: Tensor, residual: Tensor, attention_mask: Tensor | None, **others: Any) -> Any:
        query, key, value = self._reshape(self.query_key_value(hidden_states))
        self._show_cache(key, value, others)
        slopes = _alibi_slopes(self.num_heads, query.device)
        attended = self._attend(query, key, value, attention_mask, scaling=self.inv_norm_factor, alibi_slopes=slopes)
        return residual + self.dense(attended.flatten(2)), None


class _MPT(_Adapter):
    def __call__(self, hidden_states: Tensor, position_bias: Tensor, **others: Any) -> Any:
        merged = self.Wqkv(hidden_states)
        if self.clip_qkv:
            merged = merged.clamp(-self.clip_qkv, self.clip_qkv)
        query, key, value = _heads(merged, self.head_dim).chunk(3, dim=1)
        self._show_cache(key, value, others)
        slopes = (position_bias[:, 0, -1] - position_bias[:, 0, -2]).float()
        attended = self._attend(query, key, value, None, scaling=self.softmax_scale, alibi_slopes=slopes)
        return self.out_proj(attended.flatten(2)), None


class _MPTTrunk(_Adapter):
    """It cannot do without a mask. transformers passes a four-dimensional one on as it is, and `_MPT` ignores it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs | {"attention_mask": torch.zeros(1, 1, 1, 1)})


class _Falcon(_Adapter):
    @staticmethod
    def suits(module: Any) -> bool:
        # Before it moved to the interface, Falcon added ALiBi once under SDPA and twice in the eager forward.
        return _Adapter.suits(module) != bool(module.config.alibi)

    def __call__(
        self, hidden_states: Tensor, attention_mask: Tensor | None, position_ids: Tensor, position_embeddings: Any,
        **others: Any,
    ) -> Any:  # fmt: skip
        merged = _heads(self.query_key_value(hidden_states), self.head_dim)
        # In each of its three layouts, a key and a value follow the queries that share them.
        groups = merged.unflatten(1, ((merged.shape[1] - self.num_heads) // 2, -1))
        query, key, value = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
        if self.config.alibi:
            query, key, value = _with_rounded_alibi(query, key, value, position_ids[0])
        else:
            rotate = global_of(stock_class(self._module).forward, "apply_rotary_pos_emb")
            query, key = rotate(query, key, *position_embeddings)
            if not self.new_decoder_architecture:  # Stock would cache a copy of each key for every query head.
                self._show_cache(key, value, others)
        attended = self._attend(query, key, value, attention_mask, scaling=self.inv_norm_factor)
        return self.dense(attended.flatten(2)), None


class _FalconTrunk(_Adapter):
    """It would fold ALiBi into the mask, which a step does not have. `_Falcon` adds it instead."""

    use_alibi = False

    @staticmethod
    def suits(module: Any) -> bool:
        return bool(module.use_alibi)


# By the model's folder in transformers, and the class that defines the module's forward.
_ADAPTERS: dict[tuple[str, str], type[_Adapter]] = {
    ("bloom", "BloomAttention"): _Bloom,
    ("codegen", "CodeGenAttention"): _GPTJ,
    ("falcon", "FalconAttention"): _Falcon,
    ("falcon", "FalconModel"): _FalconTrunk,
    ("gpt_neo", "GPTNeoSelfAttention"): _GPTNeo,
    ("gpt_neox_japanese", "GPTNeoXJapaneseAttention"): _GPTJ,
    ("gptj", "GPTJAttention"): _GPTJ,
    ("mpt", "MptAttention"): _MPT,
    ("mpt", "MptModel"): _MPTTrunk,
    ("openai", "Attention"): _GPT,
    ("xglm", "XGLMAttention"): _XGLM,
    ("xglm", "XGLMSinusoidalPositionalEmbedding"): _XGLMPositions,
}


@cache
def _adapter_class(forward: Any) -> type[_Adapter] | None:
    forward = unwrap(forward)
    folder = str(getattr(forward, "__module__", "")).removeprefix("transformers.models.").partition(".")[0]
    return _ADAPTERS.get((folder, getattr(forward, "__qualname__", "").removesuffix(".forward")))


def _heads(projected: Tensor, head_dim: int) -> Tensor:
    return projected.unflatten(2, (-1, head_dim)).transpose(1, 2)


@cache
def _alibi_slopes(num_heads: int, device: torch.device) -> Tensor:
    """From the ALiBi paper. Heads beyond the largest power of two take the slopes halfway between the others'."""
    count = 1 << (num_heads.bit_length() - 1)
    steps = [*range(1, count + 1), *(step + 0.5 for step in range(num_heads - count))]
    return torch.tensor([2 ** (-8 * step / count) for step in steps], dtype=torch.float32, device=device)


def _with_rounded_alibi(query: Tensor, key: Tensor, value: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Falcon rounds `slope * key position` to bfloat16 even in a float32 model, so no slope gives its scores. Each key
    carries that number as one more feature, which every query multiplies by 1. Zeros keep the width a multiple of 8."""
    num_heads = query.shape[1]
    bias = _alibi_slopes(num_heads, query.device).bfloat16()[:, None] * positions.to(query.device, torch.bfloat16)
    key, value = (x.repeat_interleave(num_heads // x.shape[1], dim=1) for x in (key, value))
    width = query.shape[3]
    query, key = functional.pad(query, (0, 8)), functional.pad(key, (0, 8))
    query[..., width], key[..., width] = 1, bias
    return query, key, value
