"""Random layers in the shapes of several families, and a model that runs a stack of them on its own cache."""

import itertools
from dataclasses import dataclass, replace

import torch

from hf_paged.ops.operands import MLP, AttentionParams, Experts, KVBlocks, Layer, Linear, SelfAttention, SublayerNorms
from tests.ops.kernel_contract import WEIGHT_LAYOUTS, random_linear, random_norm
from tests.ops.paged_case import make_batch, randn, rope_at

BLOCK_SIZE = 16


@dataclass(frozen=True)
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


LLAMA = [Shape()] * 2
OPT = Shape(kv_heads=6, rotary_dim=0, gated=False, activation="relu", biased=True)
GEMMA = Shape(activation="gelu_tanh", norms=("before", "after"), head_norms=True, weight_offset=1.0, soft_cap=3.0)
RAGGED = Shape(width=37, heads=3, kv_heads=1, key_dim=24, value_dim=8, rotary_dim=10, mlp_width=51, head_norms=True)
FAMILIES = {
    "llama": LLAMA,
    "ragged": [RAGGED, replace(RAGGED, layout="transposed-sliced", merged=True, biased=True)],
    "opt": [OPT] * 2,
    "opt-350m": [replace(OPT, norms=("after_sum",))] * 2,
    "gemma": [replace(GEMMA, window=21), GEMMA, replace(GEMMA, window=5)],
    "qwen3": [Shape(head_norms=True)] * 2,
    "phi3": [Shape(merged=True, rotary_dim=12)] * 2,
    "granite": [Shape(residual_scale=0.22)] * 2,
    "gpt2": [replace(OPT, activation="gelu_tanh", layout="transposed", merged=True)] * 2,
    "neox": [replace(OPT, activation="gelu", rotary_dim=4, merged=True, interleaved=True, is_parallel=True)] * 2,
    "unlike": [
        Shape(heads=2, kv_heads=1, key_dim=8, value_dim=8, rotary_dim=8, mlp_width=24, layout="sliced", chunk=24),
        Shape(heads=4, kv_heads=4, key_dim=48, value_dim=32, mlp_width=300, merged=True, interleaved=True),
        Shape(rotary_dim=0, sinks_and_alibi=True, norms=()),
    ],
}
MIXTURES = {
    "mixtral": [Shape(num_experts=8, mlp_width=72, merged=True)] * 2,
    "mixed": [Shape(num_experts=37, top_k=5, mlp_width=24, renormalize=False), Shape()],
    "transposed": [
        replace(RAGGED, num_experts=3, layout="transposed", merged=True, biased=True, norms=("before", "after")),
        replace(RAGGED, num_experts=2, top_k=1, gated=False, is_parallel=True, residual_scale=0.5),
    ],
}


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


def moved(description, target):
    """To a device or a dtype."""
    if isinstance(description, tuple | list):
        return getattr(description, "_make", tuple)(moved(part, target) for part in description)
    return description.to(target) if torch.is_tensor(description) else description


def in_float32(description):
    return moved(description, torch.float32)


class Model:
    """A stack with its own cache. Sequence `s` has the blocks from `8 * s`, and the same inputs in every model."""

    def __init__(self, stack, shapes, dtype, compute_dtype=None, device="cpu"):
        self.device = device
        self.stack, self.shapes, self.dtype, self.compute_dtype = stack, shapes, dtype, compute_dtype or dtype
        sizes = [(32, shape.kv_heads, BLOCK_SIZE, shape.key_dim + shape.value_dim) for shape in shapes]
        layers = [torch.full(size, torch.nan, dtype=self.compute_dtype, device=device) for size in sizes]
        self.blocks = KVBlocks(layers, [shape.key_dim for shape in shapes])

    def step(self, ranges, rows=None):
        """`ranges` maps each sequence to its new positions."""
        spans = [(list(range(8 * seq, 8 * seq + 8)), new.start, new.stop) for seq, new in ranges.items()]
        width, positions = self.shapes[0].width, list(itertools.chain(*ranges.values()))
        inputs = [randn(128, width, dtype=self.dtype, seed=100 + seq)[new] for seq, new in ranges.items()]
        ropes = [rope_at(positions, shape.rotary_dim) if shape.rotary_dim else None for shape in self.shapes]
        rows = None if rows is None else torch.tensor(rows, dtype=torch.int32)
        hidden, batch = (
            torch.cat(inputs).to(self.device, self.compute_dtype),
            make_batch(spans, BLOCK_SIZE, self.device),
        )
        return self.stack(hidden, self.blocks, batch, *moved((ropes, rows), self.device))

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
