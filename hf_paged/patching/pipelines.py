"""The text-generation pipeline, with its inputs in one continuous batch."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, closing
from copy import copy
from typing import Any

import transformers

from hf_paged.config import PagedConfig
from hf_paged.decoding.grammar.notation import CONSTRAINTS
from hf_paged.notices import warn
from hf_paged.patching.constraints import Constraints
from hf_paged.patching.generation import Deferral, deferral
from hf_paged.patching.overrides import Overrides
from hf_paged.patching.padded_call import PaddedCall
from hf_paged.patching.patch import patch_if_served
from hf_paged.patching.pipeline_loading import pipeline_arguments

# These see the rows of each `generate()` call, so they get the batches that stock would give them.
_LOCKSTEP_ARGUMENTS = ("streamer", "logits_processor", "stopping_criteria")


def pipeline(
    task: str | None = None, model: Any = None, *, paged_config: PagedConfig | None = None, **stock: Any
) -> Any:
    """`transformers.pipeline`, with its model patched. Any task but text generation stays stock, with a warning."""
    pipe = transformers.pipeline(**pipeline_arguments(task, model, stock))
    if type(pipe) not in (transformers.TextGenerationPipeline, TextGenerationPipeline):  # `enable` makes ours.
        warn(f"hf_paged serves text generation, not {type(pipe).__name__}; it stays stock")
    elif patch_if_served(pipe.model, paged_config):
        pipe.__class__, pipe.reads_generators_ahead = TextGenerationPipeline, True
    return pipe


class TextGenerationPipeline(transformers.TextGenerationPipeline):
    """Stock's `forward` runs twice for an input: once to prepare its call, and once to package that call's outputs."""

    reads_generators_ahead = True

    def _forward(self, model_inputs: Any, **arguments: Any) -> Any:
        if dealer := arguments.pop("dealer", None):
            arguments |= dealer.deal(len(model_inputs["input_ids"]))
        if any(arguments.get(name) is not None for name in CONSTRAINTS):
            arguments.setdefault("tokenizer", self.tokenizer)
        return super()._forward(model_inputs, **arguments)

    def get_iterator(
        self,
        inputs: Any,
        num_workers: int,
        batch_size: int,
        preprocess_params: dict[str, Any],
        forward_params: dict[str, Any],
        postprocess_params: dict[str, Any],
    ) -> Any:
        if constraints := Constraints.take_from(forward_params := dict(forward_params)):
            forward_params["dealer"] = _Dealer(constraints, len(inputs) if isinstance(inputs, Sized) else None)
        params = preprocess_params, forward_params, postprocess_params
        may_read_ahead = self.reads_generators_ahead or isinstance(inputs, Sized)
        if not (may_read_ahead and _can_defer(self.model)) or any(
            forward_params.get(name) for name in _LOCKSTEP_ARGUMENTS
        ):
            return super().get_iterator(inputs, num_workers, batch_size, *params)
        if isinstance(inputs, Sized):
            return _SizedResults(self, inputs, params)
        return self._results(inputs, *params)

    def _results(
        self, inputs: Iterable[Any], preprocess: dict[str, Any], forward: dict[str, Any], postprocess: dict[str, Any],
        *, total: int | None = None,
    ) -> Generator[Any, None, None]:  # fmt: skip
        window = 2 * self.model.engine.config.max_sequences
        pending: deque[tuple[Any, Any, ExitStack]] = deque()
        try:
            with (
                closing(self._prepared(inputs, preprocess, forward)) as prepared,
                self.model.engine.progress_bar(total, "input") as count,
            ):
                while True:
                    # An input that did not go to the engine is done already, and reading on would only hold it back.
                    while len(pending) < window and (not pending or isinstance(pending[0][1], PaddedCall)):
                        if (entry := next(prepared, None)) is None:
                            break
                        pending.append((*entry, submission := ExitStack()))
                        if isinstance(entry[1], PaddedCall):
                            submission.enter_context(entry[1].submitted())
                    if not pending:
                        return
                    model_inputs, outcome, submission = pending[0]
                    if isinstance(outcome, Exception):
                        raise outcome
                    if isinstance(outcome, PaddedCall):
                        outcome.refresh()
                        outcome = self._package(model_inputs, outcome.wait(), forward)
                    submission.close()
                    pending.popleft()
                    count(1)
                    yield self.postprocess(outcome, **postprocess)
        finally:
            for *_, submission in pending:
                submission.close()

    def _prepared(
        self, inputs: Iterable[Any], preprocess: dict[str, Any], forward: dict[str, Any]
    ) -> Generator[tuple[Any, Any], None, None]:
        """Each input with its call, its finished outputs, or the error to raise when its turn comes."""
        state = Deferral()
        if "dealer" in forward:  # Each pass over the inputs starts at the first constraint.
            forward = forward | {"dealer": copy(forward["dealer"])}
        try:
            for item in inputs:
                model_inputs, state.call, state.num_calls = self.preprocess(item, **preprocess), None, 0
                token = deferral.set(state)
                try:
                    outputs = self.forward(copy(model_inputs), **forward)
                finally:
                    deferral.reset(token)
                yield model_inputs, state.call or outputs
        except Exception as error:
            yield None, error

    def _package(self, model_inputs: Any, outputs: Any, forward: dict[str, Any]) -> Any:
        pipe = copy(self)
        pipe.model = _Answered(self.model, outputs)
        return pipe.forward(copy(model_inputs), **forward | {"dealer": None})


class _Dealer:
    """Hands each call of `generate()` the constraints of its own inputs."""

    def __init__(self, constraints: Constraints, num_inputs: int | None) -> None:
        if num_inputs is not None:
            constraints.check_count(num_inputs)
        self._constraints = constraints
        self._num_inputs = num_inputs
        self._num_dealt = 0

    def deal(self, count: int) -> dict[str, Any]:
        start = self._num_dealt % self._num_inputs if self._num_inputs else self._num_dealt
        self._num_dealt += count
        return self._constraints.of_prompts(start, start + count)


class _Answered:
    """Stands in for a model whose `generate()` has already run."""

    def __init__(self, model: Any, outputs: Any) -> None:
        self._model = model
        self.generate = lambda *_, **__: outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _can_defer(model: Any) -> bool:
    """Someone else's `generate()` must see the real outputs, so its calls run one at a time. PEFT's never looks."""
    if not hasattr(model, "engine"):
        return False
    home = getattr(model.generate, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in ("hf_paged", "peft") and "generate" not in Overrides(model.engine.model).names


class _SizedResults:
    """Has a length and can be iterated again, like stock's iterator over a dataset."""

    def __init__(self, pipe: TextGenerationPipeline, dataset: Any, params: tuple[dict[str, Any], ...]) -> None:
        self._pipe = pipe
        self._dataset = dataset
        self._params = params
        self._results: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        inputs = (self._dataset[index] for index in range(len(self)))
        return self._pipe._results(inputs, *self._params, total=len(self))

    def __next__(self) -> Any:
        self._results = self._results or iter(self)
        return next(self._results)
