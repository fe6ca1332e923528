"""The engine against stock `generate()`, on one model and one ragged workload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from hf_paged.config import PagedConfig
from hf_paged.engine.request import Request
from hf_paged.patching.patch import patch, unpatch


class Task(NamedTuple):
    prompt: list[int]
    num_new_tokens: int


@dataclass(frozen=True)
class Comparison:
    backend: str
    paged_seconds: list[float]  # One for each round.
    stock_seconds: list[float]  # The same, at its best batch size.
    stock_batch_size: int
    stock_trials: dict[int, float | None]  # Seconds by batch size; None where memory ran out.

    @property
    def speedup(self) -> float:
        return median(self.stock_seconds) / median(self.paged_seconds)


def ragged_tasks(count: int, prompt_tokens: int, new_tokens: int, vocab_size: int, seed: int) -> list[Task]:
    """Lengths are uniform from a quarter of their mean to seven quarters. Random tokens leave no prefix to share."""
    rng = Random(seed)

    def around(mean: int) -> int:
        spread = 3 * mean // 4
        return rng.randint(mean - spread, mean + spread)

    return [Task(rng.choices(range(vocab_size), k=around(prompt_tokens)), around(new_tokens)) for _ in range(count)]


def run_paged(model: Any, tasks: list[Task], num_beams: int) -> list[list[int]]:
    requests = [Request(task.prompt, max_new_tokens=task.num_new_tokens, num_beams=num_beams) for task in tasks]
    return [result.outputs[0].token_ids for result in model.engine.generate(requests)]


def run_stock(model: Any, tasks: list[Task], num_beams: int, batch_size: int) -> list[list[int]]:
    """As a careful user would: prompts of like length share a batch, which ends with its longest answer."""
    order = sorted(range(len(tasks)), key=lambda index: len(tasks[index].prompt), reverse=True)
    answers = {}
    for first in range(0, len(tasks), batch_size):
        batch = {index: tasks[index] for index in order[first : first + batch_size]}
        prompts = [task.prompt for task in batch.values()]
        width = len(prompts[0])
        rows = model.generate(
            input_ids=torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=model.device),
            attention_mask=torch.tensor(
                [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=model.device
            ),
            max_new_tokens=max(task.num_new_tokens for task in batch.values()),
            num_beams=num_beams,
        )
        for (index, task), row in zip(batch.items(), rows.tolist(), strict=True):
            answers[index] = row[width : width + task.num_new_tokens]
    return [answers[index] for index in range(len(tasks))]


def compare(
    model: Any,
    config: PagedConfig,
    tasks: list[Task],
    num_beams: int,
    batch_sizes: Sequence[int],
    num_rounds: int,
    on_run: Callable[[str, float | None], None],
) -> Comparison:
    """Times the engine and stock in turns. It replaces the model's generation config, and leaves it unpatched."""
    assert not config.frozen_weights  # A prefix cache that outlived a run would answer the next one's prompts.
    model.generation_config = GenerationConfig(pad_token_id=0)  # No EOS, so both make every token that is asked for.
    longest = max(len(task.prompt) for task in tasks) + max(task.num_new_tokens for task in tasks)
    if model.config.model_type == "opt" and longest > model.config.max_position_embeddings:
        raise ValueError(
            f"a padded batch may reach {longest} tokens, past the model's {model.config.max_position_embeddings} "
            "positions; ask for shorter prompts or answers"
        )

    def time_stock(batch_size: int) -> float | None:
        try:
            seconds = _seconds(partial(run_stock, model, num_beams=num_beams, batch_size=batch_size), tasks)
        except torch.OutOfMemoryError:
            seconds = None
        on_run(f"stock, batches of {batch_size}", seconds)
        return seconds

    paged_seconds, stock_seconds = [], []
    trials: dict[int, float | None] = {}
    for _ in range(num_rounds):
        patch(model, config)
        try:
            paged_seconds.append(_seconds(partial(run_paged, model, num_beams=num_beams), tasks))
            backend = model.engine.stats().backend
        finally:
            unpatch(model)
        on_run("hf_paged", paged_seconds[-1])
        # The first round finds stock's best batch size, and the others keep to it.
        timed = {size: time_stock(size) for size in batch_sizes}
        trials = trials or timed
        fitting = {size: seconds for size, seconds in timed.items() if seconds is not None}
        if not fitting:
            raise ValueError(f"stock runs out of memory with batches of {min(batch_sizes)}; give it a smaller size")
        batch_sizes = [min(fitting, key=fitting.__getitem__)]
        stock_seconds.append(fitting[batch_sizes[0]])
    return Comparison(backend, paged_seconds, stock_seconds, batch_sizes[0], trials)


def _seconds(run: Callable[[list[Task]], list[list[int]]], tasks: list[Task]) -> float:
    """Times a run. No GPU synchronization is needed, because a run ends by copying its tokens to the host."""
    run([Task(task.prompt[:8], min(4, task.num_new_tokens)) for task in tasks[:8]])  # Warm-up.
    started = perf_counter()
    answers = run(tasks)
    seconds = perf_counter() - started
    assert [len(answer) for answer in answers] == [task.num_new_tokens for task in tasks]
    return seconds
