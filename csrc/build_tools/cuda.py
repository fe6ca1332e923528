"""How the CUDA extension is compiled."""

from build_tools.ninja_build import NinjaExtension


def extensions() -> list[NinjaExtension]:
    return []
