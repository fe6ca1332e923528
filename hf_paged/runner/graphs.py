"""Padded steps replayed from CUDA graphs, one for each bucket."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_paged.models.errors import summary
from hf_paged.models.model_input import ModelInput
from hf_paged.notices import warn
from hf_paged.ops.out_of_memory import is_out_of_memory
from hf_paged.runner.capture import Recorder, Work

_MIN_BUFFER_LEN = 1 << 20
_RETRIES_AFTER_OUT_OF_MEMORY = 3

Shape = tuple[int, int, int]  # How many tokens, sequences and adapters to choose from.


class StepGraphs:
    """A graph can serve any step of its shape, because all that varies between steps lies in one buffer or behind the
    cache's table of addresses.

    A shape's first step runs eagerly, which sets libraries up, and its second is captured. So a shape that comes only
    once costs no capture, and no step is computed twice.
    """

    def __init__(self, device: torch.device, new_recorder: Callable[[], Recorder]) -> None:
        self._device = device
        self._new_recorder = new_recorder
        self._retries = _RETRIES_AFTER_OUT_OF_MEMORY
        self._key: Any = None
        self._failed_key: Any = None
        self._buffer = torch.empty(0, device="cpu")
        self.clear()

    def clear(self) -> None:
        self.replays: dict[Shape, tuple[Work, Tensor]] = {}  # Each with the place of its result.
        self._seen: dict[Shape, tuple[torch.Size, torch.dtype]] = {}  # With what their results are like.
        self._results: Tensor | None = None
        self._recorder: Recorder | None = None  # A memory pool cannot be used again once its graphs are gone.

    def has_failed(self, key: Any) -> bool:
        return self._failed_key is not None and key == self._failed_key

    def load(self, indices: Tensor, key: Any) -> Tensor:
        """Put a step in the buffer, and return that part of it. `key` is all else that a graph depends on."""
        if key is not self._key and key != self._key:
            self.clear()
        self._key = key
        if len(indices) > len(self._buffer):
            self.clear()
            with torch.inference_mode(False):
                length = max(_MIN_BUFFER_LEN, 2 * len(indices))
                self._buffer = torch.zeros(length, dtype=torch.int32, device=self._device)
        values = indices.pin_memory() if self._buffer.is_cuda else indices
        return self._buffer[: len(values)].copy_(values, non_blocking=True)

    def run(self, step: ModelInput, forward: Callable[[ModelInput], Tensor]) -> Tensor:
        """Run the loaded step. The next one may overwrite the result."""
        shape = step.num_tokens, step.num_sequences, len(step.adapter_names)
        if shape not in self.replays:
            counts = step.num_tokens, step.num_sequences, step.num_logits, step.max_query_len
            buffer, names = self._buffer, step.adapter_names

            def work() -> Tensor:
                return forward(ModelInput(buffer, *counts, names))

            if shape not in self._seen or self.has_failed(self._key) or not self._capture(shape, work):
                result = work()
                self._seen[shape] = result.shape, result.dtype
                return result
        replay, result = self.replays[shape]
        replay()
        return result

    def _capture(self, shape: Shape, work: Callable[[], Tensor]) -> bool:
        try:
            result = self._room_for(*self._seen[shape])
            self._recorder = self._recorder or self._new_recorder()
            self.replays[shape] = self._recorder(lambda: result.copy_(work())), result
        except BaseException as error:
            self.clear()
            if not isinstance(error, Exception):
                raise
            if is_out_of_memory(error) and self._retries:
                self._retries -= 1
                torch.cuda.empty_cache()  # During a capture torch cannot free what it has cached.
            else:
                self._failed_key = self._key
                warn(f"hf_paged runs this model without CUDA graphs, since a capture failed: {summary(error)}")
            return False
        return True

    def _room_for(self, size: torch.Size, dtype: torch.dtype) -> Tensor:
        """Graphs leave their results in one place, if that is large enough. Rows of their own would add up."""
        if self._results is None or len(self._results) < size[0]:
            with torch.inference_mode(False):
                num_rows = 1 << (size[0] - 1).bit_length()
                self._results = torch.empty((num_rows, *size[1:]), dtype=dtype, device=self._device)
        return self._results[: size[0]]
