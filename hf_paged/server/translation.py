"""From a prompt and its options to a request for the engine."""

from collections.abc import Iterable
from dataclasses import replace
from secrets import randbits
from typing import Any

from transformers import WatermarkLogitsProcessor

from hf_paged.decoding.grammar.matching import Grammar
from hf_paged.decoding.penalties import CountPenalty, LogitBias, SharePenalty
from hf_paged.decoding.repetition import RepetitionPenalty
from hf_paged.engine.request import DetailedRequest, Details
from hf_paged.lazy import lazy_property
from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import check_at_most, invalid
from hf_paged.server.options import Options
from hf_paged.server.served_model import ServedModel
from hf_paged.server.stops import BeamStopTest, StopTest
from hf_paged.server.vocabulary import Vocabulary

_COLDEST = 1e-10  # The lowest temperature. It is already as good as greedy, and a lower one could overflow float32.
_KEPT_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "transformers_version")
_NEUTRAL_FIELDS = {"min_length": 0, "min_new_tokens": 0, "length_penalty": 1.0, "early_stopping": False}


class Translator:
    def __init__(self, model: ServedModel, vocabulary: Vocabulary, config: ServerConfig) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._config = config
        # As in TGI, the model's own generation settings do not reach a client who did not ask for them.
        inherited = model.generation_config.to_diff_dict()
        self._base_fields: dict[str, Any] = {
            name: _NEUTRAL_FIELDS.get(name) for name in inherited if name not in _KEPT_FIELDS and name[0] != "_"
        }
        self._base_fields["eos_token_id"] = model.eos_ids or None

    def prompt_ids(self, prompt: str | list[int], options: Options) -> list[int]:
        limit = self._model.max_input_tokens
        too_long = f"`inputs` must have at most {limit} tokens (the server's --max-input-tokens). Given:"
        if count := options.truncate:
            if count < 0:
                count = max(1, min(limit, self._model.max_total_tokens - (options.max_new_tokens or 1)))
            check_at_most(options.truncate_name, count, limit, "--max-input-tokens")
            token_ids = self._vocabulary.last_tokens(prompt, options.add_special_tokens, count)
        elif not isinstance(prompt, str):
            token_ids = prompt
        elif self._vocabulary.is_far_over(prompt, limit):
            raise invalid(f"{too_long} more than {limit}")
        else:
            token_ids = self._vocabulary.encode(prompt, options.add_special_tokens)
        if not token_ids:
            raise invalid("`inputs` cannot be empty")
        if len(token_ids) > limit:
            raise invalid(f"{too_long} {len(token_ids)}")
        return token_ids

    def request(self, prompt: list[int], options: Options, grammar: Grammar | None) -> DetailedRequest:
        if options.max_new_tokens == 0:  # Computing the prompt gives one token at no cost, and nobody will see it.
            options = replace(options, max_new_tokens=1, num_outputs=1, num_beams=1, do_sample=False)
        if grammar and (options.min_new_tokens or options.ignores_eos):
            raise invalid("`min_tokens` and `ignore_eos` cannot be combined with a grammar, which decides the end")
        stop = self._stop_test(prompt, options) if options.stop else None
        seed = randbits(64) if options.seed is None else options.seed
        return DetailedRequest(
            prompt,
            Details(
                options.top_n, options.prompt_logprobs, must_fit=True, stop=stop, prompt_top_n=options.prompt_top_n
            ),
            seed=seed if options.do_sample else None,
            tokenizer=self._vocabulary,
            logits_processor=self._processors(options),
            adapter=options.adapter,
            grammar=grammar,
            logprobs=options.logprobs,
            **self._fields(len(prompt), options),
        )

    def _stop_test(self, prompt: list[int], options: Options) -> StopTest | BeamStopTest:
        if options.num_beams > 1:
            return BeamStopTest(options.stop, self._vocabulary)
        return StopTest(options.stop, self._vocabulary, prompt, options.num_distinct)

    def _fields(self, prompt_length: int, options: Options) -> dict[str, Any]:
        fields = self._base_fields | {
            "do_sample": options.do_sample,
            "num_beams": options.num_beams,
            "num_return_sequences": options.num_distinct,
            "repetition_penalty": 1.0 if options.watermark else options.repetition_penalty,
        }
        max_new_tokens = self._max_new_tokens(prompt_length, options)
        if self._model.generation_config.max_new_tokens is None:  # transformers warns whenever it finds both.
            fields["max_length"] = prompt_length + max_new_tokens
        else:
            fields["max_new_tokens"] = max_new_tokens
        if options.min_new_tokens > max_new_tokens:
            raise invalid(f"`min_tokens` must be at most the {max_new_tokens} tokens that the answer may have")
        if options.min_new_tokens:
            fields["min_length"] = prompt_length + options.min_new_tokens
        if options.stop_ids or options.ignores_eos:
            self._check_tokens("stop_token_ids", options.stop_ids)
            fields["eos_token_id"] = [*(() if options.ignores_eos else self._model.eos_ids), *options.stop_ids] or None
        if options.num_beams > 1:
            fields["length_penalty"] = options.length_penalty
        if options.do_sample:
            fields["temperature"] = max(options.temperature, _COLDEST)
            fields |= {"top_k": options.top_k, "top_p": options.top_p, "typical_p": options.typical_p}
            fields["min_p"] = options.min_p or None
        if self._config.speculate and options.width == 1:
            fields["prompt_lookup_num_tokens"] = self._config.speculate
        return fields

    def _max_new_tokens(self, prompt_length: int, options: Options) -> int:
        asked, limit = options.max_new_tokens, self._model.max_total_tokens
        if asked is None:
            return self._model.room_for_new_tokens(prompt_length, max(options.num_distinct, options.num_beams))
        if prompt_length + asked > limit:
            raise invalid(
                f"`inputs` tokens + `{options.length_name}` must be <= {limit} (the server's --max-total-tokens). "
                f"Given: {prompt_length} `inputs` tokens and {asked} `{options.length_name}`"
            )
        return asked

    def _processors(self, options: Options) -> list[Any]:
        """The logits processors, in TGI's order.

        The engine's own repetition penalty is not used where it would run before the watermark.
        """
        processors: list[Any] = []
        if options.watermark:
            processors.append(self._watermark)
            if options.repetition_penalty != 1:
                processors.append(RepetitionPenalty(options.repetition_penalty))
        if options.share_penalty:
            processors.append(SharePenalty(options.share_penalty))
        if options.frequency_penalty or options.presence_penalty:
            processors.append(CountPenalty(options.frequency_penalty, options.presence_penalty))
        if options.logit_bias:
            self._check_tokens("logit_bias", options.logit_bias)
            processors.append(LogitBias(options.logit_bias, self._model.vocab_size))
        return processors

    def _check_tokens(self, name: str, token_ids: Iterable[int]) -> None:
        if (highest := max(token_ids, default=0)) >= self._model.vocab_size:
            raise invalid(f"`{name}` names token {highest}, but the model has {self._model.vocab_size} tokens")

    @lazy_property
    def _watermark(self) -> Any:
        """All requests can share one processor, because it reseeds itself for each row and steps run one at a time."""
        model, config = self._model, self._config
        return WatermarkLogitsProcessor(model.vocab_size, model.device, config.watermark_gamma, config.watermark_delta)
