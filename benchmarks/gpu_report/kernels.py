"""Each kernel beside torch's way of doing the same, and beside a plain copy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from math import ceil
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu_report.adapters import adapter_cases
from benchmarks.gpu_report.cases import Case, model_dtype
from benchmarks.gpu_report.parts import Rows
from benchmarks.gpu_report.picking import picking_cases
from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.operands import SCALE_BYTES, AttentionParams, KVBlocks, Linear, Norm, Rope, StateBatch
from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.ops.reference import ReferenceOps
from hf_paged.ops.selfcheck import dense_batch

_BLOCK_SIZE = 16


class Sizes(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_seqs: int
    context_len: int
    out_features: int  # Enough that even 4-bit weights do not fit in the card's L2 cache.
    matmul_rows: tuple[int, ...]
    seconds: float  # For each timing.


_FULL = Sizes(32, 8, 128, 64, 2048, 65536, (1, 16, 32, 33, 512), 0.01)
_TINY = Sizes(1, 1, 64, 1, 16, 16, (1, 33), 0.0)


def copy_bandwidth(is_tiny: bool) -> float:
    """Bytes a second, read and written together."""
    source, target = torch.ones((2, 64 if is_tiny else 1 << 27), device="cuda")
    return 2 * source.nbytes / _seconds(partial(target.copy_, source), _TINY if is_tiny else _FULL)


def measure(is_tiny: bool) -> Rows:
    sizes, ops, bandwidth = _TINY if is_tiny else _FULL, CudaOps(), copy_bandwidth(is_tiny)
    rows: Rows = []
    groups = [cases(ops, sizes) for cases in (_cache_cases, _matmul_cases, _row_cases)]
    for name, ours, torchs, num_bytes in chain(*groups, picking_cases(ops, is_tiny), adapter_cases(ops, is_tiny)):
        own, other = _seconds(ours, sizes), _seconds(torchs, sizes)
        times = {"Ours, us": own * 1e6, "Torch, us": other * 1e6, "Speed-up": other / own}
        speed = {"GB/s": num_bytes / own / 1e9, "Share of copy bandwidth": num_bytes / own / bandwidth}
        rows.append({"Kernel": name, **times, **speed})
    return rows


def _seconds(work: Callable[[], object], sizes: Sizes) -> float:
    """Of calls that follow one another, so a kernel shorter than its call from Python shows the call's time."""

    def mean(count: int) -> float:
        torch.cuda.synchronize()
        started = perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        return (perf_counter() - started) / count

    first = mean(1)
    if not sizes.seconds:
        return first
    count = ceil(sizes.seconds / mean(1))
    return median(mean(count) for _ in range(3))


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=model_dtype(), device="cuda")


def _both(ops: CudaOps, name: str, num_bytes: int, operation: str, *arguments: object) -> Case:
    ours, torchs = (partial(getattr(backend, operation), *arguments) for backend in (ops, ReferenceOps()))
    return Case(name, ours, torchs, num_bytes)


def _cache_cases(ops: CudaOps, sizes: Sizes) -> Iterator[Case]:
    """Torch's attention is SDPA on contiguous 16-bit keys."""
    heads, kv_heads, dim, num_seqs, length, *_ = sizes
    tables = torch.randperm(2 * num_seqs * length // _BLOCK_SIZE, device="cuda").int().view(2, num_seqs, -1)
    whole, decode = (dense_batch(((queries, length),) * num_seqs, tables[0], _BLOCK_SIZE) for queries in (length, 1))
    prompt, params = dense_batch(((length, length),), tables[0, :1], _BLOCK_SIZE), AttentionParams(dim**-0.5)
    keys, query = _normal(2, num_seqs * length, kv_heads, dim), _normal(length, heads, dim)
    dense = keys.unflatten(1, (num_seqs, length)).transpose(2, 3).contiguous()
    rope = Rope(*_normal(2, length, dim // 2).float())
    sdpa = functional.scaled_dot_product_attention
    # A group's heads as the queries of one head, so that SDPA too reads each key only once.
    dense_decode = partial(sdpa, query[:num_seqs].view(num_seqs, kv_heads, -1, dim), *dense)
    dense_prompt = partial(
        sdpa, query[None].transpose(1, 2), dense[0, :1], dense[1, :1], is_causal=True, enable_gqa=True
    )
    for name, stored, width in ("16-bit", model_dtype(), 2 * dim), ("int8", torch.int8, 2 * dim + SCALE_BYTES):
        layer = ops.empty_blocks((tables.numel(), kv_heads, _BLOCK_SIZE, width), stored, keys.device)
        blocks, seq_bytes = KVBlocks([layer], [dim], model_dtype()), layer.nbytes // 2 // num_seqs
        ops.write_kv(keys[0], keys[0], keys[1], blocks, 0, whole, None)
        for label, queries, batch, torchs, num_bytes in (
            (f"decode attention, {num_seqs} x {length}", query[:num_seqs], decode, dense_decode, num_seqs * seq_bytes),
            (f"prompt attention, {length}", query, prompt, dense_prompt, seq_bytes + 2 * query.nbytes),
        ):
            yield Case(f"{name} {label}", partial(ops.attention, queries, blocks, 0, batch, params), torchs, num_bytes)
        if stored != torch.int8 and ops.is_long_chunk(length, length):
            known = replace(prompt, long_chunks=((0, length, length, 0),))
            ours = partial(ops.attention, query, blocks, 0, known, params)
            yield Case(f"{name} prompt attention, {length}, as a long chunk", ours, dense_prompt, num_bytes)
        yield _both(ops, f"{name} block copy", layer.nbytes, "copy_blocks", blocks, tables.flatten(1).T.contiguous())
        written = keys[:, :length]
        num_bytes = 2 * query.nbytes + written.nbytes + seq_bytes
        yield _both(ops, f"{name} RoPE and write", num_bytes, "write_kv", query, *written, blocks, 0, prompt, rope)


def _matmul_cases(ops: CudaOps, sizes: Sizes) -> Iterator[Case]:
    """Torch multiplies by 16-bit weights."""
    width = sizes.num_heads * sizes.head_dim
    dense = _normal(sizes.out_features, width)
    for rows in (_normal(count, width) for count in sizes.matmul_rows if count <= 32):
        ours, torchs = partial(ops.linear, rows, Linear(dense, None)), partial(functional.linear, rows, dense)
        yield Case(f"16-bit matmul, {len(rows)} rows", ours, torchs, dense.nbytes)
    for bits, num_groups in (8, 1), (4, width // 32):
        codes = torch.randint(256, (len(dense), width * bits // 8), dtype=torch.uint8, device="cuda")
        weight = QuantizedWeight(codes, _normal(len(dense), num_groups), None, bits)
        for rows in (_normal(count, width) for count in sizes.matmul_rows):
            ours, torchs = partial(ops.linear, rows, Linear(weight, None)), partial(functional.linear, rows, dense)
            yield Case(f"int{bits} matmul, {len(rows)} rows", ours, torchs, sum(x.nbytes for x in weight.tensors))
    starts = torch.arange(0, 17, 2, dtype=torch.int32, device="cuda")
    experts = Linear(dense.view(8, -1, width), None)
    yield _both(ops, "8 experts of 2 rows", dense.nbytes, "grouped_linear", _normal(16, width), starts, experts)


def _row_cases(ops: CudaOps, sizes: Sizes) -> Iterator[Case]:
    heads, _, dim, num_seqs, length, *_ = sizes
    hidden, other = _normal(2, 4 * length, heads * dim)
    norm = Norm(_normal(heads * dim), None, 1e-5, centered=False)
    dense_norm = partial(functional.rms_norm, hidden, hidden.shape[1:], norm.weight, norm.eps)
    yield Case("RMSNorm", partial(ops.norm, hidden, norm), dense_norm, 2 * hidden.nbytes)
    yield _both(ops, "gated SiLU", 3 * hidden.nbytes, "activate", hidden, "silu", other)
    states, rows = _normal(num_seqs, heads, dim, dim).float(), torch.arange(num_seqs + 1, device="cuda").int()
    gate = _normal(num_seqs, heads).float().sigmoid()
    inputs = *_normal(3, num_seqs, heads, dim), -gate, gate, states, StateBatch(rows, rows[:-1])
    yield _both(ops, f"gated delta rule, {num_seqs} tokens", 2 * states.nbytes, "gated_delta_rule", *inputs)
