"""What a model's code gets in place of one of its modules during a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.models.inspection import is_stock, readable_matrix
from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.quantization.tensor import look_up


class StandIn:
    """Its attributes are the module's own."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Kernel(StandIn):
    """For a module with one input. A call with any other arguments, or in another dtype, goes to the module."""

    def __init__(self, module: Any, kernel: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        super().__init__(module)
        self._kernel, self._dtype = kernel, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and args[0].dtype is self._dtype:
            return self._kernel(args[0])
        return self._module(*args, **kwargs)


class QuantizedEmbedding(StandIn):
    """Raises LookupError for any other module. The module itself gives the same rows, through more Python."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        is_plain = type(module).forward is nn.Embedding.forward and is_stock(module) and module.max_norm is None
        weight = readable_matrix(module, "weight", is_transposed=False) if is_plain else None
        if not isinstance(weight, QuantizedWeight):
            raise LookupError("it is not a plain embedding with quantized weights")
        self._weight = weight

    def forward(self, token_ids: Tensor) -> Tensor:
        return look_up(self._weight, token_ids)

    __call__ = forward
