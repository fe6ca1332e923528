"""A `Request` on a model that overrides a part of `generate()`. It has no fallback: it honours that, or is refused."""

from collections import Counter
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from hf_paged.engine.request import Request
from hf_paged.engine.request_state import RequestState
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.models.errors import Unsupported, summary
from hf_paged.models.stand_in import StandIn
from hf_paged.patching.loop_call import LoopCall, check_loop
from hf_paged.patching.overrides import Overrides, listed
from hf_paged.patching.processors import PreparedProcessors
from hf_paged.patching.rehearsal import OWN_LOOP, Rehearsal
from hf_paged.patching.requests import RequestTranslator
from hf_paged.patching.vetting import check_criteria, vet_processors

_LOOPS = {"beam_search": "_beam_search", "beam_sample": "_beam_search", "assisted_generation": "_assisted_decoding"}
# What `generate()` takes and a config does not hold. A request has only the config to carry a change.
_BESIDE_CONFIG = ("streamer", "inputs_embeds", "assistant_model")
_LIMITS = ("max_length", "max_time", "eos_token_id", "stop_strings")


class CheckedTranslator(RequestTranslator):
    def __init__(self, snapshot: ModelSnapshot) -> None:
        super().__init__(snapshot)
        self._overrides = Overrides(self._model)
        self._is_stock = not self._overrides.names
        self._model = _Vetted(self._model, self._overrides)
        self._tokenizer: Any = None

    def __call__(self, request: Request) -> RequestState:
        self._tokenizer = request.tokenizer
        return super().__call__(request)

    def _config(self, fields: dict[str, Any], input_ids: Tensor) -> Any:
        config = super()._config(fields, input_ids)
        if names := self._overrides.in_preparation:
            settings = {name: getattr(config, name) for name in fields}
            try:
                config = self._rehearsed_config(settings, input_ids)
            except Exception as error:
                cause = str(error).partition("; ")[0] if isinstance(error, Unsupported) else summary(error)
                raise Unsupported(
                    f"a request cannot honour the model's own {listed(names)}: {cause}; use model.generate()"
                ) from error
        check_loop(_LOOPS.get(config.get_generation_mode().value, "_sample"), config, self._overrides)
        return config

    def _rehearsed_config(self, settings: dict[str, Any], input_ids: Tensor) -> Any:
        """A request does not go through `generate()`. So that is rehearsed, and may change nothing but settings."""
        model = self._snapshot.model.module
        calls: list[LoopCall] = []
        answers: list[Tensor] = []

        def answer(call: LoopCall) -> Tensor:
            with torch.random.fork_rng(devices=[], enabled=bool(call.config.do_sample)):
                call.plan(model.engine, self._snapshot)
            self._check_only_settings_differ(call, input_ids)
            calls.append(call)
            answers.append(_made_up_answer(call, self._snapshot))
            return answers[-1].clone()

        settings |= {"input_ids": input_ids.clone(), "attention_mask": torch.ones_like(input_ids)}
        if self._tokenizer is not None and settings.get("stop_strings", model.generation_config.stop_strings):
            settings["tokenizer"] = self._tokenizer
        if model.generation_config.return_dict_in_generate:
            settings["return_dict_in_generate"] = False
        returned = Rehearsal(answer).run(model, settings)
        if len(calls) != 1:
            raise Unsupported(OWN_LOOP)
        # Leaving out the prompt is no change, since a result holds only the new tokens anyway.
        unchanged = answers[0], answers[0][:, input_ids.shape[1] :]
        if not isinstance(returned, Tensor) or not any(map(returned.equal, unchanged)):
            raise Unsupported("it changes the output")
        return calls[0].config

    def _check_only_settings_differ(self, call: LoopCall, input_ids: Tensor) -> None:
        mask = call.arguments.get("attention_mask")
        if not call.input_ids[:1].equal(input_ids) or (mask is not None and not mask.all()):
            raise Unsupported("it changes the prompt")
        if len(call.input_ids) != max(call.config.num_beams, call.config.num_return_sequences):
            raise Unsupported("it adds prompts")
        given = [name for name in _BESIDE_CONFIG if call.arguments.get(name) is not None]
        given += [name for name, value in call.arguments.items() if getattr(value, "_is_user_defined", False)]
        if given:
            raise Unsupported(f"it passes `{given[0]}`")
        # The request makes these again from the config, so the call may have none that the config does not give.
        config = copy(call.config)
        processors = self._snapshot.model.module._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=input_ids.shape[1],
            encoder_input_ids=input_ids,
            logits_processor=LogitsProcessorList(),
            device=input_ids.device,
        )
        if getattr(call.processors, "callers", ()) or _kinds(call.processors) != _kinds(processors):
            raise Unsupported("it passes a logits processor")
        criteria = self._criteria(config, self._tokenizer)
        if _kinds(call.criteria) != _kinds(criteria) or _limits(call.criteria) != _limits(criteria):
            raise Unsupported("it passes a stopping criterion")


def _kinds(parts: Any) -> Counter[type]:
    return Counter(map(type, parts))


def _limits(criteria: Any) -> set[str]:
    """A criterion that is passed takes the place of stock's of the same type, so its type does not give it away."""
    return {f"{getattr(criterion, name)}" for criterion in criteria for name in _LIMITS if hasattr(criterion, name)}


def _made_up_answer(call: LoopCall, snapshot: ModelSnapshot) -> Tensor:
    prompts = call.input_ids[: call.config.num_return_sequences]
    new_tokens = prompts.new_tensor(snapshot.model.caller.probe_tokens(4))
    return torch.cat((prompts, new_tokens.expand(len(prompts), -1)), dim=1)


class _Vetted(StandIn):
    """The model, with its processors and criteria checked as they are in `generate()`."""

    def __init__(self, model: Any, overrides: Overrides) -> None:
        super().__init__(model)
        self._overrides = overrides

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> PreparedProcessors:
        return vet_processors(self._module._get_logits_processor(*args, **kwargs), self._overrides)

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = self._module._get_stopping_criteria(*args, **kwargs)
        check_criteria(criteria)
        return criteria
