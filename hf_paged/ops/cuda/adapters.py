"""LoRA on a card: two launches add every token's own adapter to up to three linears, and the host waits for nothing."""

from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cuda import structs
from hf_paged.ops.cuda.launcher import CudaLauncher
from hf_paged.ops.low_rank import is_plain_term
from hf_paged.ops.operands import DTYPES, AdapterBatch, Adapters, Linear, LowRank

# As in csrc/cuda/low_rank.h.
_MAX_LINEARS, _MAX_TERMS, _TILE_TOKENS, _RANK_STEP = 3, 48, 8, 4
_TERM = Struct("3P2id")
_MAX_CHOICES = 48 * 1024 // 4  # Each has a counter in shared memory.
# With one adapter for more tokens than this, and a higher rank, torch's matmuls are faster.
_FEW_TOKENS, _LOW_RANK = 256, 32


class _Packed(NamedTuple):
    """A linear's adapters, as the kernels take them."""

    terms: dict[str | None, bytes]
    ranks: dict[str | None, int]  # Of each name's terms together, each rounded up to `_RANK_STEP`.
    memory: list[Tensor]  # A parameter may be given new memory, and these keep the old alive.


_NO_ADAPTERS = _Packed({}, {}, [])


class CudaAdapters(CudaLauncher):
    def batches_adapters(self, linear: Linear) -> bool:
        return self._packed(linear) is not None

    def add_adapters(
        self, outputs: Sequence[Tensor], hidden: Tensor, linears: Sequence[Linear], batch: AdapterBatch
    ) -> None:
        if not any(linear.adapters for linear in linears):
            return
        packed = [each for each in map(self._packed, linears) if each]
        names, num_tokens = batch.names, hidden.shape[0]
        max_rank = max((each.ranks.get(name, 0) for each in packed for name in names), default=0)
        suits_torch = batch.choices is None and num_tokens > _FEW_TOKENS and max_rank > _LOW_RANK
        is_readable = len(packed) == len(linears) <= _MAX_LINEARS and len(names) <= _MAX_CHOICES
        if suits_torch or not (is_readable and self._takes_rows(outputs, hidden, linears)):
            return super().add_adapters(outputs, hidden, linears, batch)
        if not max_rank:
            return
        hidden, tiles = structs.aligned(hidden), self._tiles(batch, hidden)
        num_tiles = -(-num_tokens // _TILE_TOKENS) if tiles is None else tiles.shape[0]
        workspace = self._empty((num_tiles, len(linears), max_rank, _TILE_TOKENS), torch.float32, hidden.device)
        adapted = [
            (structs.rows(output), output.shape[1], [each.terms.get(name, b"") for name in names])
            for output, each in zip(outputs, packed, strict=True)
        ]
        self._launch(
            "add_adapters", hidden.device, structs.row_shape(hidden), structs.rows(hidden),
            DTYPES.index(outputs[0].dtype), adapted, structs.address(tiles), num_tiles, workspace.data_ptr(), max_rank,
        )  # fmt: skip

    def _takes_rows(self, outputs: Sequence[Tensor], hidden: Tensor, linears: Sequence[Linear]) -> bool:
        if not checks.is_plain_activation(hidden, self._device_type):
            return False
        device, dtype, (num_tokens, width) = hidden.device, outputs[0].dtype, hidden.shape
        return all(
            checks.is_plain_activation(output, self._device_type)
            and (output.dtype, output.device, weight.device, output.stride(1)) == (dtype, device, device, 1)
            and output.shape[0] == num_tokens
            and weight.shape == (output.shape[1], width)
            for output, (weight, _, _) in zip(outputs, linears, strict=True)
        )

    def _tiles(self, batch: AdapterBatch, hidden: Tensor) -> Tensor | None:
        """The step's tokens, sorted by adapter at its first layer on each device."""
        if batch.choices is None:
            return None
        device, num_tokens, num_choices = hidden.device, hidden.shape[0], len(batch.names)
        if batch.choices.shape != (num_tokens,):
            raise ValueError(f"{num_tokens} tokens need as many choices, not {list(batch.choices.shape)}")
        if device not in batch.plans:
            choices = batch.choices.to(device, torch.int32).contiguous()
            # Each adapter may leave one tile nearly empty.
            num_tiles = min(num_tokens, (num_tokens + (_TILE_TOKENS - 1) * num_choices) // _TILE_TOKENS)
            tiles = self._empty((num_tiles, 1 + _TILE_TOKENS), torch.float32, device).view(torch.int32)
            self._launch(
                "tile_tokens", device, choices.data_ptr(), num_tokens, num_choices, tiles.data_ptr(), num_tiles
            )
            batch.plans[device] = tiles
        return batch.plans[device]

    def _packed(self, linear: Linear) -> _Packed | None:
        """None unless the kernels can read all of its adapters."""
        if not (adapters := linear.adapters):
            return _NO_ADAPTERS
        if adapters.checked is None:
            is_readable = all(
                len(terms) <= _MAX_TERMS // _MAX_LINEARS and all(self._can_read(term, linear) for term in terms)
                for terms in adapters.values()
            )
            adapters.checked = is_readable and _pack(adapters)
        return adapters.checked or None

    def _can_read(self, term: LowRank, linear: Linear) -> bool:
        a, b = term.a.weight, term.b.weight
        return (
            isinstance(a, Tensor)
            and isinstance(b, Tensor)
            and a.device == linear.weight.device
            and a.dtype in DTYPES
            and is_plain_term(term, linear)
            and a.shape[1] % 8 == 0
            and structs.is_aligned(a)
            and (len(a) % _RANK_STEP != 0 or b.data_ptr() % (_RANK_STEP * b.element_size()) == 0)
        )


def _pack(adapters: Adapters) -> _Packed:
    packed = _Packed(dict.fromkeys(adapters, b""), dict.fromkeys(adapters, 0), [])
    for name, terms in adapters.items():
        for (a, _, _), (b, bias, _), scale in terms:
            assert isinstance(a, Tensor) and isinstance(b, Tensor)
            rank = a.shape[0]
            packed.terms[name] += _TERM.pack(*map(structs.address, (a, b, bias)), DTYPES.index(a.dtype), rank, scale)
            packed.ranks[name] += -(-rank // _RANK_STEP) * _RANK_STEP
            packed.memory.extend(tensor.detach() for tensor in (a, b, bias) if tensor is not None)
    return packed
