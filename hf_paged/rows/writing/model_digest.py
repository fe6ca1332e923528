"""Telling checkpoints apart by their files, so that a moved folder is the same model and a retrained one is not."""

import hashlib
from pathlib import Path

_FILES = (
    "config.json", "generation_config.json", "adapter_config.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "vocab.json", "merges.txt", "chat_template.jinja",
)  # fmt: skip
# In the order in which transformers prefers them.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
_READ_WHOLE = 32 << 20
_STRIDE, _SAMPLE = 1 << 20, 4096


def model_digests(name: str, config_file: str = "config.json") -> dict[str, str]:
    """A digest of each file that decides the answers. The model must have been loaded, so that its files are here."""
    folder = Path(name)
    if not folder.is_dir():
        from transformers.utils import cached_file

        folder = Path(cached_file(name, config_file, local_files_only=True)).parent
    weights = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])
    return {path.name: _digest(path) for path in [*weights, *(folder / file for file in _FILES)] if path.is_file()}


def _digest(path: Path) -> str:
    """A large file is sampled, because reading all of it would take as long as loading the model again."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, _STRIDE):
            file.seek(offset)
            digest.update(file.read(_STRIDE if size <= _READ_WHOLE else _SAMPLE))
    return digest.hexdigest()[:16]
