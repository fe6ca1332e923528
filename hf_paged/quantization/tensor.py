"""A quantized weight as a tensor, for code that expects a plain one: a model's own `forward`, PEFT, a user's script."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from hf_paged.notices import warn
from hf_paged.ops.quantized import QuantizedWeight, expanded_linear
from hf_paged.quantization.rounding import precision_of, round_into, rounded, row_chunks

aten = torch.ops.aten
_CHUNK = 1 << 20  # So many weights are expanded at a time.
_PRODUCTS = (functional.linear, torch.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class _View(NamedTuple):
    operation: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __call__(self, tensor: Tensor) -> Any:
        return self.operation(tensor, *self.arguments)


class QuantizedTensor(Tensor):
    """Has no memory of its own. An operation expands the weights that it needs and forgets them, and one that writes
    rounds its result into the codes.

    A view only notes how it was taken. So what autograd keeps for the backward pass is still the codes.
    """

    weight: QuantizedWeight
    views: tuple[_View, ...]

    @staticmethod
    def __new__(cls: Any, weight: QuantizedWeight, views: tuple[_View, ...] = ()) -> Any:
        like = _viewed(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), views)
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=weight.device
        )
        self.weight, self.views = weight, views
        return self

    @classmethod
    def of(cls, weight: QuantizedWeight, is_transposed: bool) -> "QuantizedTensor":
        return cls(weight, (_View(torch.transpose, (-1, -2)),) if is_transposed else ())

    def dequantize(self) -> Tensor:
        dense = torch.empty(self.weight.shape, dtype=self.weight.dtype, device=self.device)
        for index in row_chunks(dense.shape, _CHUNK):
            dense[index] = self.weight[index].dequantize()
        return _viewed(dense, self.views)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """The module's own parameters change, so this also resizes an embedding."""
        if isinstance(value, QuantizedTensor) and value.weight.codes.data_ptr() == self.weight.codes.data_ptr():
            return
        value = value.dequantize() if isinstance(value, QuantizedTensor) else value
        if value.shape == self.shape:
            _warn_of_rounding()
        new = rounded(value.mT if self.views else value, precision_of(self.weight))
        self.weight.codes.data, self.weight.scales.data = new.codes, new.scales
        if self.weight.zeros is not None:
            self.weight.zeros.data = torch.zeros_like(new.scales, dtype=torch.int8)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor(shape={tuple(self.shape)}, bits={self.weight.bits}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _PRODUCTS:
                args = tree_map_only(QuantizedTensor, _as_autocast_would, args)
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode an operation such as `linear` arrives whole.
        if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = args[0] if isinstance(args[0], QuantizedTensor) else None
        if first is not None and operation.is_view:
            return first._view(_View(operation, tuple(args[1:])))
        if first is not None and operation is aten.embedding.default and not first.views:
            return look_up(first.weight, args[1])
        if operation in (aten.mm.default, aten.addmm.default) and not kwargs and _is_linear(*args):
            return expanded_linear(args[-2], args[-1].weight, *args[:-2])
        if operation._schema.is_mutable:
            return _write(operation, args, kwargs)
        args, kwargs = tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, (args, kwargs))
        return operation(*args, **kwargs)

    def _view(self, view: _View) -> Any:
        operation, arguments = view
        if operation in (aten.detach.default, aten.alias.default):
            return QuantizedTensor(self.weight, self.views)
        # One expert, or some rows, must not cost the expansion of all the others.
        if not self.views and operation is aten.slice.Tensor and arguments and arguments[0] == 0:
            return QuantizedTensor(self.weight[slice(*(*arguments[1:], None, None)[:3])])
        is_of_experts = len(self.weight.shape) == 3 and (not self.views or _is_transpose(self))
        if is_of_experts and operation is aten.select.int and arguments[0] == 0:
            return QuantizedTensor.of(self.weight[arguments[1]], is_transposed=bool(self.views))
        result = view(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta"))
        if isinstance(result, Tensor):
            return QuantizedTensor(self.weight, (*self.views, view))
        parts = (_View(type(result).__getitem__, (index,)) for index in range(len(result)))
        return [QuantizedTensor(self.weight, (*self.views, view, part)) for part in parts]


def look_up(weight: QuantizedWeight, token_ids: Tensor) -> Tensor:
    """The rows of an embedding."""
    codes, scales, *zeros = (functional.embedding(token_ids, tensor) for tensor in weight.tensors)
    return replace(weight, codes=codes, scales=scales, zeros=next(iter(zeros), None)).dequantize()


def _viewed(tensor: Tensor, views: tuple[_View, ...]) -> Tensor:
    for view in views:
        tensor = view(tensor)
    return tensor


def _as_autocast_would(tensor: QuantizedTensor) -> Tensor:
    """Autocast's own cast would be an expanded copy, which autograd would keep."""
    kind = tensor.device.type
    if not torch.is_autocast_enabled(kind):
        return tensor
    return QuantizedTensor(replace(tensor.weight, activation_dtype=torch.get_autocast_dtype(kind)), tensor.views)


def _is_transpose(tensor: QuantizedTensor) -> bool:
    like = torch.empty(tensor.weight.shape, device="meta").mT
    return (tensor.shape, tensor.stride(), tensor.dtype) == (like.shape, like.stride(), tensor.weight.dtype)


def _is_linear(*operands: Tensor) -> bool:
    *plain, last = operands
    has_plain_bias = len(plain) == 1 or plain[0].shape == last.shape[1:]
    is_last_alone = isinstance(last, QuantizedTensor) and not any(isinstance(x, QuantizedTensor) for x in plain)
    return is_last_alone and has_plain_bias and _is_transpose(last)  # type: ignore[arg-type]


def _write(operation: Any, args: Any, kwargs: Any) -> Any:
    names = [argument.name for argument in operation._schema.arguments]
    changed = {x.name for x in operation._schema.arguments if x.alias_info and x.alias_info.is_write}
    written: list[tuple[QuantizedWeight, Tensor]] = []

    def expand(name: str, argument: Any) -> Any:
        def expanded(tensor: QuantizedTensor) -> Tensor:
            whole = QuantizedTensor(tensor.weight).dequantize()
            if name in changed:
                written.append((tensor.weight, whole))
            return _viewed(whole, tensor.views)

        return tree_map_only(QuantizedTensor, expanded, argument)

    result = operation(*map(expand, names, args), **{name: expand(name, x) for name, x in kwargs.items()})
    for weight, whole in written:
        _warn_of_rounding()
        round_into(weight, whole.__getitem__)
    return args[0] if names[0] in changed and result is not None else result


def _warn_of_rounding() -> None:
    warn(
        "a quantized weight was changed in place and rounded again, which can lose a small change such as a merged "
        "LoRA; change the weights before you quantize them, or leave the adapter unmerged"
    )
