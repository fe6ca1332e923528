"""Builds steps over a paged cache, and works out their attention densely, in float64."""

import itertools
import random

import torch

from hf_paged.ops.operands import AttentionBatch, AttentionParams, KVBlocks, Rope

# Absolute and relative, for results of about unit size: a few roundings of the dtype.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance)


def randn(*shape, dtype=torch.float32, seed=0, scale=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def rope_at(positions, rotary_dim, device="cpu"):
    angles = torch.tensor(positions)[:, None] * 100.0 ** -torch.linspace(0, 1, rotary_dim // 2)
    return Rope(angles.cos().to(device), angles.sin().to(device))


def rotated(heads, positions, rotary_dim):
    cos, sin = (part[:, None].double() for part in rope_at(positions, rotary_dim))
    first, second = heads[..., :rotary_dim].double().chunk(2, dim=-1)
    turned = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
    return torch.cat((turned.to(heads.dtype), heads[..., rotary_dim:]), dim=-1)


def visible_keys(query_positions, context_len, params):
    """A mask of `[queries, context]`."""
    at, keys = torch.tensor(query_positions)[:, None], torch.arange(context_len)
    in_window = keys > at - (params.window or context_len)
    return (keys <= at) & in_window & (keys // (params.chunk or context_len) == at // (params.chunk or context_len))


def dense_attention(query, key, value, params):
    """`query` is `[queries, heads, key_dim]`, for the last tokens of `[context, kv_heads, key_dim or value_dim]`."""
    key, value = (part.double().repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    positions = list(range(len(key) - len(query), len(key)))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * params.scale
    if params.soft_cap:
        scores = params.soft_cap * torch.tanh(scores / params.soft_cap)
    if params.alibi_slopes is not None:
        scores += params.alibi_slopes.cpu()[:, None, None] * (torch.arange(len(key)) - torch.tensor(positions)[:, None])
    scores = scores.masked_fill(~visible_keys(positions, len(key), params), -torch.inf)
    if params.sinks is not None:
        scores = torch.cat((scores, params.sinks.cpu()[:, None, None].expand(-1, len(query), 1)), dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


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
    """Sequences that grow in the second layer of a NaN-filled pool, on shuffled blocks.

    The first layer has another shape. In each step, the blocks that a sequence can no longer see give way in its
    table to a block of NaN, as if they had been freed.
    """

    LAYER = 1

    def __init__(
        self, ops, device, dtype=torch.float32, heads=4, kv_heads=2, head_dim=32, block_size=16, num_slots=512,
        rope=True, value_dim=None, rotary_dim=None, window=0, chunk=0, soft_cap=0.0, sinks=False, alibi=False,
    ):  # fmt: skip
        self.ops, self.device, self.dtype, self.rope = ops, device, dtype, rope
        self.head_counts, self.head_dim, self.block_size = (heads, kv_heads, kv_heads), head_dim, block_size
        self.value_dim, self.rotary_dim = value_dim or head_dim, rotary_dim or head_dim
        # From a sink that hardly counts to one that outweighs a thousand keys.
        sinks = torch.linspace(7, -1, heads).to(device) if sinks else None
        slopes = (2 ** torch.linspace(-8, -1, heads)).to(device) if alibi else None
        self.params = AttentionParams(head_dim**-0.5, window, chunk, soft_cap, sinks, slopes)
        num_blocks = num_slots // block_size + 9
        shapes = (num_blocks, 3, block_size, 24), (num_blocks, kv_heads, block_size, head_dim + self.value_dim)
        layers = [ops.empty_blocks(shape, dtype, device).fill_(torch.nan) for shape in shapes]
        self.blocks = KVBlocks(layers, [16, head_dim])
        self.stale_block, *self.free = random.Random(0).sample(range(num_blocks), num_blocks)
        self.tables, self.keys, self.values = {}, {}, {}
        self.seeds = itertools.count()

    def fork(self, parent, child, length):
        """Start `child` from the first `length` tokens of `parent`, on the very same blocks."""
        self.tables[child] = self.tables[parent][: -(-length // self.block_size)]
        self.keys[child], self.values[child] = self.keys[parent][:length], self.values[parent][:length]

    def fill(self, name, count):
        """Start a sequence with a long context, without the cost of attending to it."""
        key, value = self._heads(randn(count, sum(self.head_counts), self._width, seed=next(self.seeds)))[1:]
        key, value = key.to(self.dtype), value.to(self.dtype)
        batch = make_batch([(self._append(name, key, value), 0, count)], self.block_size, self.device)
        key, value = key.to(self.device), value.to(self.device)
        self.ops.write_kv(key, key, value, self.blocks, self.LAYER, batch, None)

    def grow(self, name, count):
        """Give a sequence new tokens. Returns what `run` needs for it; the name None is a padding sequence."""
        fused = randn(count, sum(self.head_counts), self._width, dtype=self.dtype, seed=next(self.seeds))
        first = len(self.keys.get(name, ()))
        positions = list(range(first, first + count))
        query, key, value = self._heads(fused)
        if self.rope:
            query, key = rotated(query, positions, self.rotary_dim), rotated(key, positions, self.rotary_dim)
        if name is None:
            return None, positions, fused, query, torch.zeros((*query.shape[:2], self.value_dim))
        table = self._append(name, key, value)
        num_freed = int(visible_keys([first], first + 1, self.params).int().argmax()) // self.block_size
        table = [self.stale_block] * num_freed + table[num_freed:]
        expected = dense_attention(query, self.keys[name], self.values[name], self.params)
        return (table, first, first + count), positions, fused, query, expected

    def run(self, *grown, arrange=torch.Tensor.contiguous):
        """Write and attend in one step, and compare with the dense result. `arrange` gives the inputs their strides."""
        spans, positions, fused, queries, expected = zip(*grown, strict=True)
        batch = make_batch(spans, self.block_size, self.device)
        rope = rope_at(list(itertools.chain(*positions)), self.rotary_dim, self.device) if self.rope else None
        inputs = [arrange(part) for part in self._heads(torch.cat(fused).to(self.device))]
        before = [part.clone() for part in inputs]
        query = self.ops.write_kv(*inputs, self.blocks, self.LAYER, batch, rope)
        assert_close(query, torch.cat(queries), self.dtype)
        output = self.ops.attention(arrange(query), self.blocks, self.LAYER, batch, self.params)
        assert_close(output, torch.cat(expected), self.dtype)
        assert all(map(torch.equal, inputs, before))
        return output

    def step(self, **counts):
        return self.run(*(self.grow(name, count) for name, count in counts.items()))

    def slots(self, name):
        """The int64 slot of each of a sequence's tokens."""
        span = self.tables[name], 0, len(self.keys[name])
        return make_batch([span], self.block_size, self.device).slots.long()

    @property
    def _width(self):
        return max(self.head_dim, self.value_dim)

    def _heads(self, fused):
        query, key, value = fused.split(self.head_counts, dim=1)
        return query[..., : self.head_dim], key[..., : self.head_dim], value[..., : self.value_dim]

    def _append(self, name, key, value):
        """Returns the sequence's table, now long enough."""
        self.keys[name] = torch.cat((self.keys.get(name, key[:0]), key))
        self.values[name] = torch.cat((self.values.get(name, value[:0]), value))
        table = self.tables.setdefault(name, [])
        while len(table) * self.block_size < len(self.keys[name]):
            table.append(self.free.pop())
        return table
