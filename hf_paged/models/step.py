"""What the patched modules need for one packed forward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hf_paged.ops.interface import AttentionBatch, KVBlocks, Linear, Norm, Ops, Rope


@dataclass(frozen=True)
class PlainModules:
    """The modules that a kernel may stand in for. Any other is called as it is."""

    linears: Mapping[nn.Module, Linear]
    norms: Mapping[nn.Module, Norm]
    gated_mlps: frozenset[nn.Module]


class PagedStep:
    """Reaches the patched modules as their `paged_step` argument. Activations are `[1, num_tokens, features]`."""

    def __init__(self, ops: Ops, cache: KVBlocks, batch: AttentionBatch, plain: PlainModules) -> None:
        self.ops = ops
        self.plain = plain
        self.rope: Rope | None = None
        self._cache = cache
        self.num_layers_done = 0
        self._batch = batch
        self._per_device: dict[torch.device, tuple[AttentionBatch, Rope | None]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, head_dim: int, scale: float) -> Tensor:
        """Store the next layer's keys and values, and attend over its cache."""
        layer, blocks = self.num_layers_done, self._cache.layers[self.num_layers_done]
        self.num_layers_done += 1
        batch, rope = self._metadata_on(blocks.device)
        num_tokens = len(batch.slots)
        heads = (x.to(blocks.device, blocks.dtype).reshape(num_tokens, -1, head_dim) for x in (query, key, value))
        rotated = self.ops.write_kv(next(heads), next(heads), next(heads), self._cache, layer, batch, rope)
        attended = self.ops.attention(rotated, self._cache, layer, batch, scale)
        return attended.reshape(query.shape).to(query.device, query.dtype)

    def linear(self, module: nn.Module, hidden: Tensor) -> Tensor:
        return self._project(self.ops.linear, module, hidden)

    def logits(self, head: nn.Module, hidden: Tensor) -> Tensor:
        logits = self._project(self.ops.logits, head, hidden)[0]
        # The engine overwrites logits, and a hook may have kept these.
        return logits.to(torch.float32, copy=head not in self.plain.linears)

    def norm(self, module: nn.Module, hidden: Tensor) -> Tensor:
        norm = self.plain.norms.get(module)
        return self.ops.norm(hidden, norm) if norm and _suits(norm.weight, hidden) else module(hidden)

    def add_norm(self, module: nn.Module, hidden: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `hidden + residual`, and that sum."""
        norm = self.plain.norms.get(module)
        if norm and _suits(norm.weight, hidden) and hidden.dtype == residual.dtype:
            return self.ops.add_norm(hidden, residual, norm)
        total = residual + hidden
        return module(total), total

    def _project(self, kernel: Callable[[Tensor, Linear], Tensor], module: nn.Module, hidden: Tensor) -> Tensor:
        linear = self.plain.linears.get(module)
        if not (linear and _suits(linear.weight, hidden)):
            return module(hidden)
        result = kernel(hidden[0], linear)[None]
        return type(module).join(module, result) if hasattr(type(module), "join") else result  # type: ignore[attr-defined]

    def _metadata_on(self, device: torch.device) -> tuple[AttentionBatch, Rope | None]:
        if device not in self._per_device:
            moved = {name: x.to(device) for name, x in vars(self._batch).items() if isinstance(x, Tensor)}
            rope = self.rope and Rope(self.rope.cos.to(device), self.rope.sin.to(device))
            self._per_device[device] = replace(self._batch, plan=None, **moved), rope  # type: ignore[arg-type]
        return self._per_device[device]


def _suits(weight: Tensor | None, hidden: Tensor) -> bool:
    """Whether a kernel would compute in the type that the module would."""
    return (weight is None or weight.dtype == hidden.dtype) and not torch.is_autocast_enabled(hidden.device.type)
