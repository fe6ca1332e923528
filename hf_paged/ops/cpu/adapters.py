"""The LoRA adapters of described layers, as the native layer stack takes them."""

from torch import Tensor

from hf_paged.ops.cpu import structs, weights
from hf_paged.ops.low_rank import is_plain_term
from hf_paged.ops.operands import MLP, Layer, Linear, LowRank


def sites(layer: Layer) -> list[Linear | None]:
    """The linears that can have adapters, in the order of the sites in csrc/cpu/operands.h."""
    projections = layer.attention.projections
    spare = [None] * (structs.MAX_PROJECTIONS - len(projections))
    mlp = layer.mlp[:3] if isinstance(layer.mlp, MLP) else (None, None, None)
    return [*projections, *spare, layer.attention.output, *mlp]


def terms_at(site: Linear | None, name: str | None) -> tuple[LowRank, ...]:
    return site.adapters.get(name, ()) if site and site.adapters else ()


def can_read(term: LowRank, site: Linear) -> bool:
    return isinstance(term.a.weight, Tensor) and weights.is_native(term.a.weight) and is_plain_term(term, site)


def struct(term: LowRank) -> structs.Struct:
    a, b = term.a.weight, term.b.weight
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
    addresses = a.data_ptr(), b.data_ptr(), structs.address(term.b.bias)
    return *addresses, structs.DTYPE_CODES[a.dtype], a.shape[0], term.scale
