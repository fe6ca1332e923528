"""The CUDA backend's way to the extension, and to torch's devices and streams."""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hf_paged.ops.interface import Ops


class CudaLauncher(Ops):
    name = "cuda"
    _device_type = "cuda"

    def __init__(self) -> None:
        self._native = self._import_native()

    def _import_native(self) -> Any:
        return importlib.import_module("hf_paged._cuda")

    def _guard(self, device: torch.device) -> AbstractContextManager[Any]:
        """Makes the device current. The extension's runtime and torch's share that setting through the driver."""
        return torch.cuda.device(device.index)

    def _stream(self, device: torch.device) -> tuple[int, int]:
        """The device's index, and the handle of torch's current stream on it."""
        return device.index, torch.cuda.current_stream(device.index).cuda_stream

    def _capability(self, device: torch.device) -> tuple[int, int]:
        return torch.cuda.get_device_capability(device)

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Contiguous memory for a kernel to fill."""
        return torch.empty(shape, dtype=dtype, device=device)

    def _launch(self, kernel: str, device: torch.device, *fields: Any) -> None:
        """`fields` are those of the kernel's struct in csrc/cuda/api.h."""
        with self._guard(device):
            getattr(self._native, kernel)(self._stream(device), *fields)

    def _has_tensor_cores(self, dtype: torch.dtype, device: torch.device) -> bool:
        """For our kernels, which may have been compiled for an older card than this."""
        if dtype != torch.bfloat16:
            return dtype == torch.float16
        with self._guard(device):
            return self._native.compiled_arch(self._stream(device)[0]) >= 80
