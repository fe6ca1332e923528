"""The CUDA extension: whether to build it, with which nvcc, and for which cards."""

import os
import re
import shutil
import subprocess

from build_tools.ninja_build import CSRC, CXX, INCLUDES, NinjaExtension, Unit

# In the notation of TORCH_CUDA_ARCH_LIST. Code for 8.0 also runs on 8.6 to 8.9; newer cards compile the PTX.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
_OLDEST = 75
_FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
_OPT_OUT = "To install without the CUDA kernels, set HF_PAGED_CUDA=0."


def extensions() -> list[NinjaExtension]:
    """The extension if there is an nvcc. HF_PAGED_CUDA=0 leaves it out, and HF_PAGED_CUDA=1 insists on it."""
    wanted = os.environ.get("HF_PAGED_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"error: HF_PAGED_CUDA must be 0 or 1, not {wanted!r}.")
    if wanted == "0":
        return []
    nvcc = find_nvcc()
    if nvcc is None and wanted == "1":
        raise SystemExit("error: HF_PAGED_CUDA=1, but there is no nvcc. Put it on PATH or set CUDA_HOME.")
    if nvcc is None:
        print("hf_paged: found no nvcc, so the CUDA kernels are left out")
        return []
    return [extension(nvcc, os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures(nvcc))]


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def default_architectures(nvcc: str) -> str:
    """Those of the installed cards, if there are any and both nvcc and the kernels support them all."""
    cards = set(_output_words("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"))
    known = {int(word[8:]) for word in _output_words(nvcc, "--list-gpu-arch") if re.fullmatch(r"compute_\d+", word)}
    supported = {f"{number // 10}.{number % 10}" for number in known if number >= _OLDEST}
    return ";".join(sorted(cards, key=float)) + "+PTX" if cards and cards <= supported else DEFAULT_ARCHITECTURES


def architecture_flags(architectures: str) -> list[str]:
    """nvcc's flags for a list like TORCH_CUDA_ARCH_LIST. Other packages read it too, so it may name old cards."""
    for family, members in _FAMILIES.items():
        architectures = re.sub(rf"\b{family}(?![\w+])", members, architectures)
    flags = []
    for entry in architectures.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            raise SystemExit(f"error: TORCH_CUDA_ARCH_LIST has {entry!r}; write it as in '8.0;9.0+PTX'. {_OPT_OUT}")
        major, minor, suffix, with_ptx = match.groups()
        if int(major + minor) < _OLDEST:
            print(f"hf_paged: leaving out compute capability {entry}, since the CUDA kernels need 7.5")
            continue
        name = major + minor + suffix
        flags.append(f"-gencode=arch=compute_{name},code=sm_{name}")
        if with_ptx:
            flags.append(f"-gencode=arch=compute_{name},code=compute_{name}")
    if not flags:
        raise SystemExit(f"error: TORCH_CUDA_ARCH_LIST names no compute capability of 7.5 or more. {_OPT_OUT}")
    return list(dict.fromkeys(flags))


def extension(nvcc: str, architectures: str) -> NinjaExtension:
    host_compiler = ["-ccbin", os.environ["CUDAHOSTCXX"]] if os.environ.get("CUDAHOSTCXX") else []
    driver = [nvcc, *host_compiler, *architecture_flags(architectures), "-Xcompiler=-fPIC,-fvisibility=hidden"]
    units = [
        Unit(source.stem, source, [*driver, "-std=c++17", "-O2", f"-I{CSRC}"])
        for source in sorted((CSRC / "cuda").glob("*.cu"))
    ]
    bindings = [*CXX, "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", *INCLUDES]
    units.append(Unit("bindings", CSRC / "cuda" / "bindings.cpp", bindings))
    # A private copy of the CUDA runtime: the module imports with no driver, and beside any version of torch's own.
    link_flags = ["--cudart=static", "-Xlinker=--exclude-libs=ALL"]
    remedy = (
        f"It was built by {nvcc} for {architectures}. CUDA_HOME chooses the toolkit (12.0 or later), CUDAHOSTCXX its "
        f"host compiler, and TORCH_CUDA_ARCH_LIST the cards. {_OPT_OUT}"
    )
    return NinjaExtension("hf_paged._cuda", units, [*driver, "--shared"], link_flags, remedy)


def _output_words(*command: str) -> list[str]:
    """What the command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
