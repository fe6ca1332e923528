"""The replacement `generate()`. Stock's still prepares and checks everything; only its decoding loops are replaced."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from transformers import GenerationMixin

from hf_paged.engine.config import PagedConfig
from hf_paged.engine.engine import Engine
from hf_paged.engine.job import Call
from hf_paged.engine.loop import Loop
from hf_paged.models import family_of
from hf_paged.models.bound import Unsupported
from hf_paged.patching.padded_call import PaddedCall
from hf_paged.patching.processors import PreparedProcessors
from hf_paged.patching.recipe import Recipe
from hf_paged.patching.requests import RequestTranslator

_engines: WeakValueDictionary[int, Engine] = WeakValueDictionary()


class Deferred(Exception):
    """Carries a call that is ready to start out of `generate()`."""

    def __init__(self, padded_call: PaddedCall) -> None:
        self.padded_call = padded_call


@dataclass
class Deferral:
    """While one is set, `generate()` returns `outputs` if there are any, and otherwise raises `Deferred`."""

    call: Call | None = None
    outputs: Any = None


deferral: ContextVar[Deferral | None] = ContextVar("deferral", default=None)


class PagedGeneration:
    @cached_property
    def _paged_loop(self) -> Loop:
        """`patch` sets it. This one is for a model that was made from a patched model's class."""
        return Loop(PagedConfig())

    @property
    def engine(self) -> Engine:
        # Held weakly: a cycle would keep a deleted model's weights in memory until the next collection.
        return _engines.setdefault(id(self._paged_loop), Engine(self, self._paged_loop, RequestTranslator))

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if (deferring := deferral.get()) and deferring.outputs is not None:
            return deferring.outputs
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
            earlier = deferring and deferring.call
            call = self._paged_loop.renew(earlier) if earlier else self._open_call(stock_loop)
            if not isinstance(logits_processor, PreparedProcessors):
                raise Unsupported("the decoding loop was called directly")
            recipe = Recipe(call, generation_config, logits_processor, stopping_criteria, input_ids.shape[1])
            padded_call = PaddedCall(self._paged_loop, recipe, input_ids, arguments)
        except Unsupported as obstacle:
            self._report_fallback(str(obstacle))
            padded_call = None
        # `max_time` would count the wait for other inputs.
        if padded_call and deferring and not padded_call.is_lockstep and generation_config.max_time is None:
            deferring.call = call
            raise Deferred(padded_call)
        token = deferral.set(None)  # A `generate()` from inside this one is a call of its own.
        try:
            if padded_call is None:
                return stock_loop(input_ids, logits_processor, stopping_criteria, generation_config, **arguments)
            padded_call.start()
            return padded_call.wait()
        finally:
            if padded_call:
                padded_call.abort()
            deferral.reset(token)

    def _open_call(self: Any, stock_loop: Any) -> Call:
        loop, prepare = self._paged_loop, self.prepare_inputs_for_generation
        if getattr(prepare, "__self__", None) is not self:
            raise Unsupported("prompt tuning, or something else, has replaced prepare_inputs_for_generation")
        for method in (prepare, stock_loop):
            if not method.__module__.startswith("transformers."):
                raise Unsupported(f"the model has its own {method.__name__}")
        family = family_of(self)
        assert family
        return loop.open_call(family)

    def _report_fallback(self, cause: str) -> None:
        loop = self._paged_loop
        loop.counters.fallbacks += 1
        if cause not in loop.reported_fallbacks:
            loop.reported_fallbacks.add(cause)
            warnings.warn(f"hf_paged falls back to stock generate(): {cause}", stacklevel=2)
