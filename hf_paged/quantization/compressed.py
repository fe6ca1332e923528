"""The compressed-tensors format: its config, and the tensors that stand for one weight. It needs no other library.

`weight_packed` is our uint8 codes seen as int32. The W8A8 scheme stores int8 values as `weight` instead.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_paged.ops.quantized import GROUP_COLUMNS, QuantizedWeight
from hf_paged.quantization.rounding import packed

METHOD = "compressed-tensors"
PARTS = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape")
_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")


def is_readable(config: Any) -> bool:
    """Whether a `quantization_config` dict describes nothing but plain weights of 8 or 4 bits. A scheme for 8-bit
    activations can be left out, since the kernels round them in their own, finer way."""
    if not isinstance(config, dict) or config.get("quant_method") != METHOD:
        return False
    is_sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or config.get("transform_config") or config.get("kv_cache_scheme"):
        return False
    groups = list((config.get("config_groups") or {}).values())
    return bool(groups) and all(_is_readable_group(group, config.get("format")) for group in groups)


def read_weight(parts: Mapping[str, Tensor], dtype: torch.dtype) -> QuantizedWeight:
    """From a module's tensors, by the names in `PARTS`. It shares their memory where it can."""
    if "weight_packed" in parts:
        codes, width = parts["weight_packed"].detach().view(torch.uint8), int(parts["weight_shape"][1])
        bits = 8 if codes.shape[1] >= width else 4
        codes = codes[:, : width * bits // 8].contiguous()  # A row is padded to whole words.
    else:
        codes, bits = packed(parts["weight"].detach(), 8), 8
    scales, zeros = parts["weight_scale"].detach().to(dtype), parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:  # Packed along the rows.
        columns = zeros.detach().T.contiguous().view(torch.uint8)
        zeros = QuantizedWeight(columns, scales, None, bits).values()[:, : len(codes)].T
    zeros = per_row(zeros, len(codes)).to(torch.int8) if zeros is not None and zeros.any() else None
    return QuantizedWeight(codes, per_row(scales, len(codes)), zeros, bits)


def per_row(numbers: Tensor, num_rows: int) -> Tensor:
    """Scales or zeros as `[rows, groups]`, also if the whole matrix has one."""
    return numbers.detach().reshape(1 if numbers.numel() == 1 else num_rows, -1).expand(num_rows, -1).contiguous()


def suits_kernels(weight: QuantizedWeight) -> bool:
    return weight.group_size % GROUP_COLUMNS == 0 and weight.group_size * weight.scales.shape[-1] == weight.shape[-1]


def written_weight(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The reverse of `read_weight`."""
    parts = {
        "weight_packed": weight.codes.contiguous().view(torch.int32),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.shape, device="cpu"),
    }
    if weight.zeros is not None:
        columns = torch.nn.functional.pad(weight.zeros.T, (0, -len(weight) % (32 // weight.bits))).contiguous()
        parts["weight_zero_point"] = packed(columns, weight.bits).view(torch.int32).T
    return parts


def written_config(weights: Mapping[str, QuantizedWeight], ignored: list[str]) -> dict[str, Any]:
    """For these weights, by the names of their modules. The commonest kind is that of every `Linear`."""
    is_by_row = all(weight.scales.shape[1] == 1 for weight in weights.values())
    kinds = {name: _Kind(x.bits, None if is_by_row else x.group_size, x.zeros is None) for name, x in weights.items()}
    groups = {}
    for index, (kind, _) in enumerate(Counter(kinds.values()).most_common() or [(_Kind(8, None, True), 0)]):
        groups[f"group_{index}"] = {
            "targets": [name for name in kinds if kinds[name] == kind] if index else ["Linear"],
            "weights": kind._asdict() | {"type": "int", "strategy": "group" if kind.group_size else "channel"},
            "input_activations": None,
            "output_activations": None,
            "format": "pack-quantized",
        }
    return {
        "quant_method": METHOD,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


class _Kind(NamedTuple):
    num_bits: int
    group_size: int | None
    symmetric: bool


def _is_readable_group(group: Any, default_format: Any) -> bool:
    if not isinstance(group, dict) or group.get("output_activations"):
        return False
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    return (
        (group.get("format") or default_format) in _FORMATS
        and weights.get("type") == "int"
        and weights.get("num_bits") in (4, 8)
        and weights.get("strategy") in ("tensor", "channel", "group")
        # The other orders scatter a group's weights over the row.
        and weights.get("actorder") in (None, False, "weight", "static")
        and (not inputs or (inputs.get("type"), inputs.get("num_bits")) == ("int", 8))
    )
