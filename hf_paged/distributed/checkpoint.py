"""Reading slices of a checkpoint's tensors, without ever holding much more than the slice."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

# Pages of a mapped file count as the process's memory until it is closed, so it is closed after this much.
_MAX_MAPPED_BYTES = 32 << 20
_STEMS = {"safetensors": "model", "bin": "pytorch_model"}

# Gives the local path of one of the model's files, or None if it has no such file.
Locate = Callable[[str], str | None]


class NotSliceable(ValueError):
    """The model cannot be loaded a tensor at a time, though stock's loader may take it."""


class Piece(NamedTuple):
    """A stored tensor, and where it lies in the model's. One expert's lacks the model's first dimension."""

    name: str
    box: list[range]


def find_files(locate: Locate, variant: str | None, use_safetensors: bool | None) -> list[str]:
    kinds = {None: ["safetensors", "bin"], True: ["safetensors"], False: ["bin"]}[use_safetensors]
    tag = f".{variant}" if variant else ""
    names = [(f"{_STEMS[kind]}{tag}.{kind}", f"{_STEMS[kind]}.{kind}.index{tag}.json") for kind in kinds]
    for single, index in names:
        if path := locate(single):
            return [path]
        if path := locate(index):
            paths = {
                name: locate(name) for name in sorted(set(json.loads(Path(path).read_text())["weight_map"].values()))
            }
            if missing := [name for name, found in paths.items() if found is None]:
                raise OSError(f"{index} lists {missing[0]}, which is missing; download or save the model again")
            return [found for found in paths.values() if found]
    raise OSError(f"the model has no weights: none of {', '.join(name for pair in names for name in pair)} is there")


class Checkpoint:
    def __init__(self, paths: list[str]) -> None:
        self.paths: dict[str, str] = {}  # By tensor name.
        self.metadata: dict[str, str] = {}
        self._path: str | None = None
        self._tensors: dict[str, Any] = {}
        self._mapped_bytes = 0
        for path in paths:
            self.paths |= dict.fromkeys(self._open(path), path)
            if path.endswith(".safetensors"):
                self.metadata |= safe_open(path, framework="pt").metadata() or {}

    def shape(self, name: str) -> tuple[int, ...]:
        stored = self._open(self.paths[name])[name]
        return tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())

    def first_float_dtype(self) -> torch.dtype:
        samples = (self._open(path)[name][:1] for name, path in self.paths.items() if self.shape(name))
        return next(sample.dtype for sample in samples if sample.is_floating_point())

    def read(self, name: str, index: tuple[slice, ...], dtype: torch.dtype | None, device: torch.device) -> Tensor:
        """A contiguous copy of `tensor[index]`, in its own dtype if none is given."""
        part = self._open(self.paths[name])[name][index]
        copy = torch.empty(part.shape, dtype=dtype or part.dtype, device=device).copy_(part.detach())
        self._mapped_bytes += part.nbytes
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._path, self._tensors = None, {}
        return copy

    def _open(self, path: str) -> dict[str, Any]:
        if path != self._path:
            self._path, self._tensors, self._mapped_bytes = path, _map_file(path), 0
        return self._tensors


def _map_file(path: str) -> dict[str, Any]:
    if path.endswith(".safetensors"):
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise OSError(f"{path} is damaged ({error}); download or save the model again") from error
        return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    if not is_zipfile(path):
        raise OSError(
            f"{path} is damaged or older than torch 1.6, and cannot be read in slices; load it once without tp_size "
            "and quantize, and call save_pretrained"
        )
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
