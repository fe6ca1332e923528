"""Checks tensors and hands them to the kernels. What the kernels cannot read as it lies goes to torch."""

import importlib
import math
import os
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from hf_paged.ops import checks
from hf_paged.ops.cpu import step, structs, weights
from hf_paged.ops.cpu.bound import bind
from hf_paged.ops.cpu.layer_stack import CpuLayerStack, can_stack
from hf_paged.ops.cpu.memory import RecycledFloats, empty_in_huge_pages
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import (
    MLP,
    Activation,
    AttentionBatch,
    AttentionParams,
    KVBlocks,
    Layer,
    LayerStack,
    Linear,
    Norm,
    Rope,
    StateBatch,
    TopK,
)

# From about here a product is bound by arithmetic, at which AMX is several times faster than the kernels' vectors.
_MIN_ROWS_FOR_AMX = 64


def _load_native() -> ModuleType:
    return importlib.import_module("hf_paged._cpu")


def _torch_has_amx() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("amx_bf16"))


def supported_isas() -> list[str]:
    """The builds that this processor can run, best first. Empty if the native module is missing."""
    try:
        return [build.isa for build in _load_native().supported_builds()]
    except ImportError:
        return []


class CpuOps(Ops):
    """`isa`, or else `HF_PAGED_CPU_ISA`, forces a build. `native` replaces the module, for tests.

    Unless a build is forced, large bfloat16 products go to torch on a processor with AMX.
    """

    def __init__(self, isa: str | None = None, native: ModuleType | None = None) -> None:
        self._native = native or _load_native()
        builds = {build.isa: build for build in self._native.supported_builds()}
        self._forced_isa = isa or os.environ.get("HF_PAGED_CPU_ISA")
        self._use_amx = not self._forced_isa and _torch_has_amx()
        self.isa: str = self._forced_isa or next(iter(builds))
        if self.isa not in builds:
            raise ValueError(f"no {self.isa!r} kernels run on this processor; choose from {', '.join(builds)}")
        self._build = builds[self.isa]
        self.name = f"cpu-{self.isa}"

    def __reduce__(self) -> tuple[type["CpuOps"], tuple[str | None]]:
        return type(self), (self._forced_isa,)

    def unsupported(self, dtype: torch.dtype, key_dim: int, value_dim: int, block_size: int) -> str | None:
        return step.unsupported(dtype, key_dim, value_dim, block_size)

    def empty_blocks(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return empty_in_huge_pages(shape, dtype) if device.type == "cpu" else super().empty_blocks(shape, dtype, device)

    def write_kv(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch,
        rope: Rope | None,
    ) -> Tensor:  # fmt: skip
        layout = step.checked_cache(blocks, layer)
        indices = step.checked_batch(self._native, batch, layout.block_size)
        query = step.checked_query(query, blocks, layer, layout, batch)
        num_tokens, num_heads, key_dim = query.shape
        key = step.checked_heads("key", key, query.dtype, (num_tokens, layout.num_kv_heads, key_dim))
        value = step.checked_heads("value", value, query.dtype, (num_tokens, layout.num_kv_heads, layout.value_dim))
        rope = step.checked_rope(rope, blocks.layers[layer], key_dim, batch) if rope and rope.cos.shape[-1] else None
        rotated = query.new_empty(num_tokens, num_heads, key_dim) if rope else query
        self._build.write_kv(
            structs.heads(query), structs.heads(key), structs.heads(value), structs.heads(rotated), num_heads, indices,
            structs.rope(rope), layout, torch.get_num_threads(),
        )  # fmt: skip
        return rotated

    def read_kv(self, blocks: KVBlocks, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        cache, slots = blocks.layers[layer], slots.contiguous()
        layout = step.checked_cache(blocks, layer)
        checks.check_tensor("slots", slots, structs.CPU, torch.int64, (None,))
        key = cache.new_empty(len(slots), layout.num_kv_heads, layout.key_dim, dtype=blocks.dtype_of(layer))
        value = key.new_empty(len(slots), layout.num_kv_heads, layout.value_dim)
        self._build.read_kv(
            layout, structs.indices(slots), structs.heads(key), structs.heads(value), torch.get_num_threads()
        )
        return key, value

    def attention(
        self, query: Tensor, blocks: KVBlocks, layer: int, batch: AttentionBatch, params: AttentionParams
    ) -> Tensor:
        layout = step.checked_cache(blocks, layer)
        indices = step.checked_batch(self._native, batch, layout.block_size)
        query = step.checked_query(query, blocks, layer, layout, batch)
        num_tokens, num_heads, _ = query.shape
        checks.check_params(params, num_heads, structs.CPU)
        output = query.new_empty(num_tokens, num_heads, layout.value_dim)
        self._build.attention(
            structs.heads(query), num_heads, indices, layout, structs.params(params),
            (output.data_ptr(), layout.dtype_code, num_heads * layout.value_dim), torch.get_num_threads(),
        )  # fmt: skip
        return output

    def copy_blocks(self, blocks: KVBlocks, pairs: Tensor) -> None:
        layouts = [step.checked_cache(blocks, layer) for layer in range(len(blocks.layers))]
        pairs = pairs.contiguous()
        checks.check_tensor("pairs", pairs, structs.CPU, torch.int32, (None, 2))
        self._native.copy_blocks(layouts, structs.indices(pairs), torch.get_num_threads())

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        if not _can_norm(hidden, norm):
            return super().norm(hidden, norm)
        return self._norm(hidden, structs.NO_ROWS, structs.NO_ROWS, norm)

    def add_norm(self, hidden: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        if not (_can_norm(hidden, norm) and checks.is_alike(residual, hidden)):
            return super().add_norm(hidden, residual, norm)
        addend = checks.as_rows(residual, hidden.shape[-1])
        total = addend.new_empty(addend.shape)
        return self._norm(hidden, structs.rows(addend), structs.rows(total), norm), total.view(hidden.shape)

    def activate(self, hidden: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        if not (checks.is_plain_activation(hidden, "cpu") and (factor is None or checks.is_alike(factor, hidden))):
            return super().activate(hidden, activation, factor)
        rows = checks.as_rows(hidden, hidden.shape[-1])
        factors = None if factor is None else checks.as_rows(factor, hidden.shape[-1])
        output = rows.new_empty(rows.shape)
        self._build.activate(
            structs.rows(rows), structs.ACTIVATION_CODES[activation],
            structs.NO_ROWS if factors is None else structs.rows(factors), *rows.shape, structs.rows(output),
            torch.get_num_threads(),
        )  # fmt: skip
        return output.view(hidden.shape)

    def linear(self, hidden: Tensor, linear: Linear) -> Tensor:
        if not _can_multiply(hidden, linear) or self._torch_multiplies_faster(hidden, linear):
            return super().linear(hidden, linear)
        return self._multiply(hidden, linear, hidden.new_empty((*hidden.shape[:-1], linear.weight.shape[0])))

    def grouped_linear(self, hidden: Tensor, group_starts: Tensor, experts: Linear) -> Tensor:
        can_multiply = hidden.dim() == 2 and _can_multiply(hidden, experts, num_dims=3)
        if not can_multiply or len(hidden) > len(experts.weight) * self._max_native_rows(experts):
            return super().grouped_linear(hidden, group_starts, experts)
        num_experts, out_features, in_features = experts.weight.shape
        rows, group_starts = checks.as_rows(hidden, in_features), group_starts.contiguous()
        checks.check_tensor("group_starts", group_starts, structs.CPU, torch.int32, (num_experts + 1,))
        output = rows.new_empty(len(rows), out_features)
        self._build.grouped_linear(
            structs.rows(rows), len(rows), structs.indices(group_starts), structs.linear(experts), structs.rows(output),
            torch.get_num_threads(),
        )  # fmt: skip
        return output

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        if not _can_multiply(hidden, head) or self._torch_multiplies_faster(hidden, head):
            return super().logits(hidden, head)
        # The heap would hand over fresh small pages, whose faults can cost as much as the product.
        output = empty_in_huge_pages((*hidden.shape[:-1], head.weight.shape[0]), torch.float32)
        return self._multiply(hidden, head, output)

    def top_k(self, logits: Tensor, k: int, with_logsumexp: bool) -> TopK:
        plain = checks.is_plain_activation(logits, "cpu") and logits.dtype == torch.float32 and logits.dim() == 2
        if not (plain and 1 <= k <= logits.shape[1]):
            return super().top_k(logits, k, with_logsumexp)
        num_rows, width = logits.shape
        logits = checks.as_rows(logits, width)
        best = TopK(
            logits.new_empty((num_rows, k)),
            logits.new_empty((num_rows, k), dtype=torch.int64),
            logits.new_empty(num_rows) if with_logsumexp else None,
        )
        outputs = (*map(structs.address, best), k)
        self._build.top_k(structs.rows(logits), num_rows, width, outputs, torch.get_num_threads())
        return best

    def gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor,
        batch: StateBatch,
    ) -> Tensor:  # fmt: skip
        plain = all(checks.is_plain_activation(part, "cpu") for part in (query, key, value, states))
        if not (plain and query.dtype == key.dtype == value.dtype):
            return super().gated_delta_rule(query, key, value, log_decay, beta, states, batch)
        checks.check_delta_rule(query, key, value, log_decay, beta, states, batch)
        query, key, value, log_decay, beta = (
            part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value, log_decay, beta)
        )
        output = value.new_empty(value.shape)
        rule = (
            *map(structs.heads, (query, key, value, output)), structs.rows(log_decay), structs.rows(beta),
            states.data_ptr(), key.shape[1], *states.shape[1:],
        )  # fmt: skip
        self._build.gated_delta_rule(
            rule, len(value), len(states), structs.indices(batch.query_starts), structs.indices(batch.slots),
            torch.get_num_threads(),
        )  # fmt: skip
        return output

    def bind_linear(self, linear: Linear) -> Callable[[Tensor], Tensor]:
        unbound, like = super().bind_linear(linear), weights.like_of(linear.weight)
        if not (weights.is_native(like) and weights.can_read_linear(linear, like)):
            return unbound
        kernel, (out_features, in_features) = self._build.bind_linear(structs.linear(linear)), linear.weight.shape
        return bind(kernel, linear, like.dtype, in_features, out_features, self._max_native_rows(linear), unbound)

    def bind_logits(self, head: Linear) -> Callable[[Tensor], Tensor]:
        unbound, like = super().bind_logits(head), weights.like_of(head.weight)
        if not (weights.is_native(like) and weights.can_read_linear(head, like)):
            return unbound
        multiply, described, (vocab_size, width) = self._build.linear, structs.linear(head), head.weight.shape
        code, float32 = structs.DTYPE_CODES[like.dtype], structs.DTYPE_CODES[torch.float32]

        def kernel(hidden: int, num_rows: int, logits: int, num_threads: int) -> None:
            multiply((hidden, code, width), num_rows, described, (logits, float32, vocab_size), num_threads)

        max_rows = self._max_native_rows(head)
        return bind(kernel, head, like.dtype, width, vocab_size, max_rows, unbound, RecycledFloats().empty)

    def bind_norm(self, norm: Norm) -> Callable[[Tensor], Tensor]:
        unbound, like = super().bind_norm(norm), norm.weight
        if like is None or not (weights.is_native(like) and checks.is_plain_norm(norm, like, like.numel())):
            return unbound
        kernel = self._build.bind_norm(structs.norm(norm, like.dtype), len(like))
        return bind(kernel, norm, like.dtype, len(like), len(like), math.inf, unbound)

    def bind_mlp(self, mlp: MLP) -> Callable[[Tensor], Tensor]:
        unbound, like = super().bind_mlp(mlp), weights.like_of(mlp.up.weight)
        if not (weights.is_native(like) and weights.can_read_mlp(mlp, like)):
            return unbound
        kernel, max_rows = self._build.bind_mlp(structs.mlp(mlp)), self._max_native_rows(mlp.up)
        return bind(kernel, mlp, like.dtype, mlp.up.weight.shape[1], len(mlp.down.weight), max_rows, unbound)

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        op_by_op = super().layer_stack(layers)
        if not can_stack(layers):
            return op_by_op
        max_rows = self._max_native_rows(layers[0].attention.output)
        return CpuLayerStack(self._native, self._build, layers, max_rows, op_by_op)

    def _max_native_rows(self, linear: Linear) -> float:
        """Torch multiplies more rows than this faster."""
        suits_amx = isinstance(linear.weight, Tensor) and linear.weight.dtype == torch.bfloat16
        return _MIN_ROWS_FOR_AMX - 1 if self._use_amx and suits_amx else math.inf

    def _torch_multiplies_faster(self, hidden: Tensor, linear: Linear) -> bool:
        return hidden.shape[:-1].numel() > self._max_native_rows(linear)

    def _norm(self, hidden: Tensor, residual: structs.Struct, total: structs.Struct, norm: Norm) -> Tensor:
        rows = checks.as_rows(hidden, hidden.shape[-1])
        output = rows.new_empty(rows.shape)
        self._build.norm(
            structs.rows(rows), residual, *rows.shape, structs.norm(norm, rows.dtype), structs.rows(output), total,
            torch.get_num_threads(),
        )  # fmt: skip
        return output.view(hidden.shape)

    def _multiply(self, hidden: Tensor, linear: Linear, output: Tensor) -> Tensor:
        rows = checks.as_rows(hidden, hidden.shape[-1])
        target = structs.rows(output.view(rows.shape[0], -1))
        self._build.linear(structs.rows(rows), rows.shape[0], structs.linear(linear), target, torch.get_num_threads())
        return output


def _can_norm(hidden: Tensor, norm: Norm) -> bool:
    return checks.is_plain_activation(hidden, "cpu") and checks.is_plain_norm(norm, hidden, hidden.shape[-1])


def _can_multiply(hidden: Tensor, linear: Linear, num_dims: int = 2) -> bool:
    return (
        checks.is_plain_activation(hidden, "cpu")
        and weights.can_read_linear(linear, hidden, num_dims)
        and linear.weight.shape[-1] == hidden.shape[-1]
        and not checks.is_cast_by_autocast(hidden)
    )
