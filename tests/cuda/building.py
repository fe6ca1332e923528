"""Gives the tests setup.py's build tools, and a place to build that later runs reuse."""

import fcntl
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "cuda"
sys.path.insert(0, str(ROOT / "csrc"))

from build_tools import cuda as cuda_build  # noqa: E402
from build_tools import ninja_build  # noqa: E402

__all__ = ["BUILD", "ROOT", "cuda_build", "locked_build", "ninja_build"]


def locked_build(extension, name):
    """Test runs that share a checkout take turns."""
    folder = BUILD / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return ninja_build.build(extension, folder)
