"""Every build of the CPU kernels: on the processor where it can run them, and otherwise emulated."""

import functools
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest

from hf_paged.ops.cpu import CpuOps, supported_isas

ROOT = Path(__file__).parents[2]
EMULATED = [isa for isa in ("avx512bf16", "avx512") if isa not in supported_isas()]

# Compiling the emulation takes most of a minute.
BUILDS = [*supported_isas(), *(pytest.param(isa, id=f"emulated-{isa}", marks=pytest.mark.slow) for isa in EMULATED)]


@functools.cache
def _emulated_module():
    with mock.patch.object(sys, "path", [str(ROOT / "csrc"), *sys.path]):
        from build_tools import cpu, ninja_build

    flags = ["-O1", "-Wno-psabi", f"-I{Path(__file__).parent / 'emulated_avx512'}"]
    if "avx2" in supported_isas():
        flags += ["-mavx2", "-mfma"]  # Only to run faster.
    library = ninja_build.build(cpu.emulated_extension(EMULATED, flags), ROOT / "build" / "emulated_avx512")
    spec = importlib.util.spec_from_file_location("emulated._cpu", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def ops_for(isa):
    return CpuOps(isa, _emulated_module() if isa in EMULATED else None)
