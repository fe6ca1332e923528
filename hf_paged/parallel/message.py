"""Numbers, text and tensors as one run of int32. The reader must ask for what the writer wrote, in the same order."""

from array import array
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_WORD = 4


class Writer:
    def __init__(self) -> None:
        self._words = array("i")

    def number(self, value: int) -> None:
        self._words.append(value)

    def numbers(self, values: Iterable[Any], typecode: str = "i") -> None:
        """Of one of `array`'s types: "i", "q" or "d"."""
        self._bytes(array(typecode, values).tobytes())

    def text(self, value: str) -> None:
        self._bytes(value.encode(errors="replace"))

    def tensor(self, value: Tensor) -> None:
        """Of int32 or float32."""
        self.numbers(value.shape)
        self._bytes(value.detach().cpu().numpy().tobytes())

    def finish(self) -> Tensor:
        return torch.frombuffer(self._words, dtype=torch.int32)

    def _bytes(self, data: bytes) -> None:
        self._words.append(len(data))
        self._words.frombytes(data + bytes(-len(data) % _WORD))


class Reader:
    def __init__(self, message: Tensor) -> None:
        self._words = message.numpy()
        self._place = 0

    def number(self) -> int:
        self._place += 1
        return int(self._words[self._place - 1])

    def numbers(self, typecode: str = "i") -> list[Any]:
        return array(typecode, self._bytes()).tolist()

    def text(self) -> str:
        return self._bytes().decode()

    def tensor(self, dtype: torch.dtype) -> Tensor:
        shape = self.numbers()
        return torch.frombuffer(bytearray(self._bytes()), dtype=dtype).view(shape)

    def _bytes(self) -> bytes:
        num_bytes, start = self.number(), self._place
        self._place += -(-num_bytes // _WORD)
        return self._words[start : self._place].tobytes()[:num_bytes]
