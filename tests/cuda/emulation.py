"""Builds csrc/cuda against the emulator, and puts it and CPU tensors behind `CudaOps`."""

import copy
import ctypes
import importlib.util
import os
from contextlib import nullcontext
from enum import IntEnum
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

from hf_paged.ops.cuda import CudaOps
from tests.cuda.building import locked_build, ninja_build

EMULATOR = Path(__file__).parent / "emulator"
# Names a library for `emulated_ops` to load as it is: a mutant, or a sanitized build.
LIBRARY_VARIABLE = "HF_PAGED_TEST_EMULATOR"


@torch.library.impl("aten::mm.dtype", "CPU")
def _mm_with_a_wider_result(left, right, out_dtype):
    """Torch has this for CUDA only."""
    if left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise RuntimeError("gemm input type at::Half and output type float is not supported")
    return left.to(out_dtype) @ right.to(out_dtype)


class Card(IntEnum):
    """The emulated devices. All but the last have two multiprocessors."""

    SM80 = 0
    SM75 = 1
    SM90_FROM_SM75_PTX = 2
    SM90_LARGE = 3


def build_emulated(name="emulated", csrc=ninja_build.CSRC, kernel_flags=()):
    """`kernel_flags` apply to the .cu files and to the link."""
    includes = [f"-I{EMULATOR / 'include'}", f"-I{EMULATOR}", f"-I{csrc}", *ninja_build.INCLUDES]
    command = [*ninja_build.CXX, "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", *includes]
    # The fibers switch stacks, which a shadow stack would forbid.
    command += ["-fcf-protection=none", "-Wall", "-Wno-unknown-pragmas"]
    flags = {
        **{source: ["-fsanitize=alignment", *kernel_flags, "-x", "c++"] for source in (csrc / "cuda").glob("*.cu")},
        **{source: [] for source in EMULATOR.glob("*.cpp")},
        csrc / "cuda" / "bindings.cpp": ["-O0"],  # Halves its build time.
    }
    units = [ninja_build.Unit(source.stem, source, [*command, *flags[source]]) for source in sorted(flags)]
    linker, link_flags = [*ninja_build.CXX, "-shared"], [*kernel_flags, "-pthread"]
    extension = ninja_build.NinjaExtension("the CUDA emulator", units, linker, link_flags, "It needs g++.")
    return locked_build(extension, name)


class EmulatedOps(CudaOps):
    _device_type = "cpu"

    def __init__(self):
        self.library = os.environ.get(LIBRARY_VARIABLE) or build_emulated()
        self.card = Card.SM80
        self.switches = ctypes.CDLL(self.library)
        self.switches.count_launches.restype = self.switches.count_mma_instructions.restype = ctypes.c_int64
        self.switches.replay.restype = ctypes.c_char_p
        super().__init__()

    def _import_native(self):
        spec = importlib.util.spec_from_file_location("emulated._cuda", self.library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _guard(self, device):
        return nullcontext()

    def _stream(self, device):
        return int(self.card), self.card + 1

    def _capability(self, device):
        return {Card.SM80: (8, 0), Card.SM75: (7, 5)}.get(self.card, (9, 0))

    def _empty(self, shape, dtype, device):
        """NaN, so that whatever a kernel fails to write shows."""
        return torch.full(shape, torch.nan, dtype=dtype, device=device)

    def count(self, counter, call):
        """How many "launches" or "mma_instructions" the call makes."""
        read = getattr(self.switches, f"count_{counter}")
        before = read()
        call()
        return read() - before

    def on(self, card):
        """The same backend on another card."""
        ops = copy.copy(self)
        ops.card = card
        return ops

    def capture(self, call):
        """Record the call's launches, like a CUDA graph, and return its result and a function that replays them.

        Torch's own operations run at once and are not replayed. A new capture ends the former one.
        """
        self.switches.set_capturing(True)
        try:
            with _KeepTensors() as kept:
                result = call()
        finally:
            self.switches.set_capturing(False)

        def replay(_alive=kept.tensors):
            if error := self.switches.replay():
                raise RuntimeError(error.decode())

        return result, replay


class _KeepTensors(TorchFunctionMode):
    """Holds on to every temporary, as a graph's memory pool does."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.tensors.append(function(*args, **kwargs or {}))
        return self.tensors[-1]
