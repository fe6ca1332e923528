"""Capturing CUDA graphs, without the waits and clean-ups of `torch.cuda.graph`, and so that a failure does no harm."""

import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

Work = Callable[[], object]
# Takes work that has run before, and returns what repeats its device's part without running any Python of it.
Recorder = Callable[[Work], Work]

_capturing = threading.Lock()  # torch allows one capture at a time in a process.
_recorders: "WeakSet[CudaRecorder]" = WeakSet()
_NUM_POOLED_STREAMS = 32
# Of the driver's CUstreamCaptureStatus and CUstreamCaptureMode.
_INVALIDATED, _THREAD_LOCAL = 2, 1


class CudaRecorder:
    """Its graphs share their scratch memory, so they must run one after another and leave their results elsewhere.
    After a failure it cannot be used again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        with torch.inference_mode(False):
            self._scrap = torch.empty(1, device=device)
        # cuBLAS has one workspace for each stream, which lies in the pool of the first graph that was captured there.
        with _capturing:
            taken = [recorder._stream for recorder in _recorders]
            streams = (torch.cuda.Stream(device) for _ in range(_NUM_POOLED_STREAMS))
            self._stream: torch.cuda.Stream = next((x for x in streams if x not in taken), torch.cuda.Stream(device))
            _recorders.add(self)

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with _capturing, _fit_for_capture(), torch.cuda.device(self._device):
            torch.cuda.current_blas_handle()  # Each thread has its own, and making one cannot be captured.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                except BaseException:
                    _restart_if_invalidated(self._stream.cuda_stream)
                    self._scrap.zero_()  # torch warns of an empty graph.
                    raise
                finally:
                    graph.capture_end()
        return graph.replay


def _restart_if_invalidated(stream: int) -> None:
    """A forbidden call, such as a wait, invalidates a capture. torch's `capture_end` would then raise before it has
    told its allocators and its random generator, which would fail from then on. So it gets a new capture to end."""
    driver, handle, status = _driver(), ctypes.c_void_p(stream), ctypes.c_int()
    driver.cuStreamIsCapturing(handle, ctypes.pointer(status))
    if status.value == _INVALIDATED:
        driver.cuStreamEndCapture(handle, ctypes.pointer(ctypes.c_void_p()))
        driver.cuStreamBeginCapture_v2(handle, _THREAD_LOCAL)


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextmanager
def _fit_for_capture() -> Iterator[None]:
    collects, caches = gc.isenabled(), torch.is_autocast_cache_enabled()
    gc.disable()  # It could free another graph or a pinned tensor, which would end the capture.
    torch.set_autocast_cache_enabled(False)  # Its copies of the weights do not last, so a graph must make its own.
    try:
        # A capture writes the random generator's state tensors, which must not become inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        if collects:
            gc.enable()
