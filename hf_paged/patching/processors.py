"""Stock's logits processors, split into those that the engine batches and those that it calls."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import transformers
from torch import Tensor

from hf_paged.decoding.choice import keep_top_k
from hf_paged.decoding.penalties import CountPenalty
from hf_paged.decoding.repetition import NGramBan, RepetitionPenalty
from hf_paged.decoding.slices import row_slices, rows_per_slice
from hf_paged.decoding.step import Process, ProcessRecipe, Step
from hf_paged.decoding.strategy import Prompt
from hf_paged.lazy import lazy_property
from hf_paged.patching.batch_view import BatchView, GrowingIds

_WARPERS = (
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
_MIN_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)
# These look at one row's scores at a time, and at no tokens.
_SCORES_ONLY = (
    *(kind for kind, _ in _WARPERS),
    transformers.TopHLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.LogitNormalization,
)
# These look at one row at a time too, and at its length or its last few tokens.
_ROW_BY_ROW = (
    *_MIN_LENGTHS,
    transformers.SequenceBiasLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.EncoderNoRepeatNGramLogitsProcessor,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.ExponentialDecayLengthPenalty,
    transformers.SuppressTokensAtBeginLogitsProcessor,
)
_SHOWN_NO_OLD_TOKENS = (
    *_SCORES_ONLY,
    *_ROW_BY_ROW,
    transformers.EncoderRepetitionPenaltyLogitsProcessor,  # It holds the prompt itself.
    transformers.RepetitionPenaltyLogitsProcessor,  # We run our own in place of these two.
    transformers.NoRepeatNGramLogitsProcessor,
)


class PreparedProcessors(transformers.LogitsProcessorList):
    """Stock's merged list, which also remembers which of them came from the caller."""

    callers: tuple[Any, ...] = ()

    def is_callers(self, processor: Any) -> bool:
        return any(processor is own for own in self.callers)


class Processing:
    """The processors of one `generate()` call or request."""

    def __init__(self, model: Any, config: Any, prepared: PreparedProcessors) -> None:
        self.model = model
        self.config = config
        self.prepared = prepared
        self.called = list(prepared)
        # The server passes its processors as a caller does.
        self.has_callers_code = any(
            not type(own).__module__.startswith("hf_paged.") for own in prepared.callers
        ) or any(type(processor) is transformers.PrefixConstrainedLogitsProcessor for processor in prepared)

    def for_request(self, view: BatchView, rows_per_prompt: int) -> Process | None:
        return _RequestProcessors(self, view, rows_per_prompt) if self.called else None

    def lower(self, width: int, eos_ids: list[int]) -> dict[str, Any]:
        """Take off the end of `called` the processors that the engine can apply to all rows at once, and return them
        as fields of `SamplingParams`. The prompts are padded to `width`."""
        called, config, fields = self.called, self.config, {}
        batched: tuple[type, ...] = _MIN_LENGTHS
        if config.num_beams == 1:
            batched += (transformers.RepetitionPenaltyLogitsProcessor,)
            for kind, name in reversed(_WARPERS):
                if called and type(called[-1]) is kind and not self.prepared.is_callers(called[-1]):
                    fields[name] = getattr(called.pop(), name)
        counting = called[-1] if called and type(called[-1]) is CountPenalty and config.num_beams == 1 else None
        others = called[:-1] if counting else called
        if any(type(processor) not in batched or self.prepared.is_callers(processor) for processor in others):
            return fields
        called.clear()
        if counting:
            fields |= {"frequency_penalty": counting.frequency, "presence_penalty": counting.presence}
        min_new_tokens = max((config.min_length or 0) - width, config.min_new_tokens or 0)
        penalty = config.repetition_penalty or 1.0
        return fields | {
            "repetition_penalty": penalty,
            "min_new_tokens": min_new_tokens,
            "banned_until_min": tuple(eos_ids),
        }


class _RequestProcessors(Process):
    """The caller's code sees the padded rows, as in stock. A built-in sees each prompt as if it had come alone."""

    def __init__(self, processing: Processing, view: BatchView, rows_per_prompt: int) -> None:
        self._processing = processing
        self._view = view
        self._rows_per_prompt = rows_per_prompt
        self._ids: GrowingIds | None = None

    def apply(self, scores: Tensor) -> None:
        moved = scores.to(self._view.input_ids.device)
        for stage in self._stages:
            if isinstance(stage, Process):
                stage.apply(moved)
            else:
                stage(moved)
        if moved is not scores:
            scores.copy_(moved)

    def follow(self, step: Step) -> None:
        for stage in self._stages:
            if isinstance(stage, Process):
                stage.follow(step)
        if self._ids:
            self._ids.follow(step)

    @lazy_property
    def _stages(self) -> list[Process | Callable[[Tensor], None]]:
        """Made at the first step, so that a request which waits holds no index."""
        return [self._stage(processor) for processor in self._processing.called]

    def _stage(self, processor: Any) -> Process | Callable[[Tensor], None]:
        kind, is_callers = type(processor), self._processing.prepared.is_callers(processor)
        if not is_callers:
            if kind is transformers.TopKLogitsWarper:
                return partial(keep_top_k, k=processor.top_k)
            if kind in _SCORES_ONLY:
                return partial(_apply_in_slices, processor, None)
            if kind is transformers.RepetitionPenaltyLogitsProcessor:
                processor = RepetitionPenalty(processor.penalty)
            elif kind is transformers.NoRepeatNGramLogitsProcessor:
                processor = NGramBan(processor.ngram_size)
        if isinstance(processor, ProcessRecipe):
            return processor.start([prompt.token_ids for prompt in self._view.prompts], self._rows_per_prompt)
        ids = self._ids = self._ids or GrowingIds(self._view, self._rows_per_prompt, self._reach())
        if is_callers:
            return partial(_apply_callers, processor, ids)
        if kind is transformers.PrefixConstrainedLogitsProcessor:
            return partial(_apply_callers, self._renumbered(processor), ids)
        own = [rebuilt.get(kind, processor) for rebuilt in self._rebuilt]
        return partial(_apply_to_each_prompt, own, ids)

    def _reach(self) -> int | None:
        """How many of a row's last tokens the processors read, or None if one may read them all."""
        reach = 0
        for processor in self._processing.called:
            kind = type(processor)
            if isinstance(processor, ProcessRecipe):
                continue
            if self._processing.prepared.is_callers(processor) or kind not in _SHOWN_NO_OLD_TOKENS:
                return None
            if isinstance(processor, transformers.SequenceBiasLogitsProcessor):  # Bad words are a kind of it.
                reach = max(reach, *map(len, processor.sequence_bias))
            elif kind is transformers.EncoderNoRepeatNGramLogitsProcessor:
                reach = max(reach, processor.ngram_size)
        return reach

    def _renumbered(self, constraint: Any) -> Any:
        """The same constraint, told each row's place in the whole call."""
        first_row = self._view.prompts[0].index * self._rows_per_prompt

        def allowed(row: int, token_ids: Tensor) -> Any:
            return constraint._prefix_allowed_tokens_fn((first_row + row) // constraint._num_beams, token_ids)

        return type(constraint)(allowed, 1)

    @lazy_property
    def _rebuilt(self) -> list[dict[type, Any]]:
        return [self._rebuild(prompt) for prompt in self._view.prompts]

    def _rebuild(self, prompt: Prompt) -> dict[type, Any]:
        """The built-ins for one unpadded prompt, by type: the prepared ones hold the padded batch's lengths."""
        config, input_ids = copy(self._processing.config), self._view.input_ids
        num_pads = input_ids.shape[1] - len(prompt.token_ids)
        config.max_length -= num_pads
        config.min_length = max(0, (config.min_length or 0) - num_pads)
        # These hold large tables and nothing of a prompt, so all prompts share the prepared ones.
        config.sequence_bias = config.bad_words_ids = None
        if isinstance(config.watermarking_config, transformers.WatermarkingConfig):
            config.watermarking_config = None
        processors = self._processing.model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=len(prompt.token_ids),
            encoder_input_ids=input_ids.new_tensor([prompt.token_ids]),
            device=input_ids.device,
        )
        spent = {transformers.MinLengthLogitsProcessor: lambda _, scores: scores}
        return spent | {type(processor): processor for processor in processors}


def _apply_callers(processor: Any, ids: GrowingIds, scores: Tensor) -> None:
    """It gets a copy of the scores, because it may keep them, and we go on to overwrite ours."""
    scores.copy_(processor(ids.padded(), scores.clone()))


def _apply_to_each_prompt(processors: list[Any], ids: GrowingIds, scores: Tensor) -> None:
    per_prompt = scores.chunk(len(processors)) if len(processors) > 1 else (scores,)
    for processor, input_ids, rows in zip(processors, ids.alone(), per_prompt, strict=True):
        if type(processor) in _ROW_BY_ROW:
            _apply_in_slices(processor, input_ids, rows)
        else:
            rows.copy_(processor(input_ids, rows))


def _apply_in_slices(processor: Any, input_ids: Tensor | None, scores: Tensor) -> None:
    """Stock's processors make several copies of the scores that they are given."""
    for index, rows in enumerate(row_slices(scores)):
        own_ids = input_ids
        if input_ids is not None and rows is not scores:
            own_ids = input_ids.narrow(0, index * rows_per_slice(scores), len(rows))
        rows.copy_(processor(own_ids, rows))
