"""lm-evaluation-harness's backend `hf-paged`. Importing this module registers it.

It is the `hf` backend, whose loading, tokenizing and chat templates it keeps, with the model's work on the engine.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import fields, replace
from math import fsum
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from hf_paged.config import PagedConfig
from hf_paged.decoding.step import Step
from hf_paged.engine.engine import Engine
from hf_paged.engine.request import BadRequest, DetailedRequest, Details
from hf_paged.models.errors import Unsupported
from hf_paged.notices import warn
from hf_paged.patching.patch import AutoModelForCausalLM, patch_if_served
from hf_paged.quantization.compressed import is_readable

# The key of its answer in lm-eval's cache, if it has one; a context; a continuation.
TokenRequest = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("hf-paged")
class PagedLM(HFLM):
    """Takes `hf`'s arguments, `quantize` and the fields of `PagedConfig`."""

    def __init__(self, pretrained: Any = None, *args: Any, **arguments: Any) -> None:
        if pretrained is None:
            raise ValueError("no model is named; pass --model_args pretrained=NAME")
        if arguments.pop("tp_size", 1) != 1 or arguments.get("tp_plan"):
            raise ValueError("this backend does not shard a model; pass parallelize=True, or use `accelerate launch`")
        if arguments.get("quantize") and arguments.get("delta"):
            raise ValueError("delta cannot be added to quantized weights; save the summed model, and quantize that")
        settings = {field.name: arguments.pop(field.name) for field in fields(PagedConfig) if field.name in arguments}
        if isinstance(pretrained, str):  # Nobody else holds the model, so its weights will not change.
            settings.setdefault("frozen_weights", True)
        elif arguments.get("quantize"):
            raise ValueError("quantize applies to a model that is loaded by name; call hf_paged.quantize on this one")
        own = pretrained.engine.config if hasattr(pretrained, "engine") else PagedConfig()
        config = replace(own, **settings)
        super().__init__(pretrained, *args, **arguments)
        self._is_served = self.backend == "causal" and patch_if_served(self.model, config)

    def _get_backend(self, *args: Any, **kwargs: Any) -> None:
        super()._get_backend(*args, **kwargs)
        if self.backend == "causal":
            self.AUTO_MODEL_CLASS = AutoModelForCausalLM  # This one takes `quantize`.
            # `hf` would pass it to `from_pretrained`, which then leaves the checkpoint to stock's loader.
            if not hasattr(self, "_model") and is_readable(getattr(self.config, "quantization_config", None)):
                del self.config.quantization_config

    def _loglikelihood_tokens(
        self, requests: list[TokenRequest], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> Any:
        try:
            return self._score(requests, disable_tqdm)
        except Unsupported as cause:
            self._report_fallback(cause)
        return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        try:
            windows = [self._windows(*request.args) for request in requests]
            answers = iter(self._score([(None, *window) for own in windows for window in own], disable_tqdm))
        except Unsupported as cause:
            self._report_fallback(cause)
            return super().loglikelihood_rolling(requests, disable_tqdm)
        totals = [fsum(next(answers)[0] for _ in own) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        texts: dict[int, str] = {}
        try:
            for index, text in self._generate(requests, disable_tqdm):
                texts[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        except Unsupported as cause:
            self._report_fallback(cause)
        except BadRequest:  # `generate()` takes more settings than a request, and says so if it has to fall back.
            pass
        if others := [index for index in range(len(requests)) if index not in texts]:
            texts.update(zip(others, super().generate_until([requests[x] for x in others], disable_tqdm), strict=True))
        return [texts[index] for index in range(len(requests))]

    def _engine(self) -> Engine:
        if not self._is_served:
            raise Unsupported("the engine serves decoder-only language models")
        engine: Engine = self.model.engine
        return engine

    def _report_fallback(self, cause: Unsupported) -> None:
        if self._is_served:
            self.model.engine.client.counters.fallbacks += 1
        warn(f"hf_paged falls back to lm-eval's hf backend: {cause}")

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.mixed_precision_dtype, self.mixed_precision_dtype is not None)

    def _bar(self, total: int, kind: str, is_disabled: bool) -> Any:
        return tqdm(total=total, desc=f"Running {kind} requests", disable=is_disabled or self.rank != 0)

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)
        return [make_disjoint_window(window) for window in windows]

    def _score(self, requests: list[TokenRequest], disable_tqdm: bool) -> list[tuple[float, bool]]:
        engine, most, pairs, num_cut = self._engine(), self.max_length, [], 0
        for _, context, answer in requests:
            if (room := most + 1 - len(answer)) < 1:
                raise ValueError(f"an answer has {len(answer)} tokens, but max_length is {most}; raise max_length")
            num_cut += len(context) > room
            pairs.append((context[-room:] if len(context) > room else context, answer))
        if num_cut:
            warn(f"{num_cut} contexts have lost their first tokens, to fit max_length={most} with their answers")
        answers = [(0.0, False)] * len(requests)
        with (
            self._autocast(),
            closing(engine.scores_as_completed(pairs)) as scores,
            self._bar(len(pairs), "loglikelihood", disable_tqdm) as bar,
        ):
            for index, score in scores:
                answers[index] = score.logprob, score.is_greedy
                if key := requests[index][0]:
                    self.cache_hook.add_partial("loglikelihood", key, answers[index])
                bar.update()
        return answers

    def _generate(self, instances: list[Any], disable_tqdm: bool) -> Iterator[tuple[int, str]]:
        """The index and text of each that wants one row. lm-eval's stop rule ends several rows together, so those
        are left to `generate()`."""
        engine, defaults = self._engine(), self.model.generation_config
        eos = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        requests, places = [], []
        for index, instance in enumerate(instances):
            context, given = instance.args
            settings = normalize_gen_kwargs(given, self.max_gen_toks)
            stops = handle_stop_sequences(settings.pop("until"), eos)
            counts = (settings.get(name, getattr(defaults, name)) for name in ("num_beams", "num_return_sequences"))
            if all(count in (None, 1) for count in counts):
                requests.append(self._request(context, settings, stops))
                places.append((index, stops))
        with (
            self._autocast(),
            closing(engine.as_completed(requests)) as outcomes,
            self._bar(len(requests), "generate_until", disable_tqdm) as bar,
        ):
            for number, outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise outcome
                index, stops = places[number]
                yield index, self._text(outcome.outputs[0].token_ids, stops)
                bar.update()

    def _request(self, context: str, settings: dict[str, Any], stops: list[str]) -> DetailedRequest:
        max_new_tokens = settings.pop("max_gen_toks")
        if (room := self.max_length - max_new_tokens) < 1:
            raise ValueError(
                f"max_gen_toks={max_new_tokens} leaves no room for a prompt within max_length={self.max_length}; "
                "lower the one or raise the other"
            )
        prompt = self.tok_batch_encode([context], left_truncate_len=room, truncation=self.truncation)[0][0].tolist()
        settings.setdefault("max_length", len(prompt) + max_new_tokens)
        if not settings["do_sample"]:
            settings.pop("temperature", None)
        details = Details(stop=_stop_rule(self.tokenizer, stops))
        return DetailedRequest(prompt, details, pad_token_id=self.tokenizer.pad_token_id, **settings)

    def _text(self, token_ids: list[int], stops: list[str]) -> str:
        """The answer, without the thoughts before it and from its first stop string on."""
        thoughts_end = self.think_end_token
        if not isinstance(thoughts_end, int):
            return str(postprocess_generated_text(self.tok_decode(token_ids), stops, thoughts_end))
        start = len(token_ids) - token_ids[::-1].index(thoughts_end) if thoughts_end in token_ids else 0
        return str(postprocess_generated_text(self.tok_decode(token_ids[start:]).lstrip(), stops, None))


def _stop_rule(tokenizer: Any, stops: list[str]) -> Callable[[Step], list[bool]]:
    """The `hf` backend's: a row ends once a string shows in its last new tokens, two more than the string has."""
    reaches = [len(tokenizer.encode(stop, add_special_tokens=False)) + 2 for stop in stops]
    tail: list[int] = []

    def ends(step: Step) -> list[bool]:
        tail[:] = (tail + step.token_ids)[-max(reaches, default=1) :]
        texts = {reach: tokenizer.decode(tail[-reach:]) for reach in set(reaches)}
        return [any(stop in texts[reach] for stop, reach in zip(stops, reaches, strict=True))]

    return ends
