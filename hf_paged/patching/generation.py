"""The replacement `generate()`. Stock's still prepares and checks everything; only its decoding loops are replaced."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import wraps
from typing import Any
from weakref import ref

from torch import Tensor
from transformers import GenerationMixin

from hf_paged.config import PagedConfig
from hf_paged.engine.core_client import CoreClient
from hf_paged.engine.engine import Engine
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.lazy import lazy_property
from hf_paged.models.mixins import stock_class
from hf_paged.models.paged_model import Unsupported
from hf_paged.patching.padded_call import PaddedCall
from hf_paged.patching.processors import PreparedProcessors
from hf_paged.patching.request_builder import RequestBuilder
from hf_paged.patching.requests import RequestTranslator
from hf_paged.patching.stop_string_criteria import prepare_criteria
from hf_paged.pickling import new_patched_model


@dataclass
class Deferral:
    """While the pipeline has set one, `generate()` does not run its call. It leaves it here, and returns the prompt."""

    snapshot: ModelSnapshot | None = None  # Kept from call to call, so that their prompts can share blocks.
    call: PaddedCall | None = None


deferral: ContextVar[Deferral | None] = ContextVar("deferral", default=None)


class PagedGeneration:
    """The mixin that `patch` gives a model. Pickles of version 1 name it, so it must stay in this module."""

    @lazy_property
    def _paged_client(self) -> CoreClient:
        """`patch` sets it. This one is for a model that was made from a patched model's class."""
        return CoreClient(PagedConfig())

    @property
    def engine(self) -> Engine:
        # An engine keeps its model alive. If the model kept the engine too, `del model` would not free the weights.
        client = self._paged_client
        if (engine := client.engine()) is None or engine.model is not self:
            engine = Engine(self, client, RequestTranslator)
            client.engine = ref(engine)
        return engine

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """A copy of the model gets an engine of its own, with the same config."""
        state = {name: value for name, value in self.__getstate__().items() if name != "_paged_client"}
        return new_patched_model, (stock_class(self), asdict(self._paged_client.config)), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_paged_loop" in state:  # Its name in version 1.
            state["_paged_client"] = state.pop("_paged_loop")
        self._stock.__setstate__(state)

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        if isinstance(inputs, Tensor) and not inputs.numel() and kwargs.get("inputs_embeds") is None:
            raise ValueError(f"the prompt is empty (input_ids has shape {tuple(inputs.shape)}); give at least 1 token")
        if kwargs.get("custom_generate") is not None:
            self._report_fallback("custom_generate brings its own decoding loop")
        elif kwargs.get("cache_implementation") == "paged":
            self._report_fallback("cache_implementation='paged' asks for transformers' own continuous batching")
        return self._stock.generate(*args, **kwargs)

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode(self._stock._sample, *args, **kwargs)

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode(self._stock._beam_search, *args, **kwargs)

    @wraps(GenerationMixin._assisted_decoding)  # Stock reads the signature.
    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode(self._stock._assisted_decoding, *args, **kwargs)

    def _get_deprecated_gen_repo(self, *args: Any, **kwargs: Any) -> str | None:
        if repo := self._stock._get_deprecated_gen_repo(*args, **kwargs):
            self._report_fallback(f"this decoding mode lives in {repo}")
        return repo

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> PreparedProcessors:
        prepared = PreparedProcessors(self._stock._get_logits_processor(*args, **kwargs))
        prepared.callers = tuple(kwargs.get("logits_processor") or ())
        return prepared

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        return prepare_criteria(self._stock._get_stopping_criteria, *args, **kwargs)

    @property
    def _stock(self) -> Any:
        return super()

    def _decode(
        self,
        stock_loop: Callable[..., Any],
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        deferring = deferral.get()
        try:
            self._check_methods(stock_loop)
            if not isinstance(logits_processor, PreparedProcessors):
                raise Unsupported("the decoding loop was called directly")
            snapshot = self.engine.snapshot(deferring.snapshot if deferring else None)
            builder = RequestBuilder(
                snapshot, generation_config, logits_processor, stopping_criteria, input_ids.shape[1]
            )
            call = PaddedCall(self.engine, builder, input_ids, arguments)
        except Unsupported as obstacle:
            self._report_fallback(str(obstacle))
            call = None
        # `max_time` would count the wait for other inputs.
        if call and deferring and not call.is_lockstep and generation_config.max_time is None:
            deferring.snapshot, deferring.call = snapshot, call
            return input_ids
        token = deferral.set(None)  # A `generate()` from inside this one is a call of its own.
        try:
            if call is None:
                return stock_loop(input_ids, logits_processor, stopping_criteria, generation_config, **arguments)
            with call.submitted():
                return call.wait()
        finally:
            deferral.reset(token)

    def _check_methods(self: Any, stock_loop: Any) -> None:
        prepare = self.prepare_inputs_for_generation
        if getattr(prepare, "__self__", None) is not self:
            raise Unsupported("prompt tuning, or something else, has replaced prepare_inputs_for_generation")
        for method in (prepare, stock_loop):
            if not method.__module__.startswith("transformers."):
                raise Unsupported(f"the model has its own {method.__name__}")

    def _report_fallback(self, cause: str) -> None:
        client = self._paged_client
        client.counters.fallbacks += 1
        if cause not in client.reported_fallbacks:
            client.reported_fallbacks.add(cause)
            warnings.warn(f"hf_paged falls back to stock generate(): {cause}", stacklevel=2)
