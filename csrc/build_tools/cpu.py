"""The CPU extension: the kernels once for each instruction set, and the rest with no such flags."""

import platform
import subprocess
import tempfile
from pathlib import Path

from build_tools.ninja_build import CSRC, CXX, INCLUDES, NinjaExtension, Unit

# No contraction: a row must round alike in every tile shape, so the kernels fuse only where they say so.
_COMPILE = [*CXX, "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", *INCLUDES]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_X86_FLAGS = {"avx512bf16": [*_AVX512, "-mavx512bf16"], "avx512": _AVX512, "avx2": _AVX2}
# The quantized matmul is compiled once more with these, for the processors that have them.
_BYTE_DOT_FLAGS = {"avx512bf16": ["-mavx512vnni"], "avx512": ["-mavx512vnni"], "avx2": ["-mavxvnni"]}
_ARM_BYTE_DOT_FLAGS = {"portable": ["-march=armv8.2-a+dotprod"]}
_DEFINES = {
    "avx512bf16": ["-DHF_PAGED_LANES=16", "-DHF_PAGED_BF16_DOT"],
    "avx512": ["-DHF_PAGED_LANES=16"],
    "avx2": ["-DHF_PAGED_LANES=8"],
    "portable": ["-DHF_PAGED_LANES=4"],
}


def extension() -> NinjaExtension:
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    builds = {isa: flags for isa, flags in _X86_FLAGS.items() if x86 and _accepts(flags)}
    byte_dots = {
        isa: flags for isa, flags in (_BYTE_DOT_FLAGS if x86 else _ARM_BYTE_DOT_FLAGS).items() if _accepts(flags)
    }
    return _extension({**builds, "portable": []}, byte_dots, [])


def emulated_extension(isas: list[str], flags: list[str]) -> NinjaExtension:
    """For tests: these builds for any processor, with `flags` that find a stand-in for their intrinsics."""
    return _extension(dict.fromkeys(isas, flags), {"avx512bf16": []}, ["-DHF_PAGED_EMULATED"])


def _extension(builds: dict[str, list[str]], byte_dots: dict[str, list[str]], defines: list[str]) -> NinjaExtension:
    openmp = ["-fopenmp"] if _accepts(["-fopenmp"]) else []
    common = [*_COMPILE, *openmp, *defines, *(f"-DHF_PAGED_HAS_{isa.upper()}" for isa in builds)]
    units = [Unit(source.stem, source, common) for source in sorted((CSRC / "cpu").glob("*.cpp"))]
    for isa, flags in builds.items():
        command = [*_COMPILE, *flags, *_DEFINES[isa], f"-DHF_PAGED_ISA={isa}"]
        if isa in byte_dots:
            command.append("-DHF_PAGED_HAS_BYTE_DOT")
            with_dot = [*command, *byte_dots[isa], "-DHF_PAGED_BYTE_DOT"]
            units.append(Unit(f"quantized_dot_{isa}", CSRC / "cpu/kernels/quantized_matmul.cpp", with_dot))
        units += [Unit(f"{path.stem}_{isa}", path, command) for path in sorted((CSRC / "cpu/kernels").glob("*.cpp"))]
    python_symbols = ["-undefined", "dynamic_lookup"] if platform.system() == "Darwin" else []
    remedy = "It needs a C++17 compiler (set CXX to choose one) and Python's headers."
    return NinjaExtension("hf_paged._cpu", units, [*CXX, "-shared", *python_symbols], [*openmp, "-pthread"], remedy)


def _accepts(flags: list[str]) -> bool:
    """Whether the compiler builds and links a program with these flags."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "probe.cpp"
        source.write_text("#ifdef _OPENMP\n#include <omp.h>\n#endif\nint main() {}\n")
        try:
            return not subprocess.run([*CXX, *flags, source.name], cwd=folder, capture_output=True).returncode
        except OSError:  # No compiler at all: the build says so, with the remedy.
            return False
