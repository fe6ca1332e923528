"""Builds the pybind11 extensions with ninja. They take raw pointers, so the build needs no torch."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent / "csrc"))

from build_tools import cpu, cuda, ninja_build

setup(ext_modules=[cpu.extension(), *cuda.extensions()], cmdclass={"build_ext": ninja_build.BuildWithNinja})
