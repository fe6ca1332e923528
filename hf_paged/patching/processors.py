"""Stock's logits processors, split into those that the engine batches and those that it calls."""

from copy import copy
from typing import Any

import torch
import transformers
from torch import Tensor

from hf_paged.decoding.sampling_params import Process
from hf_paged.decoding.strategy import Prompt
from hf_paged.lazy import lazy_property
from hf_paged.patching.batch_view import BatchView

_WARPERS = (
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
_MIN_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)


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

    def for_request(self, view: BatchView) -> Process | None:
        return _RequestProcessors(self, view) if self.called else None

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
        if any(type(processor) not in batched or self.prepared.is_callers(processor) for processor in called):
            return fields
        called.clear()
        min_new_tokens = max((config.min_length or 0) - width, config.min_new_tokens or 0)
        penalty = config.repetition_penalty or 1.0
        return fields | {
            "repetition_penalty": penalty,
            "min_new_tokens": min_new_tokens,
            "banned_until_min": tuple(eos_ids),
        }


class _RequestProcessors:
    """The caller's code sees the padded rows, as in stock. A built-in sees each prompt as if it had come alone."""

    def __init__(self, processing: Processing, view: BatchView) -> None:
        self._processing = processing
        self._view = view

    def __call__(self, histories: list[list[int]], scores: Tensor) -> Tensor:
        padded = self._view.padded(histories)
        alone, scores = self._view.alone(padded), scores.to(padded.device)
        for processor in self._processing.called:
            if self._processing.prepared.is_callers(processor) or type(processor).__name__.endswith("Warper"):
                scores = processor(padded, scores)
            elif type(processor) is transformers.PrefixConstrainedLogitsProcessor:
                scores = self._renumbered(processor, len(padded))(padded, scores)
            else:
                parts = zip(self._rebuilt, alone, scores.chunk(len(alone)), strict=True)
                scores = torch.cat([own.get(type(processor), processor)(ids, rows) for own, ids, rows in parts])
        return scores

    def _renumbered(self, constraint: Any, num_rows: int) -> Any:
        """The same constraint, told each row's place in the whole call."""
        first_row = self._view.prompts[0].index * num_rows // len(self._view.prompts)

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
