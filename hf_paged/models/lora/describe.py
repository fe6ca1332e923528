"""From PEFT's LoRA layer to a `Linear` with adapters. Raises LookupError for a layer that does anything more."""

from typing import Any

import torch
from torch import nn

from hf_paged.models.inspection import hook_ids, is_stock
from hf_paged.models.parts import as_linear, gives, noise
from hf_paged.ops.low_rank import add_adapters
from hf_paged.ops.operands import AdapterBatch, Adapters, Linear, LowRank
from hf_paged.ops.reference import ReferenceOps

PEFT_MODULE = "peft.tuners.lora.layer"
_PLAIN_PARTS = frozenset(("base_layer", "lora_dropout", "lora_A", "lora_B"))


def describe_lora(module: Any, ignores_dropout: bool = False) -> Linear:
    """A merged or disabled layer has no adapters."""
    own, children = vars(module), module._modules
    has_variant = own.get("lora_variant") or any(own.get("use_dora", {}).values())
    others = (children[name] for name in children.keys() - _PLAIN_PARTS)
    has_more = module._parameters or module._buffers or any(x._modules or x._parameters for x in others)
    if has_variant or has_more or not _runs_pefts_code(module):
        raise LookupError("it is not a plain LoRA")
    base, terms = _plain(children["base_layer"]), {}
    for name, a in children["lora_A"]._modules.items():
        scale = own["scaling"][name]
        rate = dropout_rate(children["lora_dropout"]._modules[name])
        if (rate and not ignores_dropout) or not isinstance(scale, int | float):
            raise LookupError("its dropout is live, or its scaling is not a number")
        terms[name] = LowRank(_plain(a), _plain(children["lora_B"]._modules[name]), float(scale))
    is_disabled = own["_disable_adapters"]
    if is_disabled and own["merged_adapters"]:  # As PEFT's own forward does first.
        module.unmerge()
        return _plain(children["base_layer"])
    if is_disabled or own["merged_adapters"]:
        return base
    adapters = Adapters({name: (term,) for name, term in terms.items()})
    adapters[None] = tuple(terms[name] for name in module.active_adapters if name in terms)
    return Linear(base.weight, base.bias, adapters)


def computes_its_description(module: Any) -> bool:
    """Runs PEFT's code on a small copy with made-up weights. The model's own probe could miss a difference: a new
    adapter adds zero, and one that is off now may be switched on later."""
    scales, width, rank = {"first": 0.5, "second": 3.0}, 8, 4
    parts = {
        "base_layer": _made_up(width, width, 0),
        "lora_A": nn.ModuleDict({name: _made_up(rank, width, seed) for seed, name in enumerate(scales, 1)}),
        "lora_B": nn.ModuleDict({name: _made_up(width, rank, seed) for seed, name in enumerate(scales, 3)}),
        "lora_dropout": nn.ModuleDict({name: nn.Identity() for name in scales}),
    }
    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module), _modules=module._modules | parts, scaling=scales, _active_adapter=list(scales),
        _disable_adapters=False, merged_adapters=[],
    )  # fmt: skip
    hidden, linear, multiply = noise(3, width), describe_lora(twin), ReferenceOps().linear
    with torch.autocast("cpu", enabled=False):
        expected = add_adapters(multiply, multiply(hidden, linear), hidden, linear, AdapterBatch())
    return gives(lambda: twin.forward(hidden), expected)


def _made_up(out_features: int, in_features: int, shift: int) -> nn.Linear:
    linear = nn.Linear(in_features, out_features, bias=False, device="meta")  # This draws no random numbers.
    linear.weight = nn.Parameter(noise(out_features, in_features).roll(shift) / in_features, requires_grad=False)
    return linear


def _runs_pefts_code(module: nn.Module) -> bool:
    own, cls = vars(module), type(module)
    is_wrapped = "forward" in own or "_hf_hook" in own or own.get("_compiled_call_impl") is not None
    is_pefts = getattr(cls.forward, "__globals__", {}).get("__name__") == PEFT_MODULE
    return is_pefts and cls.__call__ is nn.Module.__call__ and not (is_wrapped or hook_ids(module))


def dropout_rate(dropout: nn.Module) -> float:
    """The share of its inputs that it drops at this moment."""
    if type(dropout) not in (nn.Identity, nn.Dropout) or not is_stock(dropout) or hook_ids(dropout):
        raise LookupError("its dropout is not torch's own, or has a hook")
    return dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0


def _plain(module: nn.Module) -> Linear:
    if hook_ids(module) or module._modules or hasattr(type(module), "join"):  # A shard has a `join`.
        raise LookupError("it has a hook, or is a shard")
    return as_linear(module)
