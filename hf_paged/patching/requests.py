"""Preparing a `Request` as stock `generate()` would prepare that prompt alone."""

from copy import copy
from operator import index
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode

from hf_paged.decoding.grammar.notation import CONSTRAINTS
from hf_paged.decoding.step import ProcessRecipe
from hf_paged.decoding.strategy import Prompt
from hf_paged.decoding.token_texts import TokenTexts
from hf_paged.engine.request import DetailedRequest, Request
from hf_paged.engine.request_state import RequestState
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.patching.batch_view import BatchView
from hf_paged.patching.constraints import compile_constraint
from hf_paged.patching.request_builder import RequestBuilder
from hf_paged.patching.stop_string_criteria import stop_string_criteria

_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
    GenerationMode.ASSISTED_GENERATION,
)
_GENERATE_ONLY = ("return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states", "token_healing")
_COUNTS = {"num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1, "max_length": 1, "min_new_tokens": 0,
           "min_length": 0}  # fmt: skip
_LENGTHS = ("max_new_tokens", "min_new_tokens")
_SCALARS = (type(None), bool, int, float, str)
_HOST = torch.device("cpu")


class RequestTranslator:
    """Serves the requests of one call, which share the work that does not depend on them."""

    def __init__(self, snapshot: ModelSnapshot) -> None:
        self._snapshot = snapshot
        self._model = snapshot.model.module
        self._defaults, _ = self._model._prepare_generation_config(None)
        self._defaults.return_dict_in_generate = False
        self._token_texts: dict[int, TokenTexts] = {}  # By the id of the tokenizer, which each keeps alive.
        self._stop_strings: dict[tuple[int, tuple[str, ...]], Any] = {}
        self._builders: dict[str, RequestBuilder] = {}  # By `_settings_key`.
        self._is_stock = True  # Whether no code but stock's takes part in preparing a request.

    def __call__(self, request: Request) -> RequestState:
        prompt = Prompt(_token_ids(request.prompt))
        if not isinstance(request.adapter, str | None):
            raise ValueError(f"adapter must be the name of a loaded adapter, not {request.adapter!r}")
        if request.seed is not None and self._snapshot.model.lora.live_dropouts:
            raise ValueError("a seed cannot fix the tokens while an adapter's dropout is live; call model.eval()")
        if request.tokenizer is not None and not callable(getattr(request.tokenizer, "decode", None)):
            raise ValueError(f"tokenizer must be a loaded tokenizer, not {type(request.tokenizer).__name__}")
        prompt.adapter = request.adapter
        fields = dict(request.fields)
        constraint = {name: fields.pop(name) for name in (*CONSTRAINTS, "grammar") if name in fields}
        builder, input_ids = self._builder(request, fields, torch.from_numpy(np.array([prompt.tokens], np.int64)))
        if constraint:
            vocab_size = self._snapshot.model.num_logits
            prompt.grammar = compile_constraint(constraint, request.tokenizer, vocab_size, builder.config)
        seed = builder.draw_seed() if request.seed is None else index(request.seed)
        return builder.build(BatchView([prompt], input_ids), seed, pad_id=0, logprobs=request.logprobs)

    def _builder(
        self, request: Request, fields: dict[str, Any], input_ids: torch.Tensor
    ) -> tuple[RequestBuilder, torch.Tensor]:
        """Also returns the ids on the device where its processors expect them. Stock's preparation waits for a card
        many times, so it runs there only if something that it makes is going to."""
        key = _settings_key(request, fields) if self._is_stock else None
        if key in self._builders:
            return self._builders[key].with_lengths(*map(fields.get, _LENGTHS)), input_ids
        device = self._snapshot.model.device
        if self._is_stock and not any(map(callable, _callers(request))):
            builder = self._new_builder(request, fields, input_ids)
            # Unless `min_new_tokens` replaces it, `min_length` counts the prompt.
            if key and builder.suits_any_prompt and ("min_new_tokens" in fields or not builder.config.min_length):
                self._builders[key] = builder
            if device == _HOST or not builder.calls_on_tensors:
                return builder, input_ids
        input_ids = input_ids.to(device)
        return self._new_builder(request, fields, input_ids), input_ids

    def _new_builder(self, request: Request, fields: dict[str, Any], input_ids: torch.Tensor) -> RequestBuilder:
        config, width = self._config(fields, input_ids), input_ids.shape[1]
        processors = self._model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=width,
            encoder_input_ids=input_ids,
            logits_processor=LogitsProcessorList(_callers(request)),
            device=input_ids.device,
        )
        details = request.details if isinstance(request, DetailedRequest) else None
        criteria = self._criteria(config, request.tokenizer)
        return RequestBuilder(self._snapshot, config, processors, criteria, width, details)

    def _config(self, fields: dict[str, Any], input_ids: torch.Tensor) -> Any:
        model, config = self._model, copy(self._defaults)
        for name, least in _COUNTS.items():
            if (value := fields.get(name)) is not None and (not hasattr(value, "__index__") or value < least):
                raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}")
        if refused := [name for name in _GENERATE_ONLY if fields.get(name)]:
            raise ValueError(f"only model.generate() takes {refused}; a request has logprobs=True")
        # None means "inherit" where a value is a must.
        fields = {name: value for name, value in fields.items() if value is not None or name not in _COUNTS}
        if unknown := config.update(**fields):
            raise ValueError(f"{sorted(unknown)} are not fields of GenerationConfig; check their spelling")
        if (mode := config.get_generation_mode()) not in _MODES:
            raise ValueError(f"the engine does not do {mode.value}; use model.generate()")
        model._prepare_special_tokens(config, True, device=input_ids.device)
        is_default = {
            name: fields.get(name) is None and getattr(model.generation_config, name) is None
            for name in ("max_length", "min_length")
        }
        width = input_ids.shape[1]
        model._prepare_generated_length(config, *is_default.values(), "input_ids", width, input_ids)
        model._validate_generated_length(config, width, has_default_max_length=False)
        return config

    def _criteria(self, config: Any, tokenizer: Any) -> list[Any]:
        strings, config.stop_strings = config.stop_strings, None
        criteria = list(self._model._get_stopping_criteria(config, StoppingCriteriaList()))
        if strings:
            if tokenizer is None:
                raise ValueError("stop_strings need a tokenizer: pass Request(..., tokenizer=tokenizer)")
            key = id(tokenizer), (strings,) if isinstance(strings, str) else tuple(strings)
            if not all(isinstance(string, str) and string for string in key[1]):
                raise ValueError(f"stop_strings must be strings that are not empty, not {strings!r}")
            if id(tokenizer) not in self._token_texts:
                self._token_texts[id(tokenizer)] = TokenTexts(tokenizer)
            if key not in self._stop_strings:
                self._stop_strings[key] = stop_string_criteria(self._token_texts[id(tokenizer)], key[1])
            criteria.append(self._stop_strings[key])
        return criteria


def _callers(request: Request) -> list[Any]:
    own = request.logits_processor
    callers = list(own) if isinstance(own, list | tuple) else [] if own is None else [own]
    if not all(callable(processor) or isinstance(processor, ProcessRecipe) for processor in callers):
        raise ValueError("logits_processor must be a callable or a list of callables")
    return callers


def _settings_key(request: Request, fields: dict[str, Any]) -> str | None:
    """The same for requests that differ only in their prompts and in how many tokens they ask for. None if that is not
    plain to see, or if stock would have something to say about those numbers."""
    most, least = fields.get("max_new_tokens"), fields.get("min_new_tokens", 0)
    if not (type(most) is type(least) is int and 0 <= least <= most and 0 < most < 2**31):
        return None
    if _callers(request) or isinstance(request, DetailedRequest):
        return None
    for value in fields.values():
        if not all(type(part) in _SCALARS for part in (value if type(value) in (list, tuple) else (value,))):
            return None
    return repr([id(request.tokenizer), *(name if name in _LENGTHS else (name, fields[name]) for name in fields)])


def _token_ids(prompt: Any) -> list[int]:
    try:
        return list(map(index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise ValueError("the prompt must be a flat list of token ids, such as tokenizer(text).input_ids") from None
