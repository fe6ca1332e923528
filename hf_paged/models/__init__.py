"""The architectures that the engine serves."""

from typing import Any

from hf_paged.models.fused.family import Family
from hf_paged.models.fused.llama import Llama
from hf_paged.models.fused.mistral import Mistral
from hf_paged.models.fused.opt import OPT
from hf_paged.models.fused.qwen2 import Qwen2

FAMILIES: tuple[type[Family], ...] = (Llama, OPT, Mistral, Qwen2)


def family_of(model: Any) -> Family | None:
    ancestors = {cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")}
    return next((family(model) for family in FAMILIES if f"{family.prefix}ForCausalLM" in ancestors), None)
