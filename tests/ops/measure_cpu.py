"""Times the CPU kernels on SmolLM2-135M's shapes in bfloat16: `python -m tests.ops.measure_cpu [THREADS]`."""

import itertools
import random
import sys
import time
from functools import partial

import torch

from hf_paged.ops.cpu import CpuOps
from hf_paged.ops.interface import KVBlocks
from tests.ops.kernel_contract import random_linear
from tests.ops.paged_case import make_batch, randn, rope_at
from tests.ops.test_cpu_layer_stack import Shape, random_layers

SHAPE = Shape(width=576, heads=9, kv_heads=3, head_dim=64, mlp_width=1536)
DTYPE, NUM_LAYERS, VOCAB_SIZE, NUM_BLOCKS, BLOCK_SIZE = torch.bfloat16, 30, 49152, 900, 16

# Sequences, context length, queries each, shared blocks.
ATTENTION_CASES = {
    "32 decodes at 400": (32, 400, 1, 0),
    "128 decodes at 60": (128, 60, 1, 0),
    "1 decode at 8,000": (1, 8000, 1, 0),
    "64 decodes at 390, 336 shared": (64, 390, 1, 21),
    "1 prompt of 1,024": (1, 1024, 1024, 0),
}


def report(name, call, num_bytes, flops):
    """The best of a second's calls. One thread is timed by its own clock, which other processes disturb less."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    times = []
    while len(times) < 3 or sum(times) < 1:
        start = clock()
        call()
        times.append(clock() - start)
    best = min(times)
    print(f"{name:42}{best * 1e3:8.1f} ms{num_bytes / best / 1e9:7.1f} GB/s{flops / best / 1e9:7.0f} GFLOP/s")


def measure_layers(ops, blocks):
    layers = random_layers(SHAPE, DTYPE, NUM_LAYERS)
    stack = ops.layer_stack(layers, SHAPE.head_dim)
    count = NUM_LAYERS * SHAPE.width * (2 * (SHAPE.heads + SHAPE.kv_heads) * SHAPE.head_dim + 3 * SHAPE.mlp_width)
    for rows in (1, 4, 8, 32, 128):
        batch = make_batch([([block], 0, 1) for block in range(rows)], BLOCK_SIZE)
        inputs = randn(rows, SHAPE.width, dtype=DTYPE), blocks, batch, rope_at([0] * rows, SHAPE.head_dim)
        report(f"layers, {rows} rows", partial(stack, *inputs, torch.arange(rows).int()), 2 * count, 2 * count * rows)


def measure_logits(ops):
    # Several heads in turn, so that none stays in the cache.
    heads = itertools.cycle([random_linear(VOCAB_SIZE, SHAPE.width, DTYPE, False) for _ in range(4)])
    count = VOCAB_SIZE * SHAPE.width
    for rows in (1, 32, 128):
        hidden = randn(rows, SHAPE.width, dtype=DTYPE)
        report(f"logits, {rows} rows", lambda x=hidden: ops.logits(x, next(heads)), 2 * count, 2 * count * rows)


def measure_attention(ops, blocks):
    def attend(query, batch):
        for layer in range(NUM_LAYERS):
            ops.attention(query, blocks, layer, batch, 0.125)

    for name, (seqs, context, queries, shared) in ATTENTION_CASES.items():
        free = iter(random.Random(0).sample(range(NUM_BLOCKS), NUM_BLOCKS))
        prefix, own = list(itertools.islice(free, shared)), -(-context // BLOCK_SIZE) - shared
        spans = [([*prefix, *itertools.islice(free, own)], context - queries, context) for _ in range(seqs)]
        query = randn(seqs * queries, SHAPE.heads, SHAPE.head_dim, dtype=DTYPE)
        unit = 4 * NUM_LAYERS * SHAPE.head_dim
        num_bytes = unit * SHAPE.kv_heads * (seqs * context - (seqs - 1) * shared * BLOCK_SIZE)
        flops = unit * SHAPE.heads * seqs * queries * (context - (queries - 1) / 2)
        report(f"attention, {name}", partial(attend, query, make_batch(spans, BLOCK_SIZE)), num_bytes, flops)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
    cpu = CpuOps()
    print(f"{cpu.name}, threads: {torch.get_num_threads()}")
    content = randn(NUM_BLOCKS, 2, SHAPE.kv_heads, BLOCK_SIZE, SHAPE.head_dim, dtype=DTYPE)
    pool = KVBlocks([cpu.empty_blocks(content.shape, DTYPE, content.device).copy_(content) for _ in range(NUM_LAYERS)])
    measure_layers(cpu, pool)
    measure_logits(cpu)
    measure_attention(cpu, pool)
