"""Running `generate()` up to its decoding loop and no further, to see what the loop would be asked to do."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hf_paged.models.errors import Unsupported
from hf_paged.patching.loop_call import LoopCall

OWN_LOOP = "the model's own generate() does not go through transformers' decoding loop; have it call super().generate()"
_LAYERS = (torch.nn.functional.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d)


class Rehearsal(TorchFunctionMode):
    """While one runs, `stand_in` is called in place of the loop, and a fallback raises `Unsupported`."""

    def __init__(self, stand_in: Callable[[LoopCall], Any]) -> None:
        super().__init__()
        self._stand_in = stand_in
        self._is_in_loop = False
        self._error: Exception | None = None

    def run(self, model: Any, arguments: dict[str, Any]) -> Any:
        token = rehearsal.set(self)
        try:
            with self:
                outputs = self.holding_errors(model.generate, **arguments)
        finally:
            rehearsal.reset(token)
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # Its traceback holds this object, and the cycle would keep the model alive.
        return outputs

    def holding_errors(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`run` raises the first one. If an error passed through PEFT's wrapper, that would leave its hooks behind."""
        try:
            return generate(*args, **kwargs)
        except Exception as error:
            self._error = self._error or error
            return None

    def take(self, call: LoopCall) -> Any:
        self._is_in_loop = True  # The numerical check of a new model runs its layers.
        try:
            return self._stand_in(call)
        finally:
            self._is_in_loop = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Sees every torch operation of this thread. So even a `generate()` with a loop of its own gets nowhere."""
        if not self._is_in_loop and func in _LAYERS:
            raise Unsupported(
                "generate() runs layers outside transformers' decoding loop, as an image tower or a loop of the "
                "model's own does; pass only text, and have an own generate() call super().generate()"
            )
        return func(*args, **(kwargs or {}))


rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
