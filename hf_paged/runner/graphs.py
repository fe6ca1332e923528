"""Decode steps replayed from recordings, one for each bucket of batch sizes."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hf_paged.models.model_input import ModelInput
from hf_paged.notices import warn
from hf_paged.ops.out_of_memory import is_out_of_memory

MAX_GRAPH_ROWS = 256
_MIN_BUFFER_LEN = 1 << 16
_RETRIES_AFTER_OUT_OF_MEMORY = 3
_recording = threading.Lock()  # torch allows one capture at a time in a process.

Forward = Callable[[], Tensor]
# Takes a forward, and returns one that repeats its device work without running any Python of it.
Recorder = Callable[[Forward], Forward]


def bucket_size(num_rows: int) -> int:
    multiple = 1 if num_rows <= 2 else 4 if num_rows <= 8 else 8 if num_rows <= 32 else 32
    return -(-num_rows // multiple) * multiple


class DecodeGraphs:
    """A recording can serve any step with as many rows, because all that varies between steps lies in one buffer or
    behind the cache's table of addresses."""

    _buffer: Tensor
    _recorder: Recorder | None

    def __init__(self, device: torch.device, new_recorder: Callable[[], Recorder]) -> None:
        self.has_failed = False
        self._retries = _RETRIES_AFTER_OUT_OF_MEMORY
        self._device = device
        self._new_recorder = new_recorder
        self._key: Any = None
        self._reset(0)

    def load(self, indices: Tensor, key: Any) -> Tensor:
        """Put a step in the buffer, and return that part of it. `key` is all else that a recording depends on."""
        if len(indices) > len(self._buffer) or (key is not self._key and key != self._key):
            self._reset(max(len(self._buffer), _MIN_BUFFER_LEN, 2 ** len(indices).bit_length()))
        self._key = key
        values = indices.pin_memory() if self._buffer.is_cuda else indices
        return self._buffer[: len(values)].copy_(values, non_blocking=True)

    def run(self, num_rows: int, forward: Callable[[ModelInput], Tensor]) -> Tensor:
        """Run the loaded step. The next one may overwrite the result."""
        if num_rows not in self._replays:
            buffer, shared = self._buffer, self._logits

            def eager() -> Tensor:
                logits = forward(ModelInput(buffer, num_rows, num_rows, num_rows, max_query_len=1))
                # All recordings leave their logits in one place. Rows of their own would take five times as much.
                if not shared:
                    with torch.inference_mode(False):
                        shared.append(logits.new_empty((MAX_GRAPH_ROWS, logits.shape[1])))
                return shared[0][:num_rows].copy_(logits)

            try:
                self._recorder = self._recorder or self._new_recorder()
                with _recording, _no_garbage_collection():
                    self._replays[num_rows] = self._recorder(eager)
            except RuntimeError as error:
                self._reset(0)
                result = eager()  # If this raises too, the fault is not the recording's.
                self._retries -= 1
                if self._retries < 0 or not is_out_of_memory(error):
                    self.has_failed = True
                    warn(f"hf_paged goes on without CUDA graphs, since a capture failed: {error}")
                return result
        return self._replays[num_rows]()

    def _reset(self, buffer_len: int) -> None:
        self._replays: dict[int, Forward] = {}
        self._logits: list[Tensor] = []  # Made by the first forward, which shows how wide they are.
        self._recorder = None  # A memory pool cannot be used again once its graphs are gone.
        with torch.inference_mode(False):
            self._buffer = torch.zeros(buffer_len, dtype=torch.int32, device=self._device)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector could free another graph or a pinned tensor, which would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaRecorder:
    """Its graphs share their scratch memory, which is safe since each one's result is used before the next runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        # Capture updates the random generator's state tensors, which must not become inference tensors.
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            try:
                forward()  # Libraries set themselves up on first use, which cannot be captured.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    result = forward()
            finally:
                current.wait_stream(self._stream)
        device = self._device

        def replay() -> Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return result

        return replay
