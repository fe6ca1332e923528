"""The LoRA adapters that a request can choose among."""

from collections.abc import Mapping
from typing import Any

from hf_paged.models.errors import Unsupported
from hf_paged.models.lora.layers import BASE
from hf_paged.server.errors import ApiError, invalid

_UNNAMED = "default"  # PEFT's name for an adapter that was given none. It counts as a part of the model.
_ANY_MODEL = ("tgi", "dummy")  # What TGI's client and the Hub's send when their caller names no model.
_MAX_QUOTED = 256


class Adapters:
    """Maps the names that clients use to PEFT's. If `served` is None, a model's adapters go by their own names."""

    def __init__(self, engine: Any, model_name: str, served: Mapping[str, str] | None) -> None:
        loaded = list(getattr(engine.model, "peft_config", None) or ())
        self._model_name = model_name
        self._peft_names = {name: name for name in loaded if name != _UNNAMED} if served is None else dict(served)
        self._default = None if not served else _UNNAMED if _UNNAMED in loaded else BASE
        try:
            for peft_name in self._peft_names.values():
                engine.snapshot().model.lora.check_choice(peft_name)
        except Unsupported as obstacle:
            if served:
                raise ValueError(f"the adapters cannot be served side by side: {obstacle}") from None
            self._peft_names = {}
        if model_name in self._peft_names:
            raise ValueError(f"an adapter has the model's own name, {model_name!r}; give it another")

    @property
    def names(self) -> list[str]:
        return list(self._peft_names)

    def by_id(self, adapter_id: str | None) -> str | None:
        """The engine's name for a native request's `adapter_id`."""
        if not adapter_id:
            return self._default
        if adapter_id not in self._peft_names:
            known = f"choose from {self.names}" if self.names else "the server was started without --lora-adapters"
            raise invalid(f"`adapter_id` {adapter_id[:_MAX_QUOTED]!r} is not loaded; {known}")
        return self._peft_names[adapter_id]

    def by_model(self, model: str | None) -> str | None:
        """The engine's name for an OpenAI request's `model`. Any name will do while there are no adapters."""
        if model in self._peft_names:
            return self._peft_names[model]
        if model and self._peft_names and model not in (self._model_name, *_ANY_MODEL):
            raise self.unknown(model)
        return self._default

    def unknown(self, model: str) -> ApiError:
        message = f"The `model` {model[:_MAX_QUOTED]!r} is not served; choose from {[self._model_name, *self.names]}"
        return ApiError(404, "model_not_found", message)
