"""A mixture's experts as grouped matmuls, on the three-dimensional weights that transformers stores."""

from typing import Any

from torch import Tensor

from hf_paged.models.inspection import is_stock, is_stock_function, readable, readable_matrix
from hf_paged.models.mixins import stock_class
from hf_paged.models.parts import as_activation
from hf_paged.models.stand_in import StandIn
from hf_paged.ops.checks import is_cast_by_autocast
from hf_paged.ops.interface import Ops
from hf_paged.ops.layers import mix_experts
from hf_paged.ops.low_rank import Multiply
from hf_paged.ops.operands import MLP, Linear

# All of these compute the same thing. Any other has been registered by another library.
_STOCK_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm")
_USUAL_TOP_K = 8


class GroupedExperts(StandIn):
    """The model's own code routes the tokens, and its own gate or activation runs between the two matmuls."""

    def __init__(self, module: Any, ops: Ops) -> None:
        super().__init__(module)
        self._ops = ops
        self._up, self._down = _linears(module)
        self._between = module._apply_gate if module.has_gate else module.act_fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weight = self._up.weight
        if len(args) != 3 or kwargs or args[0].dtype != weight.dtype or is_cast_by_autocast(args[0]):
            return self._module(*args, **kwargs)
        hidden, expert_ids, weights = args
        mixed = mix_experts(self._ops, hidden, expert_ids, weights, len(weight), self._mlp)
        return self._module.join(mixed) if hasattr(type(self._module), "join") else mixed  # A shard has a `join`.

    def _mlp(self, rows: Tensor, multiply: Multiply) -> Tensor:
        return multiply(self._between(multiply(rows, self._up)), self._down)


def most_grouped_tokens(module: Any, ops: Ops) -> int:
    """With more tokens in a step, these experts run faster if the host waits to learn the groups."""
    try:
        linears = _linears(module)
    except LookupError:
        return 0
    top_k = getattr(vars(module)["config"], "num_experts_per_tok", None) or _USUAL_TOP_K
    if isinstance(top_k, list):  # Hunyuan has one for each layer.
        top_k = max(top_k)
    return min(map(ops.max_grouped_rows, linears)) // top_k


def as_expert_mlps(module: Any) -> MLP:
    """For the fused path, which knows only the usual gate."""
    (weight, bias, _), down = _linears(module)
    gate = stock_class(module)._apply_gate
    if (
        bias is not None
        or not module.has_gate
        or gate.__name__ != "_default_apply_gate"
        or "_apply_gate" in vars(module)
    ):
        raise LookupError(f"{type(module).__name__} gates its experts in a way of its own")
    half = weight.shape[1] // 2
    return MLP(Linear(weight[:, :half], None), Linear(weight[:, half:], None), down, as_activation(module.act_fn))


def _linears(module: Any) -> tuple[Linear, Linear]:
    own = vars(module)
    is_known = "is_transposed" in own and is_stock(module) and is_stock_function(stock_class(module)._apply_gate)
    if (
        not is_known
        or own.get("has_post_expert_norm")
        or own["config"]._experts_implementation not in _STOCK_IMPLEMENTATIONS
    ):
        raise LookupError(f"{type(module).__name__} is not one of transformers' plain stacks of experts")
    linears = []
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        bias = readable(module._parameters[f"{name}_bias"]) if module.has_bias else None
        linears.append(Linear(readable_matrix(module, name, module.is_transposed), bias))
    if linears[0].weight.shape[0] != module.num_experts:
        raise LookupError("the experts are spread over several ranks")
    return linears[0], linears[1]
