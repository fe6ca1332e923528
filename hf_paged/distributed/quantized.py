"""Reading a quantized weight from a checkpoint, whether that stores it rounded or not, and cutting it for a rank."""

from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor

from hf_paged.distributed.checkpoint import Checkpoint, NotSliceable, Piece
from hf_paged.distributed.partition import Cut
from hf_paged.notices import warn
from hf_paged.ops.quantized import GROUP_COLUMNS, QuantizedWeight, Weight
from hf_paged.quantization.compressed import PARTS, read_weight, suits_kernels
from hf_paged.quantization.rounding import Precision, empty_weight, precision_of, round_into

_HOST = torch.device("cpu")


class CompressedCheckpoint(Checkpoint):
    """Shows the tensors that compressed-tensors stores for a weight as that one weight."""

    def __init__(self, paths: list[str]) -> None:
        super().__init__(paths)
        self._stored = Checkpoint(paths)
        self._parts: dict[str, dict[str, str]] = {}  # By the weight's name, and then by the names in `PARTS`.
        for module in [name.removesuffix("weight_scale") for name in self.paths if name.endswith(".weight_scale")]:
            parts = {part: module + part for part in PARTS if module + part in self.paths}
            if "weight" not in parts and not parts.keys() >= {"weight_packed", "weight_shape"}:
                raise OSError(f"the checkpoint has {module}weight_scale without its weight; save the model again")
            self._parts[f"{module}weight"] = parts
            for name in parts.values():
                self.paths[f"{module}weight"] = self.paths.pop(name)

    def shape(self, name: str) -> tuple[int, ...]:
        if stored := self._parts.get(name, {}).get("weight_shape"):
            return tuple(self._stored.read(stored, (), None, _HOST).tolist())
        return self._stored.shape(name)

    def first_float_dtype(self) -> torch.dtype:
        return self._stored.first_float_dtype()

    def read(self, name: str, index: tuple[slice, ...], dtype: torch.dtype | None, device: torch.device) -> Tensor:
        if name not in self._parts:
            return self._stored.read(name, index, dtype, device)
        return self.read_quantized(name, dtype or torch.float32, device).dequantize()[index].contiguous()

    def is_quantized(self, name: str) -> bool:
        return name in self._parts

    def read_quantized(self, name: str, dtype: torch.dtype, device: torch.device) -> QuantizedWeight:
        parts = {part: self._stored.read(stored, (), None, device) for part, stored in self._parts[name].items()}
        if "weight" in parts and parts["weight"].dtype != torch.int8:
            raise NotSliceable(f"{name} is not stored as integers")
        return read_weight(parts, dtype)


def read_stored(
    checkpoint: Checkpoint, pieces: list[Piece], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> QuantizedWeight | None:
    """None unless the checkpoint holds all the pieces quantized, alike, and in a way that the kernels take."""
    if not (isinstance(checkpoint, CompressedCheckpoint) and all(checkpoint.is_quantized(x.name) for x in pieces)):
        return None
    parts = [checkpoint.read_quantized(piece.name, dtype, device) for piece in pieces]
    if len(set(map(precision_of, parts))) > 1 or not all(suits_kernels(x) and x.shape[1] == shape[-1] for x in parts):
        warn(f"weights whose groups are no multiple of {GROUP_COLUMNS} are expanded; the kernels do not take them")
        return None
    if len(parts) == 1 and parts[0].shape == shape:
        return parts[0]
    whole = empty_weight(shape, precision_of(parts[0]), dtype, device, any(x.zeros is not None for x in parts))
    for piece, part in zip(pieces, parts, strict=True):
        for target, source in zip(whole[_rows_of(piece.box, 2)].tensors, part.tensors, strict=False):
            target.copy_(source)
    return whole


def read_rounded(
    checkpoint: Checkpoint, pieces: list[Piece], shape: torch.Size, is_transposed: bool, precision: Precision,
    dtype: torch.dtype, device: torch.device,
) -> QuantizedWeight:  # fmt: skip
    """It never holds more than a few rows at full size."""

    def swapped(sizes: Any) -> Any:
        return (*sizes[:-2], sizes[-1], sizes[-2]) if is_transposed else tuple(sizes)

    def read(name: str, index: tuple[Any, ...]) -> Tensor:
        part = checkpoint.read(name, swapped((*index, slice(None))), dtype, device)
        return part.mT if is_transposed else part

    whole = empty_weight(swapped(shape), precision, dtype, device)
    for name, box in pieces:
        if len(swapped(box)[-1]) != whole.shape[-1]:
            raise NotSliceable(f"{name} holds only a part of each row, and cannot be quantized as it loads")
        round_into(whole[_rows_of(swapped(box), len(checkpoint.shape(name)))], partial(read, name))
    return whole


def cut_weight(weight: QuantizedWeight, cut: Cut, is_transposed: bool) -> Weight:
    """A copy of a rank's part. Groups are split where the cut passes through them, so the values stay those of the
    whole model. If that makes them too small for the kernels, the part is expanded to the module's own layout."""
    last = len(weight.shape) - 1
    dim = {last: last - 1, last - 1: last}[cut.dim] if is_transposed else cut.dim
    if dim < last:
        return weight[(*[slice(None)] * dim, torch.tensor(cut.indices, device=weight.device))]
    (columns,) = cut.ranges
    if (size := gcd(weight.group_size, columns.start, columns.stop)) % GROUP_COLUMNS:
        dense = weight.dequantize()[..., columns.start : columns.stop]
        return (dense.mT if is_transposed else dense).contiguous()
    groups = torch.tensor(columns[::size], device=weight.device) // weight.group_size
    codes = weight.codes[..., columns.start * weight.bits // 8 : columns.stop * weight.bits // 8]
    zeros = None if weight.zeros is None else weight.zeros[..., groups]
    return replace(weight, codes=codes.clone(), scales=weight.scales[..., groups], zeros=zeros)


def _rows_of(box: Any, num_stored_dims: int) -> tuple[Any, ...]:
    """The index of a piece's rows in the model's tensor, without the dimension that one expert's lacks."""
    num_lacking = len(box) - num_stored_dims
    return tuple(x.start if dim < num_lacking else slice(x.start, x.stop) for dim, x in enumerate(box[:-1]))
