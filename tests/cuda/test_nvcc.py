"""The real extension compiles, keeps its values in registers, and imports with no card."""

import dataclasses
import os
import subprocess
import sys

import pytest

from tests.cuda.building import cuda_build, locked_build, ninja_build

NVCC = cuda_build.find_nvcc()
pytestmark = pytest.mark.skipif(NVCC is None, reason="there is no nvcc")

# Local memory also takes any array that is indexed at run time, which is as slow as a spill.
REGISTERS_ONLY = ["-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"]

LAUNCH_WITH_NO_CARD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("hf_paged._cuda", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
try:
    module.activate((0, 0), (0, 1, 8), (0, 8), (0, 8), 0, 0)
except RuntimeError as error:
    print(error)
"""


def build_without_spills(architectures, name):
    extension = cuda_build.extension(NVCC, architectures)
    extension.units = [
        dataclasses.replace(unit, command=[*unit.command, *REGISTERS_ONLY]) if unit.source.suffix == ".cu" else unit
        for unit in extension.units
    ]
    return locked_build(extension, name)


def assert_imports_and_reports_no_card(library):
    command = [sys.executable, "-c", LAUNCH_WITH_NO_CARD, library]
    printed = subprocess.check_output(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, text=True)
    assert printed.startswith("CUDA failed in cudaGetDevice")


def test_builds_without_spills():
    assert_imports_and_reports_no_card(build_without_spills("8.0", "sm80"))


@pytest.mark.slow
def test_builds_without_spills_for_all_architectures():
    assert_imports_and_reports_no_card(build_without_spills(f"8.6;8.9;{cuda_build.DEFAULT_ARCHITECTURES}", "all"))


def test_a_spill_would_fail_the_build_with_the_remedy(tmp_path, capfd):
    source = tmp_path / "spills.cu"
    source.write_text("""
        __global__ void __launch_bounds__(1024, 2) reverse(volatile float* data) {
          float held[64];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = data[i];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
        }
    """)
    extension = cuda_build.extension(NVCC, "8.0")
    extension.units = [ninja_build.Unit("spills", source, [*extension.units[0].command, *REGISTERS_ONLY])]
    with pytest.raises(SystemExit, match=r"hf_paged\._cuda failed to build.*HF_PAGED_CUDA=0"):
        ninja_build.build(extension, tmp_path)
    assert "spill" in capfd.readouterr().out.rpartition("ptxas error")[2].replace("spills.", "")
