"""Keeping stock from building `StopStringCriteria`, which reads the whole vocabulary for every new set of strings."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteria, StopStringCriteria

from hf_paged.decoding.stop_strings import StopStrings
from hf_paged.decoding.token_texts import TokenTexts


class QuickStopStringCriteria(StoppingCriteria):
    """Gives stock's verdicts. The engine uses `strings` itself, and stock's loop calls this after a fallback."""

    def __init__(self, strings: StopStrings) -> None:
        self.strings = strings

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        verdicts = [self.strings.ends(tail) for tail in input_ids[:, -self.strings.reach :].tolist()]
        return torch.tensor(verdicts, dtype=torch.bool, device=input_ids.device)


def stop_string_criteria(texts: TokenTexts, given: Any) -> StoppingCriteria:
    strings = [given] if isinstance(given, str) else given
    is_plain = isinstance(strings, list | tuple) and all(isinstance(string, str) and string for string in strings)
    if is_plain and strings and texts.is_readable and (matcher := StopStrings(texts, strings)).can_end():
        return QuickStopStringCriteria(matcher)
    return StopStringCriteria(texts.tokenizer, given)  # It has its own answer to the rest, mostly an error.


def prepare_criteria(
    stock_method: Callable[..., Any], generation_config: Any, stopping_criteria: Any, tokenizer: Any = None, **rest: Any
) -> Any:
    """What the model's `_get_stopping_criteria` returns, with our criterion for stop strings in place of stock's."""
    strings = generation_config.stop_strings
    is_overridden = getattr(stock_method, "__func__", None) is not GenerationMixin._get_stopping_criteria
    is_replaced = any(type(criterion) is StopStringCriteria for criterion in stopping_criteria or ())
    if strings is None or tokenizer is None or is_overridden or is_replaced:
        return stock_method(generation_config, stopping_criteria, tokenizer=tokenizer, **rest)
    config = copy(generation_config)
    config.stop_strings = None
    criteria = stock_method(config, stopping_criteria, tokenizer=tokenizer, **rest)
    criteria.append(stop_string_criteria(TokenTexts(tokenizer), strings))
    return criteria
