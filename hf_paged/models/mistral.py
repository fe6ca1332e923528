"""Mistral: LLaMA's layout, with a sliding window."""

from hf_paged.models.llama import Llama


class Mistral(Llama):
    prefix = "Mistral"
