"""Preparing a `Request` as stock `generate()` would prepare that prompt alone."""

from copy import copy
from operator import index
from typing import Any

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


class RequestTranslator:
    """Serves the requests of one call, which share the work that does not depend on them."""

    def __init__(self, snapshot: ModelSnapshot) -> None:
        self._snapshot = snapshot
        self._model = snapshot.model.module
        self._defaults, _ = self._model._prepare_generation_config(None)
        self._defaults.return_dict_in_generate = False
        self._token_texts: dict[int, TokenTexts] = {}  # By the id of the tokenizer, which each keeps alive.
        self._stop_strings: dict[tuple[int, tuple[str, ...]], Any] = {}

    def __call__(self, request: Request) -> RequestState:
        model, device = self._model, self._snapshot.model.device
        prompt = Prompt(_token_ids(request.prompt))
        if not isinstance(request.adapter, str | None):
            raise ValueError(f"adapter must be the name of a loaded adapter, not {request.adapter!r}")
        if request.seed is not None and self._snapshot.model.lora.live_dropouts:
            raise ValueError("a seed cannot fix the tokens while an adapter's dropout is live; call model.eval()")
        prompt.adapter = request.adapter
        input_ids = torch.tensor([prompt.token_ids], dtype=torch.long, device=device)
        fields = dict(request.fields)
        constraint = {name: fields.pop(name) for name in (*CONSTRAINTS, "grammar") if name in fields}
        config = self._config(fields, input_ids)
        vocab_size = self._snapshot.model.num_logits
        prompt.grammar = compile_constraint(constraint, request.tokenizer, vocab_size, config)
        own = request.logits_processor
        callers = list(own) if isinstance(own, list | tuple) else [] if own is None else [own]
        if not all(callable(processor) or isinstance(processor, ProcessRecipe) for processor in callers):
            raise ValueError("logits_processor must be a callable or a list of callables")
        if request.tokenizer is not None and not callable(getattr(request.tokenizer, "decode", None)):
            raise ValueError(f"tokenizer must be a loaded tokenizer, not {type(request.tokenizer).__name__}")
        processors = model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=len(prompt),
            encoder_input_ids=input_ids,
            logits_processor=LogitsProcessorList(callers),
            device=device,
        )
        details = request.details if isinstance(request, DetailedRequest) else None
        builder = RequestBuilder(
            self._snapshot, config, processors, self._criteria(config, request.tokenizer), len(prompt), details
        )
        seed = builder.draw_seed() if request.seed is None else index(request.seed)
        return builder.build(BatchView([prompt], input_ids), seed, pad_id=0, logprobs=request.logprobs)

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


def _token_ids(prompt: Any) -> list[int]:
    try:
        token_ids = [index(token_id) for token_id in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        raise ValueError("the prompt must be a flat list of token ids, such as tokenizer(text).input_ids") from None
    return token_ids
