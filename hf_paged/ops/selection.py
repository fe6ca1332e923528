"""Which backend serves a cache."""

from collections.abc import Iterable
from functools import cache

import torch

from hf_paged.notices import warn
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import DTYPES
from hf_paged.ops.reference import ReferenceOps
from hf_paged.ops.selfcheck import HeadShape, find_mismatch


def select_ops(
    backend: str, devices: set[torch.device], dtype: torch.dtype, block_size: int, shapes: Iterable[HeadShape]
) -> Ops:
    """`auto` settles for the reference backend, with a warning, where a named backend raises.

    `shapes` are those of the attention layers, of which there may be none.
    """
    if backend == "reference":
        return ReferenceOps()
    kinds = sorted({device.type for device in devices})
    where = " and ".join(kinds)
    if backend not in ("auto", where):
        raise ValueError(f"backend={backend!r} cannot serve a model on {where}; move the model or use backend='auto'")
    distinct = tuple(sorted(set(shapes)))
    try:
        ops = native_ops(where)
        obstacles = (ops.unsupported(dtype, shape.key_dim, shape.value_dim, block_size) for shape in distinct)
        obstacle = next(filter(None, obstacles), None)
        if dtype not in DTYPES:
            obstacle = f"the kernels take float32, bfloat16 and float16, not {dtype}"
    except (ImportError, LookupError) as error:
        obstacle = str(error)
    if obstacle:
        if backend != "auto":
            raise ValueError(f"backend={backend!r} cannot serve this model: {obstacle}. Use backend='auto'")
        warn(f"hf_paged is using its slower reference backend: {obstacle}")
        return ReferenceOps()
    if where == "cuda":
        for device in devices:
            if mismatch := _first_use_mismatch(device, dtype, block_size, distinct):
                warn(
                    f"HF_PAGED'S CUDA KERNELS FAILED THEIR CHECK ON {device}: {mismatch}. The slower reference backend "
                    "serves instead. Please report this with the output of `hf-paged check`.",
                    RuntimeWarning,
                )
                return ReferenceOps()
            if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
                warn(f"{device} has no tensor cores for bfloat16, so attention is slower; use dtype=torch.float16")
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
def _first_use_mismatch(
    device: torch.device, dtype: torch.dtype, block_size: int, shapes: tuple[HeadShape, ...]
) -> str | None:
    return find_mismatch(native_ops(device.type), device, dtype, block_size, shapes)
