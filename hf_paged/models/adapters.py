"""Older models that compute attention themselves. An adapter hands their queries, keys and values to the engine."""

from typing import Any

from torch import nn


def attention_adapter(module: nn.Module) -> Any:
    return None
