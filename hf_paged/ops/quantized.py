"""A weight of small integers, in the layouts in which checkpoints store it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

GROUP_COLUMNS = 32  # The kernels take groups that are multiples of this.
# A product expands so many weights at a time, so that a head never stands whole in floats. A CPU's fit in its cache.
_EXPANDED_ON_CPU, _EXPANDED_ELSEWHERE = 1 << 20, 1 << 24


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """`[..., out_features, in_features]` of `(value - zero) * scale`. A leading dimension is for experts.

    int8 codes are the values themselves. uint8 codes are `value + 2 ** (bits - 1)`, and of two in a byte the first is
    in the low half. Each row is cut into equal groups, which have a scale and a zero each.
    """

    codes: Tensor  # [..., out_features, in_features * bits / 8]
    scales: Tensor  # [..., out_features, groups], in any float dtype
    zeros: Tensor | None  # int8, in the shape of `scales`
    bits: int  # 8 or 4
    activation_dtype: torch.dtype | None = None  # Of the bias and the inputs, if not that of `scales`.

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits))

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        return self.activation_dtype or self.scales.dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.codes, self.scales) if self.zeros is None else (self.codes, self.scales, self.zeros)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "QuantizedWeight":
        """Some experts or rows. The index must leave the last dimension whole."""
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    def detach(self) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros.detach()
        return replace(self, codes=self.codes.detach(), scales=self.scales.detach(), zeros=zeros)

    def values(self) -> Tensor:
        """As int8, one a weight."""
        if self.codes.dtype == torch.int8:
            return self.codes
        if self.bits == 8:
            return (self.codes ^ 128).view(torch.int8)
        return torch.stack((self.codes & 15, self.codes >> 4), dim=-1).flatten(-2).view(torch.int8).sub_(8)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        # Differences of codes are exact in every float dtype, so the product is the only rounding.
        groups = self.values().unflatten(-1, (-1, self.group_size)).to(torch.promote_types(dtype, self.scales.dtype))
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(-2).to(dtype)


Weight = Tensor | QuantizedWeight


def expanded_linear(hidden: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Torch's `linear`, on a few of the weight's rows at a time."""
    step = max(1, (_EXPANDED_ON_CPU if hidden.is_cpu else _EXPANDED_ELSEWHERE) // weight.shape[1])
    parts = [
        functional.linear(hidden, weight[rows].dequantize(), None if bias is None else bias[rows])
        for rows in (slice(start, start + step) for start in range(0, len(weight), step))
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
