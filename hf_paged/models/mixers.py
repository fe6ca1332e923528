"""The recurrent and convolutional layers of hybrid models, such as Mamba's. They keep a state for each sequence.

Such a module cannot take packed tokens: its state would run on from one sequence into the next. So it is called as in
stock, on a batch of sequences with equally many new tokens, with their states in a cache of stock's kind.
"""

from collections import defaultdict
from copy import copy
from functools import cache
from inspect import signature
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from hf_paged.models.attention import CACHE_ARGUMENTS
from hf_paged.models.inspection import has_global_hooks, hook_ids, is_stock, names_in
from hf_paged.models.mixins import stock_class
from hf_paged.models.spec import MixerCall
from hf_paged.models.stand_in import StandIn
from hf_paged.models.step import Step, current_step

_MIN_CHUNK_SIZE = 16  # The scan's GPU kernels take powers of two from here on.


def find_mixers(modules: list[nn.Module]) -> list[nn.Module]:
    """Every known kind starts with a short convolution, and takes the cache but does not call attention."""
    if not any(isinstance(module, nn.Conv1d) for module in modules):
        return []
    return [module for module in modules if _may_mix(stock_class(module)) and _owns_convolution(module)]


@cache
def _takes_cache(cls: Any) -> bool:
    return any(name in CACHE_ARGUMENTS for name in signature(cls.forward).parameters)


def _may_mix(cls: Any) -> bool:
    return _takes_cache(cls) and "ALL_ATTENTION_FUNCTIONS" not in names_in(cls.forward)


def _owns_convolution(module: nn.Module) -> bool:
    parts = list(module.modules())
    return any(isinstance(x, nn.Conv1d) for x in parts) and not any(_takes_cache(stock_class(x)) for x in parts[1:])


class Mixer(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step: Step = current_step.get()
        call, num_tokens = step.next_mixer_call(), step.inputs.num_tokens
        groups = _groups(step, one_by_one="x_proj" in self._module._modules)
        results = [self._run(step, call, rows, slots, args, kwargs) for rows, slots in groups]
        order = torch.cat([rows.flatten() for rows, _ in groups]).argsort()

        def packed(parts: Any) -> Any:
            if not isinstance(parts[0], Tensor):
                return parts[0]
            joined = torch.cat([part.flatten(0, 1) for part in parts])
            assert len(joined) == num_tokens, "a mixer returns something other than one row for each token"
            return joined[order][None]

        return tuple(map(packed, zip(*results, strict=True))) if isinstance(results[0], tuple) else packed(results)

    def _run(
        self, step: Step, call: MixerCall, rows: Tensor, slots: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        layers = {index: _own_copy(layer) for index, layer in call.stock_layers.items()}
        for index, attribute, key, state in call.states:
            getattr(layers[index], attribute)[key] = step.states[state][slots]
        stock_cache = Cache(layers=[layers.get(index) for index in range(max(layers, default=-1) + 1)])

        def batched(argument: Any) -> Any:
            if isinstance(argument, Tensor) and argument.shape[:2] == (1, step.inputs.num_tokens):
                return argument[0][rows]
            return stock_cache if isinstance(argument, Cache) else argument

        adapters, step.adapters = step.adapters, step.adapters.at(rows)
        module = _with_fitted_chunks(self._module, rows.shape[1])
        result = module(*map(batched, args), **{name: batched(x) for name, x in kwargs.items()})
        step.adapters = adapters
        for index, attribute, key, state in call.states:
            step.states[state][slots] = getattr(layers[index], attribute)[key].to(step.states[state].dtype)
        return result


def _with_fitted_chunks(module: Any, length: int) -> Any:
    """Mamba 2's scan pads its input to a whole chunk, often of 256 tokens, and takes time and memory by the chunk's
    square. A smaller chunk gives the same result. Hooks must get the module itself, so with them it stays as it is."""
    own, fitted = vars(module), max(_MIN_CHUNK_SIZE, 1 << (length - 1).bit_length())
    if own.get("chunk_size", 0) <= fitted or "A_log" not in module._parameters:
        return module
    if "forward" in own or not is_stock(module) or hook_ids(module) or has_global_hooks():
        return module
    twin = object.__new__(type(module))
    vars(twin).update(own, chunk_size=fitted)
    return twin


def _own_copy(layer: Any) -> Any:
    twin = copy(layer)
    for name, value in vars(layer).items():
        if isinstance(value, dict | Tensor):
            vars(twin)[name] = value.clone() if isinstance(value, Tensor) else dict(value)
    return twin


def _groups(step: Step, one_by_one: bool) -> list[tuple[Tensor, Tensor]]:
    """The calls to make, in order: each has `[sequences, tokens]` rows, and those sequences' slots. They stay on the
    host, where they can index a tensor on any device.

    The scan of the first Mamba, which is the one with an `x_proj`, always starts from zero. So there a sequence that
    already has a state takes its tokens `one_by_one`.
    """
    if (key := (_groups, one_by_one)) not in step.memo:
        groups, new = defaultdict(list), set(step.inputs.new_states)
        for (start, end), slot in zip(pairwise(step.query_starts), step.inputs.state_slots, strict=True):
            length = 1 if one_by_one and slot not in new else end - start
            for turn, first in enumerate(range(start, end, length)):
                groups[turn, length].append([slot, *range(first, first + length)])
        tables = [torch.tensor(groups[group], device="cpu") for group in sorted(groups)]
        step.memo[key] = [(table[:, 1:], table[:, 0]) for table in tables]
    return step.memo[key]
