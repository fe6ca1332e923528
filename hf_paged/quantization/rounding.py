"""Rounding weights to 8 or 4 bits, with no calibration data."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_paged.ops.quantized import GROUP_COLUMNS, QuantizedWeight

# So many weights are rounded at a time. Their float32 copies then stay in the processor's cache.
_CHUNK = 1 << 18


class Precision(NamedTuple):
    bits: int
    group_size: int


class Scheme(NamedTuple):
    """Its groups are halved until they divide the model's rows."""

    name: str
    layers: Precision
    sensitive: Precision  # Of the few weights whose errors cost the most.


_INT8 = Precision(8, 128)
SCHEMES = {x.name: x for x in (Scheme("int8", _INT8, _INT8), Scheme("int4", Precision(4, GROUP_COLUMNS), _INT8))}


def scheme_named(name: Any) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"unknown quantization scheme {name!r}; use {' or '.join(map(repr, SCHEMES))}")
    return SCHEMES[name]


def precision_of(weight: QuantizedWeight) -> Precision:
    return Precision(weight.bits, weight.group_size)


def empty_weight(
    shape: tuple[int, ...], precision: Precision, dtype: torch.dtype, device: torch.device, has_zeros: bool = False
) -> QuantizedWeight:
    *rows, width = shape
    codes = torch.empty((*rows, width * precision.bits // 8), dtype=torch.uint8, device=device)
    scales = torch.empty((*rows, width // precision.group_size), dtype=dtype, device=device)
    zeros = torch.zeros_like(scales, dtype=torch.int8) if has_zeros else None
    return QuantizedWeight(codes, scales, zeros, precision.bits)


def rounded(weight: Tensor, precision: Precision) -> QuantizedWeight:
    """Of `[..., out_features, in_features]`, with any strides."""
    result = empty_weight(weight.shape, precision, weight.dtype, weight.device)
    round_into(result, weight.detach().__getitem__)
    return result


def round_into(target: QuantizedWeight, read: Callable[[tuple[Any, ...]], Tensor]) -> None:
    """`read` gives the weights at an index of some whole rows."""
    with torch.no_grad(), torch.autocast(target.device.type, enabled=False):
        for index in row_chunks(target.shape, _CHUNK if target.codes.is_cpu else 64 * _CHUNK):
            _round_rows(target[index], read(index))
    if target.zeros is not None:
        target.zeros.zero_()


def row_chunks(shape: torch.Size, num_weights: int) -> Iterator[tuple[Any, ...]]:
    """Indices of whole rows, each of about so many weights."""
    step = max(1, num_weights // shape[-1])
    for expert in [(x,) for x in range(shape[0])] if len(shape) == 3 else [()]:
        for start in range(0, shape[-2], step):
            yield *expert, slice(start, start + step)


def packed(values: Tensor, bits: int) -> Tensor:
    """The uint8 codes of int8 values."""
    codes = values.view(torch.uint8) + (1 << bits - 1)
    return codes if bits == 8 else codes[..., ::2].add(codes[..., 1::2], alpha=16)


def _round_rows(target: QuantizedWeight, rows: Tensor) -> None:
    """The codes reach one further below zero than above, so a scale takes the sign that sends the largest weight
    there. At 8 bits the scale is that weight over a power of two, so rounding the result again changes nothing."""
    groups = rows.to(target.device, torch.float32).contiguous().unflatten(-1, (-1, target.group_size))
    lowest = -(1 << target.bits - 1)
    least, most = groups.amin(-1), groups.amax(-1)
    peaks = torch.where(most > -least, most, least)
    scales = (peaks / lowest).to(target.scales.dtype).float()
    values = (groups * _inverse(scales)).round_().clamp_(lowest, -lowest - 1)
    target.codes.copy_(packed(values.flatten(-2).to(torch.int8), target.bits))
    if target.bits == 4:  # The scale with the least squared error for these codes.
        squares = torch.linalg.vector_norm(values, dim=-1).square_().clamp_(min=1)
        scales = values.mul_(groups).sum(-1) / squares
    target.scales.copy_(scales)


def _inverse(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(0, 0, 0)[..., None]
