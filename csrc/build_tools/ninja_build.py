"""A build_ext that hands each extension's compile and link commands to ninja."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parents[1]
CXX = shlex.split(os.environ.get("CXX", "c++"))
INCLUDES = [f"-I{CSRC}", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]]

_RULES = """\
rule compile
  command = $words -MD -MF $out.d -c $in -o $out
  description = compiling $out
  depfile = $out.d
  deps = gcc
rule link
  command = $words $in $libraries -o $out
  description = linking $out
"""


@dataclass(frozen=True)
class Unit:
    """One object file. A source may be compiled several times, under different names."""

    name: str
    source: Path
    command: list[str]


class NinjaExtension(Extension):
    def __init__(self, name: str, units: list[Unit], linker: list[str], link_flags: list[str], remedy: str) -> None:
        super().__init__(name, sources=[])
        self.units, self.linker, self.link_flags, self.remedy = units, linker, link_flags, remedy


def build(extension: NinjaExtension, folder: Path) -> Path:
    """Bring the extension up to date in `folder`, and return the shared library."""
    lines = [_RULES]
    for unit in extension.units:
        source = str(unit.source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines += [f"build {unit.name}.o: compile {source}", f"  words = {_quoted(unit.command)}"]
    lines += [
        f"build module.so: link {' '.join(f'{unit.name}.o' for unit in extension.units)}",
        f"  words = {_quoted(extension.linker)}",
        f"  libraries = {_quoted(extension.link_flags)}",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    if subprocess.run([program, *jobs], cwd=folder).returncode:
        raise SystemExit(f"error: {extension.name} failed to build; the compiler's output is above. {extension.remedy}")
    return folder / "module.so"


def _quoted(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


class BuildWithNinja(build_ext):
    def build_extension(self, ext: NinjaExtension) -> None:
        library = build(ext, Path(self.build_temp) / ext.name)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # Writing over a loaded library crashes the process that has it.
        shutil.copy2(library, target)
