"""The CUDA backend's matmuls: which products go to our kernels, and which stay with torch."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.ops import checks
from hf_paged.ops.cuda import structs
from hf_paged.ops.cuda.launcher import CudaLauncher
from hf_paged.ops.operands import DTYPES, Activation, Linear
from hf_paged.ops.quantized import QuantizedWeight

_MAX_EXPANDED_WEIGHTS = 1 << 24  # At a time, so that a quantized head never stands whole in floats.
# Up to this many, a matmul takes the time of reading its weights, and ours joins several. With more, cuBLAS should win.
_FEW_ROWS = 32
# Our grouped matmul reads an expert's weights once for this many rows. With more on average, tensor cores should win.
_FEW_ROWS_PER_EXPERT = 4
# Our quantized matmul reads the rows again for every 16 outputs. With more, that moves more bytes than expanding the
# weights does.
_FEW_QUANTIZED_ROWS = 32


class CudaMatmuls(CudaLauncher):
    def linear(self, hidden: Tensor, linear: Linear) -> Tensor:
        if self._takes_few_rows(hidden, (linear,)):
            return self._launch_linear(hidden, (linear,), hidden.dtype)
        output = self._quantized_linear(hidden, linear, wants_float32=False)
        return super().linear(hidden, linear) if output is None else output

    def linears(self, hidden: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
        if not (1 < len(linears) <= structs.LINEAR_PARTS and self._takes_few_rows(hidden, linears)):
            return super().linears(hidden, linears)
        output = self._launch_linear(hidden, linears, hidden.dtype)
        return output.split_with_sizes([len(linear.weight) for linear in linears], dim=-1)

    def gated_linear(self, hidden: Tensor, gate: Linear, up: Linear, activation: Activation) -> Tensor:
        if not (self._takes_few_rows(hidden, (gate, up)) and len(gate.weight) == len(up.weight)):
            return super().gated_linear(hidden, gate, up, activation)
        return self._launch_linear(hidden, (gate, up), hidden.dtype, activation)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        if self._takes_few_rows(hidden, (head,)):
            return self._launch_linear(hidden, (head,), torch.float32)
        # Torch refuses a float32 result while it is allowed to sum in float16.
        sums_in_float16 = hidden.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        can_widen = head.bias is None and not sums_in_float16
        if isinstance(head.weight, Tensor) and can_widen and self._is_16_bit_product(hidden, (head,)):
            output = torch.mm(hidden.reshape(-1, hidden.shape[-1]), head.weight.T, out_dtype=torch.float32)
            return output.view(*hidden.shape[:-1], -1)
        quantized = self._quantized_linear(hidden, head, wants_float32=True)
        return super().logits(hidden, head) if quantized is None else quantized.float()

    def max_grouped_rows(self, experts: Linear) -> int:
        weight, bias, _ = experts
        like = torch.empty((1, weight.shape[2]), dtype=weight.dtype, device=weight.device)
        if isinstance(weight, QuantizedWeight):
            return _FEW_QUANTIZED_ROWS * len(weight) * self._takes_quantized(like, weight, bias, *weight.shape[:2])
        if not (like.dtype in DTYPES and checks.is_plain_linear(experts, like, *weight.shape)):
            return 0
        return sys.maxsize if self._torch_has_grouped_kernel(weight) else _FEW_ROWS_PER_EXPERT * len(weight)

    def grouped_linear(self, hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
        if isinstance(experts.weight, QuantizedWeight):
            return self._quantized_experts(hidden, group_starts, experts.weight, experts.bias)
        num_experts, out_features, _ = experts.weight.shape
        plain = checks.is_plain_activation(hidden, self._device_type) and hidden.dim() == 2
        if not (plain and checks.is_plain_linear(experts, hidden, num_experts, out_features, hidden.shape[1])):
            return super().grouped_linear(hidden, group_starts, experts)
        checks.check_tensor("group_starts", group_starts, hidden.device, torch.int32, (num_experts + 1,))
        if len(hidden) > _FEW_ROWS_PER_EXPERT * num_experts:
            if self._torch_has_grouped_kernel(experts.weight):
                return _torch_grouped_linear(hidden, group_starts, experts.weight, experts.bias)
            return super().grouped_linear(hidden, group_starts, experts)
        rows = checks.as_rows(hidden, hidden.shape[1])
        output = self._empty((len(rows), out_features), rows.dtype, rows.device)
        weights = experts.weight.data_ptr(), num_experts, out_features, *experts.weight.stride()
        self._launch(
            "grouped_linear", rows.device, structs.row_shape(rows), structs.rows(rows), group_starts.data_ptr(),
            weights, structs.rows(experts.bias), output.data_ptr(),
        )  # fmt: skip
        return output

    def _quantized_linear(self, hidden: Tensor, linear: Linear, wants_float32: bool) -> Tensor | None:
        """None if the kernels do not take these operands."""
        weight, bias, _ = linear
        if not isinstance(weight, QuantizedWeight):
            return None
        if torch.is_autocast_enabled(hidden.device.type):
            dtype = torch.get_autocast_dtype(hidden.device.type)
            hidden, weight = hidden.to(dtype), replace(weight, activation_dtype=dtype)
            bias = None if bias is None else bias.to(dtype)
        if not self._takes_quantized(hidden, weight, bias, len(weight)):
            return None
        rows = checks.as_rows(hidden, hidden.shape[-1])
        if len(rows) <= _FEW_QUANTIZED_ROWS:
            output = self._launch_quantized(rows, None, weight, bias, torch.float32 if wants_float32 else rows.dtype)
        else:
            output = self._multiply_expanded(rows, weight, bias)
        return output.view(*hidden.shape[:-1], len(weight))

    def _quantized_experts(
        self, hidden: Tensor, group_starts: Tensor, weight: QuantizedWeight, bias: Tensor | None
    ) -> Tensor:
        if hidden.dim() == 2 and self._takes_quantized(hidden, weight, bias, *weight.shape[:2]):
            checks.check_tensor("group_starts", group_starts, hidden.device, torch.int32, (len(weight) + 1,))
            if len(hidden) <= _FEW_QUANTIZED_ROWS * len(weight):
                return self._launch_quantized(hidden, group_starts, weight, bias, hidden.dtype)
        return super().grouped_linear(hidden, group_starts, Linear(weight, bias))

    def _takes_quantized(self, hidden: Tensor, weight: QuantizedWeight, bias: Tensor | None, *outputs: int) -> bool:
        """A bias or scales that are being trained need torch's gradients."""
        activations = (hidden, weight.scales) if bias is None else (hidden, weight.scales, bias)
        return (
            all(checks.is_plain_activation(tensor, self._device_type) for tensor in activations)
            and checks.is_plain_quantized(Linear(weight, bias), hidden, *outputs, hidden.shape[-1])
            and structs.is_aligned(weight.codes, *weight.codes.stride()[:-1])
        )

    def _launch_quantized(
        self, rows: Tensor, group_starts: Tensor | None, weight: QuantizedWeight, bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        rows, output = structs.aligned(rows), self._empty((len(rows), weight.shape[-2]), dtype, rows.device)
        self._launch(
            "quantized_linear", rows.device, DTYPES.index(rows.dtype), structs.rows(rows), len(rows),
            structs.address(group_starts), len(weight), structs.quantized_weights(weight), structs.rows(bias),
            output.data_ptr(), dtype == torch.float32,
        )  # fmt: skip
        return output

    def _multiply_expanded(self, rows: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        (out_features, in_features), dtype, device = weight.shape, rows.dtype, rows.device
        # Whole multiples of 64 outputs keep each part of the result aligned for cuBLAS.
        step = min(max(_MAX_EXPANDED_WEIGHTS // in_features // 64, 1) * 64, out_features)
        expanded = self._empty((step, in_features), dtype, device)
        output = self._empty((len(rows), out_features), dtype, device)
        for start in range(0, out_features, step):
            outputs = slice(start, start + step)
            part = weight[outputs]
            self._launch(
                "dequantize", device, DTYPES.index(dtype), structs.quantized_weights(part), expanded.data_ptr()
            )
            if bias is None:
                torch.mm(rows, expanded[: len(part)].T, out=output[:, outputs])
            else:
                torch.addmm(bias[outputs], rows, expanded[: len(part)].T, out=output[:, outputs])
        return output

    def _torch_has_grouped_kernel(self, weight: Tensor) -> bool:
        """Elsewhere torch's grouped matmul refuses, or waits for the device and loops over the experts."""
        return (
            weight.dtype == torch.bfloat16
            and self._capability(weight.device)[0] in (9, 10)
            and len(weight) < 1024
            and structs.is_aligned(weight, *weight.shape[1:], weight.stride(0), max(weight.stride()[1:]))
        )

    def _is_16_bit_product(self, hidden: Tensor, linears: Sequence[Linear]) -> bool:
        """Whether all operands are ordinary memory of one type that tensor cores take, and want no gradient."""
        return (
            checks.is_plain_activation(hidden, self._device_type)
            and not checks.is_cast_by_autocast(hidden)
            and all(checks.is_plain_linear(x, hidden, x.weight.shape[0], hidden.shape[-1]) for x in linears)
            and not (torch.is_grad_enabled() and any(map(_wants_gradient, linears)))
            and self._has_tensor_cores(hidden.dtype, hidden.device)
        )

    def _takes_few_rows(self, hidden: Tensor, linears: Sequence[Linear]) -> bool:
        return (
            hidden.shape[:-1].numel() <= _FEW_ROWS
            and self._is_16_bit_product(hidden, linears)
            and all(structs.has_aligned_rows(cast(Tensor, linear.weight)) for linear in linears)
        )

    def _launch_linear(
        self, hidden: Tensor, linears: Sequence[Linear], dtype: torch.dtype, gate: Activation | None = None
    ) -> Tensor:
        rows = structs.aligned(checks.as_rows(hidden, hidden.shape[-1]))
        width = sum(len(linear.weight) for linear in linears[: 1 if gate else None])
        output = self._empty((*hidden.shape[:-1], width), dtype, rows.device)
        self._launch(
            "linear", rows.device, structs.row_shape(rows), structs.rows(rows), *structs.linear_parts(linears),
            gate is not None, structs.ACTIVATIONS.index(gate) if gate else 0, output.data_ptr(), width,
            dtype == torch.float32,
        )  # fmt: skip
        return output


def _wants_gradient(linear: Linear) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in (linear.weight, linear.bias))


def _torch_grouped_linear(hidden: Tensor, group_starts: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = functional.grouped_mm(structs.aligned(hidden.contiguous()), weight.mT, offs=group_starts[1:])
    if bias is not None:
        rows = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)
        output += bias[torch.searchsorted(group_starts[1:-1], rows, right=True)]
    return output
