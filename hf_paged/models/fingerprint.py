"""Noticing that a model has changed while its requests are paused or its prefixes cached."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from hf_paged.models.inspection import has_global_hooks, hook_ids
from hf_paged.ops.transfer import Download
from hf_paged.quantization.foreign import inner_tensors

_ADAPTER_STATE = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
_SAMPLED_VALUES = 16
_optimizer_steps: "WeakKeyDictionary[nn.Module, int]" = WeakKeyDictionary()


class Fingerprint:
    """Calling it gives a digest that changes with the weights, the hooks and the adapter in use. A stream asks after
    every token, so it cannot read all the weights.

    A tensor's version counter shows most writes, but not a fused optimizer's, nor one through `.data`. So optimizers'
    steps are counted too, and with `reads_values` a few values of each weight are read.
    """

    def __init__(self, model: nn.Module, modules: list[nn.Module], reads_values: bool) -> None:
        self._model, self._modules = model, modules
        # accelerate's hooks move offloaded weights in and out all the time.
        self._settled = [] if any("_hf_hook" in vars(module) for module in modules) else modules
        self._adapters = [x for x in modules if hasattr(type(x), "merged_adapters") or "merged_adapters" in vars(x)]
        samples = defaultdict(list)
        for weight in self._weights() if reads_values else ():
            if weight.is_contiguous() and not weight.is_meta:
                count = min(_SAMPLED_VALUES, weight.numel() - weight.numel() // 2)
                middle = weight.detach().as_strided((count,), (1,), weight.storage_offset() + weight.numel() // 2)
                samples[weight.device, weight.dtype].append(middle)
        self._samples = list(samples.values())
        _optimizer_steps.setdefault(model, 0)
        _watch_optimizers()

    def __call__(self) -> bytes:
        return self._of_objects() + self._of_values(lambda: None)

    def matches(self, known: bytes, meanwhile: Callable[[], None]) -> bool:
        """`meanwhile` runs while values are on their way from a card, and only if all else is as it was."""
        of_objects = self._of_objects()
        return known.startswith(of_objects) and known == of_objects + self._of_values(meanwhile)

    def _of_values(self, meanwhile: Callable[[], None]) -> bytes:
        if not self._samples:
            return b""
        with torch.autocast("cpu", enabled=False):
            downloads = [Download(torch.cat(parts).view(torch.uint8)) for parts in self._samples]
        meanwhile()
        return sha256(b"".join(download.wait().numpy().tobytes() for download in downloads)).digest()

    def _of_objects(self) -> bytes:
        weights = self._weights()
        numbers = array("Q", map(Tensor.data_ptr, weights))
        numbers.extend([0 if tensor.is_inference() else tensor._version for tensor in weights])
        numbers.extend((_optimizer_steps[self._model], has_global_hooks()))
        for module in self._modules:
            if module._forward_hooks or module._forward_pre_hooks:
                numbers.extend(hook_ids(module))
        digest = sha256(numbers)
        digest.update(
            repr([getattr(module, name, None) for module in self._adapters for name in _ADAPTER_STATE]).encode()
        )
        return digest.digest()

    def _weights(self) -> list[Tensor]:
        weights = [x for module in self._settled for x in module._parameters.values() if x is not None]
        wrapped = [x for weight in weights if type(weight) is not nn.Parameter for x in inner_tensors(weight)]
        return [x for x in weights if type(x) is nn.Parameter] + [x for x in wrapped if type(x) is Tensor]


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():  # A compiled step moves the version counters itself.
        return
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for model in list(_optimizer_steps):
        if any(id(parameter) in stepped for parameter in model.parameters()):
            _optimizer_steps[model] += 1
