"""The native CPU backend."""

from hf_paged.ops.cpu.backend import CpuOps, supported_isas

__all__ = ["CpuOps", "supported_isas"]
