"""Prompts as transformers' processors and criteria expect to see them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_paged.decoding.step import Step
from hf_paged.decoding.strategy import Prompt

_MIN_SPARE_COLUMNS = 32


@dataclass(frozen=True)
class BatchView:
    """The prompts of one request, and their rows of the caller's padded `input_ids`."""

    prompts: list[Prompt]
    input_ids: Tensor


class GrowingIds:
    """A request's rows as `input_ids` tensors, kept up to date a step at a time. Every prompt has equally many rows.

    `reach` is for readers that keep nothing, and look only at a row's length and at that many of its last tokens. When
    beams change places, only those tokens then move.
    """

    def __init__(self, view: BatchView, rows_per_prompt: int, reach: int | None = None) -> None:
        self._view = view
        self._reach = reach
        self._padded = _Table(view.input_ids.repeat_interleave(rows_per_prompt, dim=0), reach)
        self._unpadded: list[_Table | None] | None = None  # Made if asked for, and only for prompts with padding.

    def padded(self) -> Tensor:
        """Each row's padded prompt, then its new tokens. It is contiguous, as a caller's code may assume."""
        return self._padded.ids.contiguous()

    def alone(self) -> list[Tensor]:
        """The same rows, prompt by prompt, as they would be with no padding."""
        prompts, ids = self._view.prompts, self._padded.ids
        per_prompt = ids.chunk(len(prompts)) if len(prompts) > 1 else (ids,)
        if self._unpadded is None:
            self._unpadded = [self._unpad(prompt, rows) for prompt, rows in zip(prompts, per_prompt, strict=True)]
        return [table.ids if table else rows for table, rows in zip(self._unpadded, per_prompt, strict=True)]

    def follow(self, step: Step) -> None:
        num_prompts, num_rows = len(self._view.prompts), len(self._padded.ids)
        newest = self._padded.ids.new_tensor(step.token_ids)
        parents = None if step.parents is None else newest.new_tensor(step.parents)
        self._padded.append(newest, parents)
        size = len(step.token_ids) // num_prompts
        for index, table in enumerate(self._unpadded or ()):
            if table:
                own = slice(index * size, (index + 1) * size)
                table.append(newest[own], None if parents is None else parents[own] - index * num_rows // num_prompts)

    def _unpad(self, prompt: Prompt, rows: Tensor) -> "_Table | None":
        width, token_ids = self._view.input_ids.shape[1], prompt.token_ids
        if len(token_ids) == width:
            return None
        return _Table(
            torch.cat((rows.new_tensor(token_ids).expand(len(rows), -1), rows[:, width:]), dim=1), self._reach
        )


class _Table:
    """Rows of ids with room to grow. With no `reach`, what it has handed out never changes: a caller may keep it."""

    def __init__(self, ids: Tensor, reach: int | None) -> None:
        self.ids = self._room = ids
        self._reach = reach

    def append(self, newest: Tensor, parents: Tensor | None) -> None:
        if parents is not None and self._reach is None:
            self.ids = self._room = torch.cat((self.ids.index_select(0, parents), newest[:, None]), dim=1)
            return
        num_rows, length = self.ids.shape
        if length == self._room.shape[1]:
            # A tensor made in inference mode could not be written by a later step outside it.
            with torch.inference_mode(False):
                room = torch.empty(
                    (num_rows, length + max(_MIN_SPARE_COLUMNS, length // 2)), dtype=newest.dtype, device=newest.device
                )
            room[:, :length] = self.ids
            self._room = room
        if parents is not None and self._reach:
            tail = self._room[:, max(0, length - self._reach) : length]
            tail.copy_(tail.index_select(0, parents))
        self._room[:, length] = newest
        self.ids = self._room[:, : length + 1]
