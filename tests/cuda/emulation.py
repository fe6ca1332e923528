"""Builds csrc/cuda against the emulator, and puts it and CPU tensors behind `CudaOps`."""

import copy
import ctypes
import fcntl
import importlib.util
import os
import sys
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from pathlib import Path

from hf_paged.ops.cuda import CudaOps

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "csrc"))

from build_tools.ninja_build import CSRC, CXX, INCLUDES, NinjaExtension, Unit, build  # noqa: E402

EMULATOR = Path(__file__).parent / "emulator"
BUILD = ROOT / "build" / "cuda"
# Names a library for `emulated_ops` to load as it is: a mutant, or a sanitized build.
LIBRARY_VARIABLE = "HF_PAGED_TEST_EMULATOR"


class Card(IntEnum):
    """The emulated devices. All but the last have two multiprocessors."""

    SM80 = 0
    SM75 = 1
    SM90_FROM_SM75_PTX = 2
    SM90_LARGE = 3


def locked_build(extension, folder):
    """Test runs that share a checkout take turns."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build(extension, folder)


def build_emulated(name="emulated", csrc=CSRC, kernel_flags=(), sources=None):
    """`sources` replaces the launchers and their bindings; `kernel_flags` apply to the .cu files and to the link."""
    # The fibers switch stacks, which a shadow stack would forbid.
    command = [*CXX, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none", "-fno-strict-aliasing"]
    command += ["-Wall", "-Wno-unknown-pragmas", f"-I{EMULATOR / 'include'}", f"-I{EMULATOR}", f"-I{csrc}", *INCLUDES]
    flags = {".cpp": ["-O2"], ".cu": ["-O2", "-fsanitize=alignment", *kernel_flags, "-x", "c++"]}
    sources = sources or [*sorted((csrc / "cuda").glob("*.cu")), csrc / "cuda" / "bindings.cpp"]
    units = [
        Unit(source.stem, source, [*command, *flags[source.suffix]])
        for source in [*sources, *sorted(EMULATOR.glob("*.cpp"))]
    ]
    extension = NinjaExtension("the CUDA emulator", units, [*CXX, "-shared"], [*kernel_flags, "-pthread"], "")
    return locked_build(extension, BUILD / name)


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

    def on(self, card):
        """The same backend on another card."""
        ops = copy.copy(self)
        ops.card = card
        return ops

    @contextmanager
    def capture(self):
        """Record this thread's launches for `replay` instead of running them. Keep their tensors alive."""
        self.switches.set_capturing(True)
        try:
            yield
        finally:
            self.switches.set_capturing(False)

    def replay(self):
        if error := self.switches.replay():
            raise RuntimeError(error.decode())
