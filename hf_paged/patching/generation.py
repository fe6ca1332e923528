"""The replacement `generate()`. Stock's still prepares and checks everything; only its decoding loops are replaced."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import wraps
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.compiler import is_compiling
from transformers import GenerationMixin, LogitsProcessorList
from transformers.utils import ModelOutput

from hf_paged.config import PagedConfig
from hf_paged.engine.core_client import CoreClient
from hf_paged.engine.engine import Engine
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.lazy import lazy_property
from hf_paged.models.errors import Unsupported
from hf_paged.models.mixins import Redirected, stock_class
from hf_paged.models.step import current_step
from hf_paged.notices import warn
from hf_paged.patching.adapter_names import take_names, watch_peft
from hf_paged.patching.constrained_fallback import run_constrained
from hf_paged.patching.constraints import current_constraints, taking_constraints, warn_if_in_config
from hf_paged.patching.loop_call import LoopCall
from hf_paged.patching.overrides import Overrides
from hf_paged.patching.padded_call import PaddedCall
from hf_paged.patching.private_names import find_incompatibility
from hf_paged.patching.processors import PreparedProcessors
from hf_paged.patching.rehearsal import OWN_LOOP, rehearsal
from hf_paged.patching.request_overrides import CheckedTranslator
from hf_paged.patching.stop_string_criteria import prepare_criteria
from hf_paged.pickling import new_patched_model


@dataclass
class Deferral:
    """While the pipeline has set one, `generate()` does not run its call. It leaves it here, and returns the prompt."""

    snapshot: ModelSnapshot | None = None  # Kept from call to call, so that their prompts can share blocks.
    call: PaddedCall | None = None
    num_calls: int = 0  # Of `generate()`, for this input.


deferral: ContextVar[Deferral | None] = ContextVar("deferral", default=None)
_incompatibilities: WeakKeyDictionary[CoreClient, str | None] = WeakKeyDictionary()


def _replacement(method: Callable[..., Any]) -> Callable[..., Any]:
    """For an override of a private method. It steps aside if transformers is not as we know it."""
    name = method.__name__

    @wraps(getattr(GenerationMixin, name, method))  # Stock reads some of the signatures.
    def replacement(self: "PagedGeneration", *args: Any, **kwargs: Any) -> Any:
        if self._incompatibility:
            return getattr(self._stock, name)(*args, **kwargs)
        return method(self, *args, **kwargs)

    return replacement


class PagedGeneration(Redirected):
    """The mixin that `patch` gives a model. Pickles of version 1 name it, so it must stay in this module."""

    @lazy_property
    def _paged_client(self) -> CoreClient:
        """`patch` sets it. This one is for a model that was made from a patched model's class."""
        return CoreClient(PagedConfig())

    @property
    def engine(self) -> Engine:
        # An engine keeps its model alive. If the model kept the engine too, `del model` would not free the weights.
        client = self._paged_client
        if _adds_virtual_tokens(sys._getframe(1)):
            return _PromptTunedEngine(self, client)
        if (engine := client.engine()) is None or engine.model is not self:
            engine = PatchedEngine(self, client)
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
        watch_peft()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT is adding its first adapter, and may have been imported only now.
            watch_peft()
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A step does not come through here. So a call that does during a step is a hook's own, and must be stock."""
        if is_compiling() or current_step.get() is None:
            return self._stock.__call__(*args, **kwargs)
        token = current_step.set(None)
        try:
            return self._stock.__call__(*args, **kwargs)
        finally:
            current_step.reset(token)

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with take_names(self, kwargs), taking_constraints(kwargs):
            if rehearsing := rehearsal.get():
                return rehearsing.holding_errors(self._paged_generate, args, kwargs)
            return self._paged_generate(args, kwargs)

    @_replacement
    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode("_sample", *args, **kwargs)

    @_replacement
    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode("_beam_search", *args, **kwargs)

    @_replacement
    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode("_assisted_decoding", *args, **kwargs)

    @_replacement
    def _get_deprecated_gen_repo(self, *args: Any, **kwargs: Any) -> str | None:
        if repo := self._stock._get_deprecated_gen_repo(*args, **kwargs):
            self._leave_loops(f"this decoding mode lives in {repo}; use greedy decoding, sampling or beam search")
        return repo

    @_replacement
    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = self._stock._get_logits_processor(*args, **kwargs)
        if type(processors) is not LogitsProcessorList:  # A subclass's own container may do more than call its items.
            return processors
        prepared = PreparedProcessors(processors)
        prepared.callers = tuple(kwargs.get("logits_processor") or ())
        return prepared

    @_replacement
    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        return prepare_criteria(self._stock._get_stopping_criteria, *args, **kwargs)

    @property
    def _stock(self) -> Any:
        return super(PagedGeneration, self)  # noqa: UP008  torch 2.11 cannot compile a bare super() here.

    @property
    def _incompatibility(self) -> str | None:
        """`patch` looks for one. A model that was unpickled, or made from a patched class, does so when first used."""
        if self._paged_client not in _incompatibilities:
            self._check_transformers()
        return _incompatibilities[self._paged_client]

    def _check_transformers(self) -> None:
        _incompatibilities[self._paged_client] = find_incompatibility(self)

    def _paged_generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        if isinstance(inputs, Tensor) and not inputs.numel() and kwargs.get("inputs_embeds") is None:
            raise ValueError(f"the prompt is empty (input_ids has shape {tuple(inputs.shape)}); give at least 1 token")
        if cause := self._incompatibility or _bypass(kwargs):
            self._leave_loops(cause)
            return self._stock.generate(*args, **kwargs)
        if deferring := deferral.get():
            deferring.num_calls += 1
        counters = self._paged_client.counters
        before = counters.steps, counters.fallbacks
        outputs = self._stock.generate(*args, **kwargs)
        if (constraints := current_constraints.get()) and not constraints.has_reached_loop:
            raise constraints.refusal(OWN_LOOP)
        # Anything else may be a stream, whose tokens are still to come.
        is_complete = isinstance(outputs, Tensor | ModelOutput) and not (deferring or rehearsal.get())
        if is_complete and (counters.steps, counters.fallbacks) == before and "generate" in Overrides(self).names:
            self._fall_back(OWN_LOOP)
        return outputs

    def _decode(
        self,
        loop: str,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        grammars = []
        if constraints := current_constraints.get():
            constraints.has_reached_loop = True
            num_prompts = len(input_ids) // max(generation_config.num_beams, generation_config.num_return_sequences)
            grammars = constraints.compile(num_prompts, self.config.get_text_config().vocab_size, generation_config)
        else:
            warn_if_in_config(generation_config)
        asked = LoopCall(
            self, loop, input_ids, logits_processor, stopping_criteria, generation_config, arguments, grammars
        )
        if rehearsing := rehearsal.get():
            return rehearsing.take(asked)
        deferring = deferral.get()
        try:
            snapshot, call = asked.plan(self.engine, deferring.snapshot if deferring else None)
        except Unsupported as obstacle:
            # Stock would show the constraint to the assistant, in tokens of another vocabulary.
            is_beyond_reach = arguments.get("assistant_tokenizer") is not None
            (self._leave_loops if is_beyond_reach else self._fall_back)(str(obstacle))
            call = None
        # `max_time` would count the wait for other inputs. Token healing makes calls of its own, and reads them.
        can_wait = call and not call.is_lockstep and generation_config.max_time is None
        if can_wait and deferring and deferring.num_calls == 1:
            deferring.snapshot, deferring.call = snapshot, call
            return input_ids
        token = deferral.set(None)  # A `generate()` from inside this one is a call of its own.
        try:
            if call is None:
                stock_loop = getattr(self._stock, loop)
                if any(grammars):
                    return run_constrained(stock_loop, asked)
                return stock_loop(input_ids, logits_processor, stopping_criteria, generation_config, **arguments)
            with call.submitted():
                return call.wait()
        finally:
            deferral.reset(token)

    def _leave_loops(self, cause: str) -> None:
        """Fall back to code that no constraint can be handed to."""
        if constraints := current_constraints.get():
            raise constraints.refusal(cause)
        self._fall_back(cause)

    def _fall_back(self, cause: str) -> None:
        if rehearsal.get():
            raise Unsupported(cause)
        self._report_fallback(cause)

    def _report_fallback(self, cause: str) -> None:
        client = self._paged_client
        client.counters.fallbacks += 1
        if cause not in client.reported_fallbacks:
            client.reported_fallbacks.add(cause)
            warn(f"hf_paged falls back to stock generate(): {cause}")


class PatchedEngine(Engine):
    """It does not look at its model through a transformers that has changed under us."""

    def __init__(self, model: PagedGeneration, client: CoreClient) -> None:
        super().__init__(model, client, CheckedTranslator)

    def snapshot(self, earlier: ModelSnapshot | None = None) -> ModelSnapshot:
        if not self._client.is_closed and (cause := self.model._incompatibility):
            raise Unsupported(cause)
        return super().snapshot(earlier)


class _PromptTunedEngine(PatchedEngine):
    """It has the base model's config and stats, and refuses work."""

    def _servable_snapshot(self) -> ModelSnapshot:
        raise Unsupported(
            "the engine would leave out the adapter's virtual tokens, which PEFT's own code adds; use model.generate() "
            "or the model's forward"
        )


def _adds_virtual_tokens(caller: FrameType) -> bool:
    """Prompt tuning leaves no mark on the base model. Its wrapper shows only as it passes on the search for a name."""
    wrapper = caller.f_locals.get("self") if caller.f_code.co_name == "__getattr__" else None
    own = getattr(wrapper, "__dict__", {})
    return "prompt_tokens" in own and not own.get("_adapters_disabled")


def _bypass(arguments: dict[str, Any]) -> str | None:
    """Why stock would reach none of its own decoding loops."""
    if arguments.get("custom_generate") is not None:
        return "custom_generate brings its own decoding loop; leave it out"
    if arguments.get("cache_implementation") == "paged":
        return "cache_implementation='paged' asks for transformers' own continuous batching; leave it out"
    return None
