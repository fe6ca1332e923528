"""`output_hidden_states` in stock's layout: for each step and each layer, `[rows, tokens, features]`."""

import torch
from torch import Tensor

from hf_paged.engine.request_state import RequestState


def padded_hidden_states(requests: list[RequestState], mask: Tensor, repeats: int) -> tuple[tuple[Tensor, ...], ...]:
    """The first step has the tokens of the prompts that no cache held. Padding and finished rows get zeros."""
    prompts: list[list[Tensor]] = []
    steps: dict[int, dict[int, list[Tensor]]] = {}
    for request in requests:
        assert request.hidden_states
        first_row = len(prompts) * repeats
        for _, chunks in sorted(request.hidden_states.prompts.items()):
            prompts.append([torch.cat(parts, dim=-2) for parts in zip(*chunks.values(), strict=True)])
        for step, rows in request.hidden_states.steps.items():
            steps.setdefault(step, {}).update({first_row + row: layers for row, layers in rows.items()})
    first = {row: prompts[row // repeats] for row in range(len(mask))}
    one_token = mask.new_ones(len(mask), 1)
    return _padded(first, mask), *(_padded(steps[step], one_token) for step in sorted(steps))


def with_earlier_tokens(steps: tuple[tuple[Tensor, ...], ...]) -> tuple[tuple[Tensor, ...], ...]:
    """Without a cache, each of stock's steps has the whole text so far. Here they are views of one tensor."""
    whole, width = [torch.cat(layer, dim=-2) for layer in zip(*steps, strict=True)], steps[0][0].shape[-2]
    return tuple(tuple(layer[..., : width + step, :] for layer in whole) for step in range(len(steps)))


def _padded(rows: dict[int, list[Tensor]], mask: Tensor) -> tuple[Tensor, ...]:
    tables = [x.new_zeros(*x.shape[:-3], *mask.shape, x.shape[-1]) for x in next(iter(rows.values()))]
    for row, layers in rows.items():
        columns = mask[row].nonzero().flatten()
        for table, layer in zip(tables, layers, strict=True):
            table[..., row, columns, :] = layer[..., 0, :, :]
    return tuple(tables)
