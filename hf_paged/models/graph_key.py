"""Whether a model's forward may be captured in a CUDA graph, and for how long that graph then stays right."""

from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from hf_paged.models.inspection import hook_ids, is_stock
from hf_paged.models.parts import settings_of
from hf_paged.models.rope import is_rotary
from hf_paged.quantization.foreign import inner_tensors, torchao_weight

if TYPE_CHECKING:
    from hf_paged.models.paged_model import PagedModel


def graph_key(model: "PagedModel") -> tuple[Any, ...] | None:
    """All that a graph depends on besides its inputs, or None if there must be no graph.

    Stock code can learn a step's values only from the device. If it waits for one, the capture fails.
    """
    if model.spec.states or model.plain_rope_length == 0 or not model.forward.is_unobserved:
        return None
    modules = list(model.lora.modules.values())
    weights = [x for part in modules + model.lora.parts for x in part._parameters.values() if x is not None]
    wrapped = [x for x in weights if hasattr(x, "__tensor_flatten__")]
    if not all(map(_is_read_in_place, wrapped)):
        return None
    others = list(model.buffers)
    if model.slow_layers:
        if not all(is_stock(x) and not hook_ids(x) for x in modules if x not in model.lora.linears):
            return None
        others += [x for part in modules for x in vars(part).values() if isinstance(x, Tensor)]
    addresses = [x.data_ptr() for tensor in chain(weights, others) for x in inner_tensors(tensor)]
    adapters = [
        (name, cast(Tensor, term.a.weight).data_ptr(), len(term.a.weight), term.a.weight.dtype, term.scale)
        for linear in model.lora.linears.values()
        for name, terms in (linear.adapters or {}).items()
        for term in terms
    ]
    rotaries = [settings_of(x) for x in modules if is_rotary(x)]
    return model.findings, addresses, adapters, rotaries, torch.backends.cuda.matmul.fp32_precision


def _is_read_in_place(weight: Tensor) -> bool:
    """Of another library's quantized weight. A copy of its scales would not last as long as the graph, and the
    library's own matmul may scale all rows together, padding included."""
    own, read = {x.data_ptr() for x in inner_tensors(weight)}, torchao_weight(weight)
    return read is not None and all(x.data_ptr() in own for x in read.tensors)
