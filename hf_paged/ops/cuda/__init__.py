"""The CUDA backend."""

from hf_paged.ops.cuda.backend import CudaOps

__all__ = ["CudaOps"]
