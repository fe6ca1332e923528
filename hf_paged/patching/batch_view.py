"""Prompts as transformers' processors and criteria expect to see them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_paged.decoding.strategy import Prompt


@dataclass(frozen=True)
class BatchView:
    """The prompts of one request, and their rows of the caller's padded `input_ids`."""

    prompts: list[Prompt]
    input_ids: Tensor

    def padded(self, histories: list[list[int]]) -> Tensor:
        """Each row's padded prompt, then its new tokens. Every prompt has equally many rows."""
        prompt_rows = self.input_ids.repeat_interleave(len(histories) // len(self.prompts), dim=0)
        return torch.cat((prompt_rows, torch.tensor(histories, dtype=torch.long, device=prompt_rows.device)), dim=1)

    def alone(self, padded: Tensor) -> list[Tensor]:
        """The same rows, prompt by prompt, as they would be with no padding."""
        width, per_prompt = self.input_ids.shape[1], []
        for prompt, rows in zip(self.prompts, padded.chunk(len(self.prompts)), strict=True):
            if len(token_ids := prompt.token_ids) != width:
                rows = torch.cat((rows.new_tensor(token_ids).expand(len(rows), -1), rows[:, width:]), dim=1)
            per_prompt.append(rows)
        return per_prompt
