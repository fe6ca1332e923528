"""Times the CPU kernels on SmolLM2-135M's shapes in bfloat16: `python -m benchmarks.cpu_kernels [THREADS]`."""

import itertools
import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from hf_paged.ops.cpu import CpuOps
from hf_paged.ops.operands import (
    AdapterBatch,
    Adapters,
    AttentionBatch,
    AttentionParams,
    KVBlocks,
    Linear,
    LowRank,
    Rope,
    StateBatch,
)
from tests.ops.described_layers import Shape, map_linears, random_layers
from tests.ops.kernel_contract import random_linear
from tests.ops.paged_case import make_batch, randn, rope_at
from tests.ops.quantized_weights import random_weight

SHAPE = Shape(width=576, heads=9, kv_heads=3, key_dim=64, value_dim=64, rotary_dim=64, mlp_width=1536)
DTYPE, NUM_LAYERS, VOCAB_SIZE, NUM_BLOCKS, BLOCK_SIZE = torch.bfloat16, 30, 49152, 900, 16
NUM_WEIGHTS = NUM_LAYERS * SHAPE.width * (2 * (SHAPE.heads + SHAPE.kv_heads) * SHAPE.key_dim + 3 * SHAPE.mlp_width)

# Each does as much arithmetic for a row as LLaMA.
FAMILIES = {
    "LLaMA": SHAPE,
    "Qwen3": replace(SHAPE, head_norms=True),
    "Gemma 3": replace(SHAPE, head_norms=True, norms=("before", "after"), activation="gelu_tanh", window=512),
    "Phi-3": replace(SHAPE, merged=True),
    "transposed": replace(SHAPE, layout="transposed"),
    "4 of 8 experts": replace(SHAPE, num_experts=8, top_k=4, mlp_width=384),
}

# Sequences, context length, queries each, shared blocks, window.
ATTENTION_CASES = {
    "32 decodes at 400": (32, 400, 1, 0, 0),
    "128 decodes at 60": (128, 60, 1, 0, 0),
    "1 decode at 8,000": (1, 8000, 1, 0, 0),
    "1 decode at 8,000, window 512": (1, 8000, 1, 0, 512),
    "64 decodes at 390, 336 shared": (64, 390, 1, 21, 0),
    "1 prompt of 1,024": (1, 1024, 1024, 0, 0),
}


def report(name: str, call: Callable[[], object], num_bytes: float, flops: float) -> None:
    """The best of a second's calls. One thread is timed by its own clock, which other processes disturb less."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        start = clock()
        call()
        times.append(clock() - start)
    best = min(times)
    print(f"{name:42}{best * 1e3:8.2f} ms{num_bytes / best / 1e9:7.1f} GB/s{flops / best / 1e9:7.0f} GFLOP/s")


def one_token_each(rows: int, blocks: KVBlocks) -> tuple[torch.Tensor, KVBlocks, AttentionBatch, list[Rope]]:
    batch = make_batch([([block], 0, 1) for block in range(rows)], BLOCK_SIZE)
    return randn(rows, SHAPE.width, dtype=DTYPE), blocks, batch, [rope_at([0] * rows, SHAPE.key_dim)] * NUM_LAYERS


def measure_layers(ops: CpuOps, blocks: KVBlocks, family: str) -> None:
    stack = ops.layer_stack(random_layers([FAMILIES[family]] * NUM_LAYERS, DTYPE))
    for rows in (1, 4, 8, 32, 128) if family == "LLaMA" else (1, 32):
        call = partial(stack, *one_token_each(rows, blocks), None)
        report(f"{family} layers, {rows} rows", call, 2 * NUM_WEIGHTS, 2 * NUM_WEIGHTS * rows)


def measure_adapters(ops: CpuOps, blocks: KVBlocks, rank: int = 16) -> None:
    """LLaMA's layers with float32 adapters on every linear, as PEFT makes them. The rates leave the adapters out."""
    names = ["first", "second", "third", "fourth"]

    def adapt(linear: Linear) -> Linear:
        shapes = (rank, linear.weight.shape[1]), (len(linear.weight), rank)
        factors = {name: [Linear(torch.randn(shape) / 50, None) for shape in shapes] for name in names}
        return linear._replace(adapters=Adapters({name: (LowRank(a, b, 1.0),) for name, (a, b) in factors.items()}))

    stack = ops.layer_stack(map_linears(adapt, random_layers([SHAPE] * NUM_LAYERS, DTYPE)))
    for rows, used in ((1, 0), (1, 1), (32, 0), (32, 1), (32, 4), (128, 0), (128, 1), (128, 4)):
        adapters = AdapterBatch(names[:used], torch.arange(rows).int() % used) if used else None
        call = partial(stack, *one_token_each(rows, blocks), None, adapters)
        report(f"LLaMA layers, {rows} rows, {used} adapters", call, 2 * NUM_WEIGHTS, 2 * NUM_WEIGHTS * rows)


def measure_quantized(ops: CpuOps, blocks: KVBlocks, bits: int) -> None:
    """LLaMA's layers in the groups that `quantize` gives this shape."""
    scheme, weight_bytes = f"w{bits}-groups", NUM_WEIGHTS * (bits / 8 + 2 / (8 * bits))
    layers = random_layers([SHAPE] * NUM_LAYERS, DTYPE)
    stack = ops.layer_stack(map_linears(lambda x: Linear(random_weight(x.weight.shape, scheme, DTYPE), None), layers))
    for rows in (1, 4, 8, 32, 128):
        call = partial(stack, *one_token_each(rows, blocks), None)
        report(f"LLaMA layers in {bits} bits, {rows} rows", call, weight_bytes, 2 * NUM_WEIGHTS * rows)


def measure_logits(ops: CpuOps) -> None:
    # Several heads in turn, so that none stays in the cache.
    heads = itertools.cycle([random_linear(VOCAB_SIZE, SHAPE.width, DTYPE, False) for _ in range(4)])
    count = VOCAB_SIZE * SHAPE.width
    for rows in (1, 32, 128):
        hidden = randn(rows, SHAPE.width, dtype=DTYPE)
        report(
            f"logits, {rows} rows", partial(lambda x: ops.logits(x, next(heads)), hidden), 2 * count, 2 * count * rows
        )


def measure_attention(ops: CpuOps, blocks: KVBlocks) -> None:
    def attend(query: torch.Tensor, batch: AttentionBatch, window: int) -> None:
        for layer in range(NUM_LAYERS):
            ops.attention(query, blocks, layer, batch, AttentionParams(0.125, window))

    for name, (seqs, context, queries, shared, window) in ATTENTION_CASES.items():
        free = iter(random.Random(0).sample(range(NUM_BLOCKS), NUM_BLOCKS))
        prefix, own = list(itertools.islice(free, shared)), -(-context // BLOCK_SIZE) - shared
        spans = [([*prefix, *itertools.islice(free, own)], context - queries, context) for _ in range(seqs)]
        query = randn(seqs * queries, SHAPE.heads, SHAPE.key_dim, dtype=DTYPE)
        seen = window or context
        unit = 4 * NUM_LAYERS * SHAPE.key_dim
        num_bytes = unit * SHAPE.kv_heads * (seqs * seen - (seqs - 1) * shared * BLOCK_SIZE)
        flops = unit * SHAPE.heads * seqs * queries * (seen - (queries - 1) / 2)
        report(f"attention, {name}", partial(attend, query, make_batch(spans, BLOCK_SIZE), window), num_bytes, flops)


def measure_delta_rule(ops: CpuOps, heads: int = 16, dim: int = 128) -> None:
    """One layer of Qwen3.5-0.8B's shape."""
    for seqs, tokens in ((1, 1), (32, 1), (1, 512)):
        query, key, value = (randn(seqs * tokens, heads, dim, dtype=DTYPE, seed=seed) for seed in range(3))
        gates = randn(seqs * tokens, heads).sigmoid()
        states, starts = randn(seqs, heads, dim, dim), torch.arange(seqs + 1).int()
        batch = StateBatch(starts * tokens, starts[:-1])
        call = partial(ops.gated_delta_rule, query, key, value, -gates, gates, states, batch)
        report(f"delta rule, {seqs} x {tokens} tokens", call, 2 * states.nbytes, 7 * states.numel() * tokens)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
    cpu = CpuOps()
    print(f"{cpu.name}, threads: {torch.get_num_threads()}")
    content = randn(NUM_BLOCKS, SHAPE.kv_heads, BLOCK_SIZE, 2 * SHAPE.key_dim, dtype=DTYPE)
    layers = [cpu.empty_blocks(content.shape, DTYPE, content.device).copy_(content) for _ in range(NUM_LAYERS)]
    pool = KVBlocks(layers, [SHAPE.key_dim] * NUM_LAYERS)
    for name in FAMILIES:
        measure_layers(cpu, pool, name)
    measure_quantized(cpu, pool, 8)
    measure_quantized(cpu, pool, 4)
    measure_adapters(cpu, pool)
    measure_logits(cpu)
    measure_attention(cpu, pool)
    measure_delta_rule(cpu)
