"""Puts the stand-in card behind `torch.cuda`, and the emulator behind `hf_paged._cuda`."""

import threading
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from transformers.utils import import_utils

from hf_paged.ops import selection
from hf_paged.ops.cuda import CudaOps
from hf_paged.runner import capture
from tests.cuda.emulation import EmulatedOps
from tests.cuda.stand_in.tensors import CARD, INVALIDATED, Card, Disguise, names_card, put_on_card

_MEMORY = 1 << 28
_PROPERTIES = SimpleNamespace(
    name="Stand-in card",
    major=8,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=2,
    memory_clock_rate=10**6,
    memory_bus_width=5120,
)
# Apart from the real one's memory, where it would vouch for a real card.
_first_use_mismatch = cache(selection._first_use_mismatch.__wrapped__)


class _Extension:
    def __init__(self, card):
        self._card, self._emulated = card, EmulatedOps()._native

    def __getattr__(self, name):
        function = getattr(self._emulated, name)

        def launch(*arguments):
            self._card.add_work("launches", partial(function, *arguments))
            function(*arguments)

        return function if name in ("attention_workspace_floats", "compiled_arch") else launch


def _driver(card):
    def is_capturing(stream, status):
        status.contents.value = 2 if INVALIDATED in card.recording else 1

    return SimpleNamespace(
        cuStreamIsCapturing=is_capturing,
        cuStreamEndCapture=lambda *_: card.recording.clear(),
        cuStreamBeginCapture_v2=lambda *_: None,
    )


def _torch_cuda(card):
    class Stream:
        """All work is done by the time that its call returns, so streams differ in nothing but their identity."""

        cuda_stream, device = 1, CARD

        def __init__(self, device=None):
            pass

        def synchronize(self):
            card.wait("synchronize")

        def wait_stream(self, other):
            pass

        def record_event(self):
            return SimpleNamespace(synchronize=partial(card.wait, "an event"))

    class CUDAGraph:
        def __init__(self):
            self.work = []

        def capture_begin(self, pool=None, capture_error_mode=None):
            self._capture = card.capturing(self.work)
            self._capture.__enter__()

        def capture_end(self):
            self._capture.__exit__(None, None, None)
            if INVALIDATED in self.work:
                pytest.fail("torch's allocators and random generator are left in the middle of a capture")

        def replay(self):
            card.counts["replays"] += 1
            with torch._C.DisableTorchFunction(), torch.inference_mode():
                for repeat in self.work:
                    repeat()

    default, local = Stream(), threading.local()

    def current_stream(device=None):
        return getattr(local, "stream", default)

    @contextmanager
    def stream(chosen):
        former, local.stream = current_stream(), chosen
        try:
            yield
        finally:
            local.stream = former

    def graph(cuda_graph, *_, **__):
        return card.capturing(cuda_graph.work)

    constants = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "device": nullcontext(),
        "get_device_name": _PROPERTIES.name,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_properties": _PROPERTIES,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "graph_pool_handle": None,
        "empty_cache": None,
        "current_blas_handle": 0,
    }
    return {name: lambda *_, _value=value, **__: _value for name, value in constants.items()} | {
        "Stream": Stream,
        "current_stream": current_stream,
        "stream": stream,
        "synchronize": lambda device=None: card.wait("synchronize"),
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "is_current_stream_capturing": lambda: card.recording is not None,
    }


@contextmanager
def stand_in_card():
    """Yields the `Card`. It serves this thread and those that start meanwhile."""
    card = Card()
    extension = _Extension(card)
    run_thread, make_wrapper = threading.Thread._bootstrap_inner, torch.Tensor._make_wrapper_subclass

    def run_disguised(thread):
        with Disguise(card):
            run_thread(thread)

    def make_wrapper_subclass(*args, device=None, **kwargs):
        if not names_card(device):
            return make_wrapper(*args, device=device, **kwargs)
        return put_on_card(make_wrapper(*args, device="cpu", **kwargs))

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls, "cpu")

    with pytest.MonkeyPatch.context() as patch, Disguise(card):
        for name, replacement in _torch_cuda(card).items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch.Tensor, "_make_wrapper_subclass", staticmethod(make_wrapper_subclass))
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: setattr(tensor, "used_on", stream))
        patch.setattr(threading.Thread, "_bootstrap_inner", run_disguised)
        patch.setattr(CudaOps, "_import_native", lambda ops: extension)
        patch.setattr(capture, "_driver", partial(_driver, card))
        patch.setattr(selection, "_first_use_mismatch", _first_use_mismatch)
        _forget_devices()
        try:
            yield card
        finally:
            _forget_devices()


def _forget_devices():
    """Transformers remembers whether there is a card."""
    for name, function in vars(import_utils).items():
        if ("cuda" in name or "gpu" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()
