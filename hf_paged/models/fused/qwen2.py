"""Qwen2: LLaMA's layout, with biases and perhaps a sliding window in some layers."""

from typing import Any

from hf_paged.models.fused.llama import Llama


class Qwen2(Llama):
    prefix = "Qwen2"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if "sliding_attention" not in model.config.layer_types:
            self.window = None
