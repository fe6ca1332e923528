"""From what stock `generate()` prepares to the engine's records. A `Request` comes the same way."""

from collections.abc import Callable
from copy import copy
from math import ceil, isfinite
from numbers import Real
from typing import Any

import torch
import transformers
from packaging.version import Version

from hf_paged.decoding.beam_search import BeamParams, BeamSearch
from hf_paged.decoding.ngram_drafter import NGramDrafter
from hf_paged.decoding.prompt_lookup import PromptLookup
from hf_paged.decoding.sampler import Sampler
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.engine.request import Details
from hf_paged.engine.request_state import Drafter, RequestState
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.models.errors import Unsupported
from hf_paged.patching.batch_view import BatchView
from hf_paged.patching.criteria import Stopping
from hf_paged.patching.processors import PreparedProcessors, Processing
from hf_paged.runner.assistant import Assistant

_SORTS_BEAM_DRAWS = Version(transformers.__version__).release >= (5, 24)
_MAX_ROWS = 1 << 20
# Settings that need stock's own loop, with the values that do not.
_STOCK_ONLY = {
    "output_attentions": (None, False),
    "output_hidden_states": (None, False, True),
    "guidance_scale": (None, 1),
    "cache_implementation": (None, "dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window"),
    "is_assistant": (None, False),
    "assistant_early_exit": (None,),
    "use_mtp": (None, False),
}


class RequestBuilder:
    """How the prompts of a call, padded to `width`, are to be continued."""

    def __init__(
        self,
        snapshot: ModelSnapshot,
        config: Any,
        processors: PreparedProcessors,
        criteria: list[Any],
        width: int,
        details: Details | None = None,
        assistant: Assistant | None = None,
    ) -> None:
        for name, harmless in _STOCK_ONLY.items():
            if getattr(config, name, None) not in harmless:
                raise Unsupported(f"{name}={getattr(config, name)!r} needs stock's decoding loop")
        if config.num_beams > 1 and config.low_memory:
            raise ValueError("`low_memory=True` is not supported by transformers' beam search; leave it out")
        if (num_rows := max(config.num_beams, config.num_return_sequences)) > _MAX_ROWS:
            raise ValueError(f"a prompt can have {_MAX_ROWS} beams or samples at most, not {num_rows}")
        if config.num_beams > 1 and not (isinstance(config.length_penalty, Real) and isfinite(config.length_penalty)):
            raise ValueError(f"`length_penalty` must be a finite number, not {config.length_penalty!r}")
        if config.max_time is not None and not isinstance(config.max_time, Real):
            raise ValueError(f"`max_time` must be a number of seconds, not {config.max_time!r}")
        vocab_size = snapshot.model.num_logits
        _check_listed_tokens(config, vocab_size)
        self.snapshot = snapshot
        self.config = config
        self.eos_ids: list[int] = (
            [] if config._eos_token_tensor is None else config._eos_token_tensor.flatten().tolist()
        )
        self.details = details or Details()
        self.assistant = assistant
        self.stopping = Stopping(criteria, self.details.stop)
        bannable = [token_id for token_id in self.eos_ids if 0 <= token_id < vocab_size]
        self.processing = Processing(snapshot.model.module, config, processors)
        self._keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        # Scores that are to be looked at must have been through every processor.
        is_looked_at = self._keeps_scores or self.details.top_n
        self._batched = {} if is_looked_at else self.processing.lower(width, bannable)
        self.max_new_tokens = max(1, ceil(min(self.stopping.max_length, 2**62)) - width)

    @property
    def calls_on_tensors(self) -> bool:
        """Whether a step hands `input_ids` to a processor or a criterion."""
        return bool(self.processing.called) or self.stopping.reads_ids

    @property
    def suits_any_prompt(self) -> bool:
        """Whether it holds nothing of the prompt, nor of when it was made, but the lengths."""
        return bool(self._batched) and not self.calls_on_tensors and self.config.max_time is None

    def with_lengths(self, max_new_tokens: Any, min_new_tokens: Any) -> "RequestBuilder":
        builder = copy(self)
        builder.max_new_tokens = max_new_tokens
        builder._batched = self._batched | {"min_new_tokens": min_new_tokens or 0}
        return builder

    def draw_seed(self) -> int | None:
        """From torch's global generator, so that `torch.manual_seed` fixes it."""
        return int(torch.randint(2**62, (), device="cpu")) if self.config.do_sample else None

    def build(
        self,
        view: BatchView,
        seed: int | None,
        pad_id: int | None,
        logprobs: bool = False,
        on_step: Callable[[list[int]], None] | None = None,
    ) -> RequestState:
        config = self.config
        rows_per_prompt = max(config.num_beams, config.num_return_sequences)
        params = SamplingParams(
            max_new_tokens=self.max_new_tokens,
            num_returned=config.num_return_sequences,
            eos_ids=frozenset(self.stopping.eos_ids),
            pad_id=pad_id,
            seed=seed if config.do_sample else None,
            process=self.processing.for_request(view, rows_per_prompt),
            stop=self.stopping.for_request(view, rows_per_prompt),
            logprobs=logprobs,
            top_n=self.details.top_n,
            keep_scores=self._keeps_scores,
            keep_logits=bool(config.return_dict_in_generate and config.output_logits),
            **self._batched,
        )
        if config.num_beams > 1:
            num_candidates = max(2, 1 + len(self.eos_ids)) * config.num_beams
            rules = BeamParams(
                config.num_beams, num_candidates, config.length_penalty, config.early_stopping, _SORTS_BEAM_DRAWS
            )
            return RequestState(self.snapshot, BeamSearch(view.prompts, params, rules), must_fit=self.details.must_fit)
        sampler = Sampler(view.prompts, params, on_step)
        request = RequestState(self.snapshot, sampler, self._drafter(sampler), self.details.must_fit)
        request.runs_callers_code = self.stopping.has_custom
        return request

    def _drafter(self, sampler: Sampler) -> Drafter | None:
        config, prompts = self.config, sampler.prompts
        is_one_text = len(prompts) == 1 and prompts[0].embeddings is None
        if config.prompt_lookup_num_tokens is not None:
            lookup = PromptLookup(config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 2)
            if not all(type(size) is int and size > 0 for size in (lookup.num_tokens, lookup.max_ngram_size)):
                raise ValueError("prompt_lookup_num_tokens and max_matching_ngram_size must be positive integers")
            if len(sampler.sources) > 1 or not is_one_text:
                raise Unsupported("prompt lookup takes one sequence of token ids at a time")
            return lookup
        if self.assistant:
            if len(sampler.sources) > 1 or not is_one_text:
                raise Unsupported(
                    "an assistant_model drafts from token ids, for rows that go at their own pace; leave out "
                    "inputs_embeds, and pass one row with a streamer or your own processors or criteria"
                )
            return self.assistant
        could_tell = sampler.on_step or self.processing.has_callers_code or self.stopping.has_custom
        return NGramDrafter(sampler.outputs) if self.snapshot.speculates and is_one_text and not could_tell else None


def _check_listed_tokens(config: Any, vocab_size: int) -> None:
    """Stock finds these only at the first step."""
    bias = config.sequence_bias or ()
    biased = bias if isinstance(bias, dict) else [entry[0] for entry in bias]
    listed = {"sequence_bias": biased, "bad_words_ids": config.bad_words_ids or ()}
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (forced := getattr(config, name)) is not None:
            listed[name] = [torch.as_tensor(forced).flatten().tolist()]
    for name, sequences in listed.items():
        if outside := [token_id for sequence in sequences for token_id in sequence if token_id >= vocab_size]:
            raise ValueError(f"The model vocabulary size is {vocab_size}, but {name} holds the token ids {outside}")
