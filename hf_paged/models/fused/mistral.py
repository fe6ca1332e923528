"""Mistral: LLaMA's layout, with a sliding window."""

from hf_paged.models.fused.llama import Llama


class Mistral(Llama):
    prefix = "Mistral"
