"""The engine has its own versions of stock's processors and criteria. They may stand in only for the real ones."""

from typing import Any

from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from hf_paged.models.errors import Unsupported
from hf_paged.models.inspection import is_stock_function
from hf_paged.patching.overrides import Overrides
from hf_paged.patching.processors import PreparedProcessors

_REPLACED_CRITERIA = (EosTokenCriteria, MaxLengthCriteria, StopStringCriteria)


def vet_processors(processors: Any, overrides: Overrides) -> PreparedProcessors:
    """Unless stock's own code has made the list, all of it is called as a caller's processors are."""
    if type(processors) not in (LogitsProcessorList, PreparedProcessors) or not _has_stock_call(processors):
        return _as_callers([lambda input_ids, scores: processors(input_ids, scores)])
    if overrides.makes_processors:
        # For an empty list the engine would go by the config, whose penalties the override may have left out.
        return _as_callers(processors or [lambda input_ids, scores: scores])
    if not isinstance(processors, PreparedProcessors):
        raise Unsupported("the decoding loop was called directly; call generate()")
    if not all(processors.is_callers(processor) or _has_stock_call(processor) for processor in processors):
        return _as_callers(processors)
    return processors


def check_criteria(criteria: Any) -> None:
    if type(criteria) is not StoppingCriteriaList:
        raise Unsupported(f"the stopping criteria come in a {type(criteria).__name__}; use a StoppingCriteriaList")
    for part in (criteria, *(criterion for criterion in criteria if type(criterion) in _REPLACED_CRITERIA)):
        if not _has_stock_call(part):
            raise Unsupported(f"{type(part).__name__}.__call__ has been replaced; pass a stopping criterion instead")
    limits = [criterion for criterion in criteria if isinstance(criterion, MaxLengthCriteria)]
    if not limits or not _has_stock_call(min(limits, key=lambda limit: limit.max_length)):
        raise Unsupported("no plain MaxLengthCriteria sets the length; keep stock's, and add your criterion beside it")


def _has_stock_call(instance: Any) -> bool:
    return is_stock_function(type(instance).__call__)


def _as_callers(processors: list[Any]) -> PreparedProcessors:
    prepared = PreparedProcessors(processors)
    prepared.callers = tuple(processors)
    return prepared
