"""Builds steps over a paged cache, and works out their attention densely, in float64."""

import itertools
import random

import torch

from hf_paged.ops.interface import AttentionBatch, KVBlocks, Rope

# Absolute and relative, for results of about unit size: a few roundings of the dtype.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance)


def randn(*shape, dtype=torch.float32, seed=0, scale=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def rope_at(positions, head_dim, device="cpu"):
    angles = torch.tensor(positions)[:, None] * 100.0 ** -torch.linspace(0, 1, head_dim // 2)
    return Rope(angles.cos().to(device), angles.sin().to(device))


def rotated(heads, positions):
    cos, sin = (part[:, None].double() for part in rope_at(positions, heads.shape[-1]))
    first, second = heads.double().chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(heads.dtype)


def dense_attention(query, key, value, scale):
    """`query` is `[queries, heads, head_dim]`, for the last tokens of `[context, kv_heads, head_dim]`."""
    key, value = (part.double().repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(key) - len(query) + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), value)


def make_batch(spans, block_size, device="cpu"):
    """Each span is a sequence's (block table, first new position, context length), or None for padding."""
    slots, counts, context_lens, tables = [], [], [], []
    for span in spans:
        table, first, end = span or ([], 0, 0)
        new = [table[at // block_size] * block_size + at % block_size for at in range(first, end)] or [-1]
        slots += new
        counts.append(len(new))
        context_lens.append(end)
        tables.append(table)
    table_starts = [0, *itertools.accumulate(map(len, tables))][:-1]
    columns = slots, [0, *itertools.accumulate(counts)], context_lens, table_starts, list(itertools.chain(*tables))
    tensors = (torch.tensor(column, dtype=torch.int32, device=device) for column in columns)
    return AttentionBatch(*tensors, max_query_len=max(counts))


class PagedCase:
    """Sequences that grow in the second layer of a NaN-filled pool, on shuffled blocks."""

    LAYER = 1

    def __init__(
        self, ops, device, dtype=torch.float32, heads=4, kv_heads=2, head_dim=32, block_size=16, num_slots=512,
        rope=True,
    ):  # fmt: skip
        self.ops, self.device, self.dtype, self.rope = ops, device, dtype, rope
        self.head_counts, self.head_dim, self.block_size = (heads, kv_heads, kv_heads), head_dim, block_size
        self.scale = head_dim**-0.5
        num_blocks = num_slots // block_size + 8
        shape = (num_blocks, 2, kv_heads, block_size, head_dim)
        self.blocks = KVBlocks([ops.empty_blocks(shape, dtype, device).fill_(torch.nan) for _ in range(2)])
        self.free = random.Random(0).sample(range(num_blocks), num_blocks)
        self.tables, self.keys, self.values = {}, {}, {}
        self.seeds = itertools.count()

    def fork(self, parent, child, length):
        """Start `child` from the first `length` tokens of `parent`, on the very same blocks."""
        self.tables[child] = self.tables[parent][: -(-length // self.block_size)]
        self.keys[child], self.values[child] = self.keys[parent][:length], self.values[parent][:length]

    def grow(self, name, count):
        """Give a sequence new tokens. Returns what `run` needs for it; the name None is a padding sequence."""
        fused = randn(count, sum(self.head_counts), self.head_dim, dtype=self.dtype, seed=next(self.seeds))
        first = len(self.keys.get(name, ()))
        positions = list(range(first, first + count))
        query, key, value = fused.split(self.head_counts, dim=1)
        if self.rope:
            query, key = rotated(query, positions), rotated(key, positions)
        if name is None:
            return None, positions, fused, query, torch.zeros(query.shape)
        self.keys[name] = torch.cat((self.keys.get(name, key[:0]), key))
        self.values[name] = torch.cat((self.values.get(name, value[:0]), value))
        table = self.tables.setdefault(name, [])
        while len(table) * self.block_size < first + count:
            table.append(self.free.pop())
        expected = dense_attention(query, self.keys[name], self.values[name], self.scale)
        return (list(table), first, first + count), positions, fused, query, expected

    def run(self, *grown, arrange=torch.Tensor.contiguous):
        """Write and attend in one step, and compare with the dense result. `arrange` gives the inputs their strides."""
        spans, positions, fused, queries, expected = zip(*grown, strict=True)
        batch = make_batch(spans, self.block_size, self.device)
        rope = rope_at(list(itertools.chain(*positions)), self.head_dim, self.device) if self.rope else None
        inputs = [arrange(part) for part in torch.cat(fused).to(self.device).split(self.head_counts, dim=1)]
        before = [part.clone() for part in inputs]
        query = self.ops.write_kv(*inputs, self.blocks, self.LAYER, batch, rope)
        assert_close(query, torch.cat(queries), self.dtype)
        output = self.ops.attention(arrange(query), self.blocks, self.LAYER, batch, self.scale)
        assert_close(output, torch.cat(expected), self.dtype)
        assert all(map(torch.equal, inputs, before))
        return output

    def step(self, **counts):
        return self.run(*(self.grow(name, count) for name, count in counts.items()))
