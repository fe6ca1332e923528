"""Small modules as data for the kernels. Each function raises LookupError, with the cause, for one that it cannot read.

A class's name proves nothing about what it computes, so norms and activations are identified by running them on made-up
float32 numbers. That is exact whatever the model's own dtype and weights are.
"""

from collections.abc import Callable
from copy import copy
from functools import cache
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_paged.models.inspection import is_stock, readable, readable_matrix
from hf_paged.models.mixins import stock_class
from hf_paged.ops.operands import Activation, Linear, Norm, Rope
from hf_paged.ops.reference import ReferenceOps, rotate

_REFERENCE = ReferenceOps()
_identified: dict[tuple[Any, ...], Any] = {}


def as_linear(module: nn.Module) -> Linear:
    forward, parameters = stock_class(module).forward, module._parameters
    if forward not in (nn.Linear.forward, Conv1D.forward) or not is_stock(module):
        raise LookupError(f"a projection is not a plain linear layer ({_full_name(module)})")
    return Linear(readable_matrix(module, "weight", forward is Conv1D.forward), readable(parameters.get("bias")))


def as_norm(module: nn.Module) -> Norm:
    own, parameters = vars(module), module._parameters
    eps = own.get("eps", own.get("variance_epsilon"))
    if is_stock(module) and isinstance(eps, float) and not (module._modules or module._buffers):
        weight, bias = readable(parameters.get("weight")), readable(parameters.get("bias"))
        if kind := _once(module, lambda: _norm_kind(module, eps)):
            return Norm(weight, bias, eps, *kind)
    raise LookupError(f"a norm is not a plain LayerNorm or RMSNorm ({_full_name(module)})")


def as_activation(module: Any) -> Activation:
    is_simple = isinstance(module, nn.Module) and is_stock(module) and not (module._parameters or module._modules)
    if is_simple and (kind := _once(module, lambda: _activation_kind(module))):
        return kind
    raise LookupError(f"the activation is not SiLU, ReLU or GELU ({_full_name(module)})")


@cache
def is_half_split_rope(function: Any, _helper: Any) -> bool:
    """Whether a model's `apply_rotary_pos_emb` pairs the features as the kernels do. It is tried again whenever the
    helper that it calls has been replaced."""
    heads, angles = noise(3, 2, 16), noise(3, 8)
    rope = Rope(angles.cos(), angles.sin())
    inputs = heads.transpose(0, 1)[None]
    expected = rotate(heads, rope).transpose(0, 1)[None].expand(2, -1, -1, -1)
    return gives(lambda: torch.cat(function(inputs, inputs, *(x.repeat(1, 1, 2) for x in rope))), expected)


def _norm_kind(module: nn.Module, eps: float) -> tuple[bool, float] | None:
    """Whether it centers its input, and what it adds to its weight."""
    real = {name: x for name, x in module._parameters.items() if x is not None}
    shape = next((x.shape for x in real.values()), getattr(module, "normalized_shape", (16,)))
    if len(shape) != 1 or not real.keys() <= {"weight", "bias"}:
        return None
    made_up = {name: noise(2, *shape)[index] for index, name in enumerate(real)}
    twin = copy(module)
    vars(twin)["_parameters"] = module._parameters | made_up
    hidden = (noise(3, *shape) + 0.5) * torch.tensor([[1.0], [30.0], [eps**0.5]], device="cpu")
    for centered, offset in product((False, True), (0.0, 1.0)):
        norm = Norm(made_up.get("weight"), made_up.get("bias"), eps, centered, offset)
        if gives(lambda: type(twin).forward(twin, hidden[None])[0], _REFERENCE.norm(hidden, norm)):
            return centered, offset
    return None


def _activation_kind(module: nn.Module) -> Activation | None:
    hidden = torch.cat((noise(64) * 3, noise(8) * 100))
    expected = {kind: _REFERENCE.activate(hidden, kind) for kind in get_args(Activation)}
    return next((kind for kind in expected if gives(lambda: module.forward(hidden.clone()), expected[kind])), None)


def _once(module: nn.Module, identify: Callable[[], Any]) -> Any:
    cls = stock_class(module)
    sizes = tuple((name, x.shape) for name, x in module._parameters.items() if x is not None)
    key = cls, cls.forward, settings_of(module), sizes
    if key not in _identified:
        _identified[key] = identify()
    return _identified[key]


def settings_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    """Its public attributes that are plain numbers, strings or flags."""
    own = vars(module)
    return tuple([(name, own[name]) for name in _public(tuple(own)) if type(own[name]) in _SCALARS])


@cache
def _public(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name[0] != "_" and name not in _MODES]


_SCALARS = frozenset((int, float, bool, str, type(None)))
# These come and go without changing what a step computes.
_MODES = frozenset(("training", "gradient_checkpointing"))


def gives(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = compute()
        return result.shape == expected.shape and torch.allclose(result, expected, rtol=1e-5, atol=1e-5)
    except Exception:  # It takes other arguments, so it is something else.
        return False


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _full_name(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
