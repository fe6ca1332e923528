"""Mistral: LLaMA's layout, with a sliding window."""

from typing import Any

from hf_paged.models.llama import Llama


class Mistral(Llama):
    prefix = "Mistral"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.window = model.config.sliding_window
