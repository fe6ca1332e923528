"""Disguises CPU tensors as CUDA ones, and holds their users to a card's rules."""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

CARD = torch.device("cuda", 0)
INVALIDATED = object()  # In a recording, after a call that a capture forbids.
_PLACES = {"device": CARD, "is_cuda": True, "is_cpu": False}
# The host needs their result, or its size.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__repr__", "__format__"),
    *("equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"),
    "bincount",
}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_MOVING = {"to", "cuda", "cpu", "type_as"}
# These use no more of their other tensors than the shapes.
_ANY_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "is_same_size"}


def on_card(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_on_card")


def put_on_card(tensor):
    """Its views are then on the card too."""
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().is_on_card = True
    return tensor


def names_card(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class Card:
    """What all threads have asked of the card.

    `counts` has "syncs", "uploads", "calls" (of torch, that make or change a tensor on the card), "launches" (calls of
    our extension) and "replays". A transfer that is not `non_blocking` is a sync too, as it is in torch.
    """

    def __init__(self):
        self.counts = Counter()
        self._local = threading.local()
        self._downloads, self._arriving = [], threading.Lock()

    @property
    def recording(self):
        """This thread's list of the captured work so far, or None."""
        return getattr(self._local, "recording", None)

    @contextmanager
    def capturing(self, recording):
        self._local.recording = recording
        try:
            yield
        finally:
            self._local.recording = None

    def wait(self, cause):
        if self.recording is not None:
            self.recording.append(INVALIDATED)
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
        self.counts["syncs"] += 1
        with self._arriving, torch.inference_mode():
            while self._downloads:
                Tensor.copy_(*self._downloads.pop())

    def download(self, values):
        """A copy to the host that nobody waits for holds nonsense until somebody does."""
        self._downloads.append((target := torch.full_like(values, 111), values))
        return target

    def add_work(self, kind, repeat):
        self.counts[kind] += 1
        if self.recording is not None:
            self.recording.append(repeat)

    def transfer(self, to_card, non_blocking):
        self.counts["uploads"] += to_card
        if not non_blocking or self.recording is not None:  # A replay would read host memory that is long gone.
            self.wait("a transfer")


class Disguise(TorchFunctionMode):
    """It sees the outermost call of torch only. Inside that, every tensor is the CPU tensor that it really is."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and (field := function.__self__.__name__) in _PLACES:
            return _PLACES[field] if on_card(args[0]) else function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in _MOVING and isinstance(args[0], Tensor):
            return self._move(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            if on_card(args[0]):
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if function in _device._device_constructors() and kwargs.get("device") is None and _device.CURRENT_DEVICE:
            kwargs["device"] = _device.CURRENT_DEVICE

        tensors = _tensors_in([args, list(kwargs.values())])
        resident = [tensor for tensor in tensors if on_card(tensor)]
        hosted = [tensor for tensor in tensors if not on_card(tensor)]
        lands_on_card = bool(resident) if kwargs.get("device") is None else names_card(kwargs["device"])
        if not (resident or lands_on_card):
            return function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return self._move("to", args[0], (), {key: kwargs[key] for key in ("device", "dtype") if key in kwargs})
        if lands_on_card and "device" in kwargs:
            kwargs["device"] = "cpu"
        if name == "histc":
            function = _histc
        self._obey_rules(name, args, kwargs, resident, hosted)
        return self._run(name, function, args, kwargs, lands_on_card, tensors)

    def _obey_rules(self, name, args, kwargs, resident, hosted):
        card = self._card
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "copy_":
            if hosted:
                card.transfer(on_card(args[0]), kwargs.get("non_blocking", args[2:] == (True,)))
        elif name in ("__getitem__", "__setitem__"):
            self._index(*args)
        elif name in _FROM_DATA:
            card.transfer(not resident or name == "new_tensor", non_blocking=False)
        elif resident and name not in _ANY_DEVICES and any(tensor.dim() for tensor in hosted):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
        sizes_vary = name == "repeat_interleave" and len(resident) > 1 and "output_size" not in kwargs
        if name in _WAITING or sizes_vary or (name == "where" and len(args) + len(kwargs) == 1):
            card.wait(name)

    def _index(self, tensor, index, value=None):
        parts = index if isinstance(index, tuple) else (index,)
        if not on_card(tensor) and any(on_card(part) and part.dim() for part in _tensors_in(parts)):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        is_gathered = False
        for part in parts:
            is_tensor = isinstance(part, Tensor)
            is_gathered |= isinstance(part, list) or (is_tensor and part.dim() > 0)
            if isinstance(part, list) or (is_tensor and part.dim() and not on_card(part)):
                self._card.transfer(True, non_blocking=False)
            elif is_tensor and on_card(part) and not part.dim():
                self._card.wait("an index")
            elif is_tensor and part.dtype == torch.bool and (value is None or isinstance(value, Tensor)):
                self._card.wait("a mask")
        if isinstance(value, Tensor) and value.dim() and on_card(value) != on_card(tensor):
            if is_gathered:
                raise RuntimeError("Expected all tensors to be on the same device, but index_put_ found cuda:0 and cpu")
            self._card.transfer(on_card(tensor), non_blocking=False)

    def _move(self, name, tensor, args, kwargs):
        copies = kwargs.pop("copy", False)
        if args and isinstance(args[0], Tensor):
            args = CARD if on_card(args[0]) else args[0].device, args[0].dtype
        elif name != "to":
            args, kwargs = (name,), {"non_blocking": kwargs.get("non_blocking", False)}
        elif args and isinstance(args[0], int):
            args = CARD, *args[1:]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_card = on_card(tensor) if device is None else device.type == "cuda"
        options = {"dtype": dtype, "copy": copies, "memory_format": kwargs.get("memory_format", torch.preserve_format)}
        if to_card and on_card(tensor):
            return self._run(name, Tensor.to, (tensor,), options, True, [tensor])
        if to_card != on_card(tensor):
            self._card.transfer(to_card, non_blocking)
            options["copy"] = True
            if non_blocking and not to_card:
                return self._card.download(tensor.to(device, **options))
        return put_on_card(tensor.to("cpu", **options)) if to_card else tensor.to(device, **options)

    def _run(self, name, function, args, kwargs, lands_on_card, inputs):
        if self._card.recording is not None:  # A graph holds on to an address, whatever becomes of the parameter.
            args = tuple(x.detach() if type(x) is torch.nn.Parameter and "__get__" not in name else x for x in args)
        cast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None

        def call():
            with torch.autocast("cpu", cast) if cast else nullcontext():
                return function(*args, **kwargs)

        known = {_storage_id(tensor) for tensor in inputs}
        result = call()
        outputs = _tensors_in([result])
        fresh = [index for index, output in enumerate(outputs) if _storage_id(output) not in known]
        for index in fresh if lands_on_card else ():
            put_on_card(outputs[index])

        def repeat():
            again = _tensors_in([call()])
            for index in fresh:
                outputs[index].copy_(again[index])

        is_in_place = name.endswith("_") and not name.endswith("__")
        is_in_place |= name == "__setitem__" or (name.startswith("__i") and bool(outputs))
        if fresh or is_in_place or "out" in kwargs or kwargs.get("inplace"):
            self._card.add_work("calls", repeat)
        return result


def _histc(values, *args, **kwargs):
    """A card takes integers too, and the CPU does not."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _storage_id(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found
