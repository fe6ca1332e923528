"""An attention module of a known layout in a layer that cannot be fused. RoPE then happens in the cache's write, which
saves a dozen torch calls."""

from typing import Any

from torch import Tensor, nn

from hf_paged.models.fused.describe import attention_layout, uses_rope
from hf_paged.models.inspection import hook_ids
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Step, current_step


class RotaryAttention(StandIn):
    """Raises LookupError for any other module. Its children are called as its own code would, whatever they are."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        layout = attention_layout(module)
        if len(layout.projections) != 3 or layout.scales_query or not uses_rope(module) or hook_ids(module):
            raise LookupError("it has no RoPE, merges its projections, or has a hook")
        self._norms: list[nn.Module] = [module._modules[name] for name in layout.norms]
        if any(hook_ids(norm) or getattr(norm, "weight", None) is None for norm in self._norms):
            raise LookupError("a hook would see the heads in another order")
        self._projections = [module._modules[name] for name in layout.projections]
        self._output = module._modules[layout.output]
        self._head_dim: int = module.head_dim
        # Qwen3's norms are as wide as a head, and OLMo 2's as all heads together.
        self._norms_each_head = all(norm.weight.shape == (module.head_dim,) for norm in self._norms)

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        step: Step = current_step.get()
        call, stand_ins = step.spec.calls[step.num_calls_done], step.stand_ins
        blocks, rotation = step.cache.layers[call.cache_layer], kwargs.get("position_embeddings")
        if rotation is None or blocks.device != step.inputs.indices.device:
            return self._module(hidden_states, *args, **kwargs)
        step.num_calls_done += 1
        heads = [stand_ins.get(part, part)(hidden_states) for part in self._projections]
        shape, dtype = (hidden_states.shape[1], -1, self._head_dim), heads[2].dtype
        for index, norm in enumerate(self._norms):
            heads[index] = stand_ins.get(norm, norm)(
                heads[index].reshape(shape) if self._norms_each_head else heads[index]
            )
        taken = step.cache.dtype_of(call.cache_layer)
        query, key, value = [(x if x.dtype is taken else x.to(taken)).reshape(shape) for x in heads]
        batch = step.inputs.batch
        query = step.ops.write_kv(query, key, value, step.cache, call.cache_layer, batch, step.rope(*rotation))
        attended = step.ops.attention(query, step.cache, call.cache_layer, batch, call.params).view(1, shape[0], -1)
        return stand_ins.get(self._output, self._output)(attended.to(dtype)), None
