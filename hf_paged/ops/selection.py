"""Which backend serves a cache."""

import warnings
from functools import cache

import torch

from hf_paged.ops.interface import DTYPES, Ops
from hf_paged.ops.reference import ReferenceOps
from hf_paged.ops.selfcheck import HeadShape, find_mismatch


def select_ops(backend: str, devices: set[torch.device], shape: HeadShape) -> Ops:
    """`auto` settles for the reference backend, with a warning, where a named backend raises."""
    if backend == "reference":
        return ReferenceOps()
    kinds = sorted({device.type for device in devices})
    where = " and ".join(kinds)
    if backend not in ("auto", where):
        raise ValueError(f"backend={backend!r} cannot serve a model on {where}; move the model or use backend='auto'")
    try:
        ops = native_ops(where)
        obstacle = ops.unsupported(shape.dtype, shape.head_dim, shape.block_size)
        if shape.dtype not in DTYPES:
            obstacle = f"the kernels take float32, bfloat16 and float16, not {shape.dtype}"
    except (ImportError, LookupError) as error:
        obstacle = str(error)
    if obstacle:
        if backend != "auto":
            raise ValueError(f"backend={backend!r} cannot serve this model: {obstacle}. Use backend='auto'")
        warnings.warn(f"hf_paged is using its slower reference backend: {obstacle}", stacklevel=2)
        return ReferenceOps()
    if where == "cuda":
        for device in devices:
            if mismatch := _first_use_mismatch(device, shape):
                warnings.warn(
                    f"HF_PAGED'S CUDA KERNELS FAILED THEIR CHECK ON {device}: {mismatch}. The slower reference backend "
                    "serves instead. Please report this with the output of `hf-paged check`.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return ReferenceOps()
    return ops


def native_ops(device_type: str) -> Ops:
    if device_type == "cpu":
        from hf_paged.ops.cpu import CpuOps

        return CpuOps()
    if device_type == "cuda":
        from hf_paged.ops.cuda import CudaOps

        return CudaOps()
    raise LookupError(f"there are no kernels for a model on {device_type}")


@cache
def _first_use_mismatch(device: torch.device, shape: HeadShape) -> str | None:
    return find_mismatch(native_ops(device.type), device, shape)
