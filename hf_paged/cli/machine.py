"""What a report says about where it was made."""

import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("hf-paged", "torch", "transformers", "accelerate")}
    # torch's own string also names its build, such as +cu130.
    return packages | {"torch": str(torch.__version__), "python": platform.python_version()}


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 30} GiB, CUDA {torch.version.cuda}"
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name}, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() != 1)}"
