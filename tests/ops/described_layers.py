"""Random layers in the shapes of several families, and a model that runs a stack of them on its own cache."""

import dataclasses
import itertools

import torch

from hf_paged.ops.operands import MLP, AttentionParams, Experts, KVBlocks, Layer, Linear, SelfAttention, SublayerNorms
from tests.ops.kernel_contract import WEIGHT_LAYOUTS, random_linear, random_norm
from tests.ops.paged_case import make_batch, randn, rope_at

BLOCK_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Shape:
    """By default, LLaMA's."""

    width: int = 96
    heads: int = 6
    kv_heads: int = 2
    key_dim: int = 16
    value_dim: int = 16
    rotary_dim: int = 16
    mlp_width: int = 200
    gated: bool = True
    activation: str = "silu"
    biased: bool = False  # With LayerNorm too.
    layout: str = "plain"
    norms: tuple[str, ...] = ("before",)
    head_norms: bool = False
    weight_offset: float = 0.0
    merged: bool = False
    interleaved: bool = False
    window: int = 0
    chunk: int = 0
    soft_cap: float = 0.0
    sinks_and_alibi: bool = False
    residual_scale: float = 1.0
    is_parallel: bool = False
    num_experts: int = 0
    top_k: int = 2
    renormalize: bool = True


def random_layer(shape, dtype, index):
    seeds = itertools.count(1000 * index, 3)

    def linear(out_features, in_features, num_experts=0):
        each = [
            random_linear(out_features, in_features, dtype, True, seed=next(seeds))[:2] for _ in range(num_experts or 1)
        ]
        weight, bias = map(torch.stack, zip(*each, strict=True)) if num_experts else each[0]
        return Linear(WEIGHT_LAYOUTS[shape.layout](weight), bias if shape.biased else None)

    def norm(width):
        plain = random_norm(width, dtype, shape.biased, seed=next(seeds))
        return plain._replace(weight=plain.weight - shape.weight_offset, weight_offset=shape.weight_offset)

    def norms():
        return SublayerNorms(**{place: norm(shape.width) for place in shape.norms})

    widths = shape.heads * shape.key_dim, shape.kv_heads * shape.key_dim, shape.kv_heads * shape.value_dim
    per_head = (randn(shape.heads), 2 ** torch.linspace(-8, -1, shape.heads)) if shape.sinks_and_alibi else ()
    attention = SelfAttention(
        tuple(linear(width, shape.width) for width in ([sum(widths)] if shape.merged else widths)),
        linear(shape.width, shape.heads * shape.value_dim),
        AttentionParams(shape.key_dim**-0.5, shape.window, shape.chunk, shape.soft_cap, *per_head),
        index,
        shape.interleaved,
        *(norm(shape.key_dim) for _ in range(2 * shape.head_norms)),
    )
    if shape.gated and shape.merged:
        weight, bias, _ = linear(2 * shape.mlp_width, shape.width, shape.num_experts)
        gate, up = map(Linear, weight.chunk(2, -2), (None, None) if bias is None else bias.chunk(2, -1))
    else:
        gate = linear(shape.mlp_width, shape.width, shape.num_experts) if shape.gated else None
        up = linear(shape.mlp_width, shape.width, shape.num_experts)
    mlp = MLP(gate, up, linear(shape.width, shape.mlp_width, shape.num_experts), shape.activation)
    if shape.num_experts:
        mlp = Experts(linear(shape.num_experts, shape.width), mlp, shape.top_k, shape.renormalize)
    return Layer(attention, norms(), mlp, norms(), shape.residual_scale, shape.is_parallel)


def random_layers(shapes, dtype):
    return [random_layer(shape, dtype, index) for index, shape in enumerate(shapes)]


def map_linears(change, description):
    if isinstance(description, Linear):
        return change(description)
    if isinstance(description, tuple | list):
        return getattr(description, "_make", tuple)(map_linears(change, part) for part in description)
    return description


def in_float32(description):
    if isinstance(description, tuple | list):
        return getattr(description, "_make", tuple)(map(in_float32, description))
    return description.float() if torch.is_tensor(description) else description


class Model:
    """A stack with its own cache. Sequence `s` has the blocks from `8 * s`, and the same inputs in every model."""

    def __init__(self, stack, shapes, dtype, compute_dtype=None):
        self.stack, self.shapes, self.dtype, self.compute_dtype = stack, shapes, dtype, compute_dtype or dtype
        sizes = [(32, shape.kv_heads, BLOCK_SIZE, shape.key_dim + shape.value_dim) for shape in shapes]
        layers = [torch.full(size, torch.nan, dtype=self.compute_dtype) for size in sizes]
        self.blocks = KVBlocks(layers, [shape.key_dim for shape in shapes])

    def step(self, ranges, rows=None):
        """`ranges` maps each sequence to its new positions."""
        spans = [(list(range(8 * seq, 8 * seq + 8)), new.start, new.stop) for seq, new in ranges.items()]
        width, positions = self.shapes[0].width, list(itertools.chain(*ranges.values()))
        inputs = [randn(128, width, dtype=self.dtype, seed=100 + seq)[new] for seq, new in ranges.items()]
        ropes = [rope_at(positions, shape.rotary_dim) if shape.rotary_dim else None for shape in self.shapes]
        rows = None if rows is None else torch.tensor(rows, dtype=torch.int32)
        return self.stack(
            torch.cat(inputs).to(self.compute_dtype), self.blocks, make_batch(spans, BLOCK_SIZE), ropes, rows
        )

    def run(self):
        """Steps that want no rows, some rows and all rows."""
        return torch.cat(
            [
                self.step({0: range(9)}, []),
                self.step({0: range(9, 40), 1: range(1), 2: range(100)}, [3, *range(30, 60), 131]),
                self.step({2: range(100, 101), 0: range(40, 41), 3: range(3)}, range(5)),
                self.step({2: range(101, 102)}),
            ]
        )
