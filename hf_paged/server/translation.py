"""From a prompt and its options to a request for the engine."""

from secrets import randbits
from typing import Any

from llguidance import LLMatcher
from transformers import WatermarkLogitsProcessor

from hf_paged.chat.penalties import CountPenalty, LogitBias, SharePenalty
from hf_paged.decoding.repetition import RepetitionPenalty
from hf_paged.engine.request import DetailedRequest, Details
from hf_paged.lazy import lazy_property
from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import check_at_most, invalid
from hf_paged.server.grammar.masking import GrammarMask
from hf_paged.server.options import Options
from hf_paged.server.served_model import ServedModel
from hf_paged.server.stops import StopTest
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
        if isinstance(prompt, str) and not options.truncate and self._is_far_too_long(prompt, limit):
            raise invalid(f"{too_long} more than {2 * limit}")
        token_ids = self._vocabulary.encode(prompt, options.add_special_tokens) if isinstance(prompt, str) else prompt
        if options.truncate:
            check_at_most("truncate", options.truncate, limit, "--max-input-tokens")
            token_ids = token_ids[-options.truncate :]
        if not token_ids:
            raise invalid("`inputs` cannot be empty")
        if len(token_ids) > limit:
            raise invalid(f"{too_long} {len(token_ids)}")
        return token_ids

    def request(self, prompt: list[int], options: Options, matcher: LLMatcher | None) -> DetailedRequest:
        stop = StopTest(options.stop, self._vocabulary, prompt, options.num_beams > 1) if options.stop else None
        seed = randbits(64) if options.seed is None else options.seed
        return DetailedRequest(
            prompt,
            Details(options.top_n, options.prompt_logprobs, must_fit=True, stop=stop),
            seed=seed if options.do_sample else None,
            tokenizer=self._vocabulary,
            logits_processor=self._processors(options, matcher),
            logprobs=options.logprobs,
            **self._fields(len(prompt), options),
        )

    def _is_far_too_long(self, text: str, limit: int) -> bool:
        """Judges a huge prompt by its start, because tokenizing megabytes takes seconds."""
        num_characters = max(16 * limit, 4096)
        return len(text) > num_characters and len(self._vocabulary.encode(text[:num_characters], False)) > 2 * limit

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
        if options.do_sample:
            fields["temperature"] = max(options.temperature, _COLDEST)
            fields |= {"top_k": options.top_k, "top_p": options.top_p, "typical_p": options.typical_p}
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

    def _processors(self, options: Options, matcher: LLMatcher | None) -> list[Any]:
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
            if (highest := max(options.logit_bias)) >= self._model.vocab_size:
                raise invalid(f"`logit_bias` names token {highest}, but the model has {self._model.vocab_size} tokens")
            processors.append(LogitBias(options.logit_bias, self._model.vocab_size))
        if matcher:
            processors.append(GrammarMask(matcher, options.num_distinct, self._model.eos_ids))
        return processors

    @lazy_property
    def _watermark(self) -> Any:
        """All requests can share one processor, because it reseeds itself for each row and steps run one at a time."""
        model, config = self._model, self._config
        return WatermarkLogitsProcessor(model.vocab_size, model.device, config.watermark_gamma, config.watermark_delta)
