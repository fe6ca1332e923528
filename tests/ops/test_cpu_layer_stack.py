"""The native loop over layers, against the same layers composed from the reference backend."""

import dataclasses
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_paged.ops.cpu import CpuOps
from hf_paged.ops.interface import KVBlocks, LayerWeights, Linear, Norm
from hf_paged.ops.reference import ReferenceOps
from tests.ops.kernel_contract import every_dtype, random_linear, random_norm
from tests.ops.paged_case import assert_close, make_batch, randn, rope_at

BLOCK_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int = 96
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 16
    mlp_width: int = 200
    llama: bool = True
    norm_first: bool = True


SHAPES = {
    "llama": Shape(),
    "ragged": Shape(width=37, heads=3, kv_heads=1, head_dim=24, mlp_width=51),
    "opt": Shape(kv_heads=6, llama=False),
    "opt-350m": Shape(kv_heads=6, llama=False, norm_first=False),
}


def random_layers(shape, dtype, count=2):
    seeds = itertools.count(step=3)

    def linear(out_features, in_features):
        return random_linear(out_features, in_features, dtype, not shape.llama, seed=next(seeds))

    def layer():
        width, queries, keys = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        first, second = (random_norm(width, dtype, not shape.llama, seed=next(seeds)) for _ in range(2))
        attention = linear(queries, width), linear(keys, width), linear(keys, width), linear(width, queries)
        gate = linear(shape.mlp_width, width) if shape.llama else None
        mlp = gate, linear(shape.mlp_width, width), linear(width, shape.mlp_width)
        return LayerWeights(first, *attention, second, *mlp, shape.head_dim**-0.5, shape.norm_first)

    return [layer() for _ in range(count)]


def composed(layers, head_dim, dtype):
    """The layers as a `LayerStack` of plain torch, computing in `dtype`."""
    ops = ReferenceOps()

    def cast(module):
        return type(module)(*(part.to(dtype) if torch.is_tensor(part) else part for part in module))

    def with_residual(layer, norm, hidden, branch):
        if layer.norm_first:
            return hidden + branch(ops.norm(hidden, cast(norm)))
        return ops.norm(hidden + branch(hidden), cast(norm))

    def run_layer(index, layer, hidden, blocks, batch, rope):
        def attend(x):
            parts = layer.query, layer.key, layer.value
            heads = (ops.linear(x, cast(part)).unflatten(1, (-1, head_dim)) for part in parts)
            query = ops.write_kv(*heads, blocks, index, batch, rope)
            return ops.linear(ops.attention(query, blocks, index, batch, layer.scale).flatten(1), cast(layer.output))

        def mlp(x):
            up = ops.linear(x, cast(layer.up))
            activated = ops.silu_mul(ops.linear(x, cast(layer.gate)), up) if layer.gate else up.relu()
            return ops.linear(activated, cast(layer.down))

        return with_residual(layer, layer.mlp_norm, with_residual(layer, layer.attention_norm, hidden, attend), mlp)

    def run(hidden, blocks, batch, rope, rows):
        hidden = hidden.to(dtype)
        for index, layer in enumerate(layers):
            hidden = run_layer(index, layer, hidden, blocks, batch, rope)
        return hidden[rows]

    return run


class Model:
    """A stack with its own cache. Sequence `s` has the blocks from `8 * s`, and the same inputs in every model."""

    def __init__(self, stack, shape, dtype, cache_dtype=None):
        self.stack, self.shape, self.dtype = stack, shape, dtype
        size = (32, 2, shape.kv_heads, BLOCK_SIZE, shape.head_dim)
        self.blocks = KVBlocks([torch.full(size, torch.nan, dtype=cache_dtype or dtype) for _ in range(2)])

    def step(self, ranges, rows):
        """`ranges` maps each sequence to its new positions."""
        spans = [(list(range(8 * seq, 8 * seq + 8)), new.start, new.stop) for seq, new in ranges.items()]
        inputs = [randn(128, self.shape.width, dtype=self.dtype, seed=100 + seq)[new] for seq, new in ranges.items()]
        rope = rope_at(list(itertools.chain(*ranges.values())), self.shape.head_dim) if self.shape.llama else None
        batch = make_batch(spans, BLOCK_SIZE)
        return self.stack(torch.cat(inputs), self.blocks, batch, rope, torch.tensor(rows, dtype=torch.int32))

    def run(self):
        """Steps that want no rows, some rows and all rows."""
        return torch.cat(
            [
                self.step({0: range(9)}, []),
                self.step({0: range(9, 40), 1: range(1), 2: range(100)}, [3, *range(30, 60), 131]),
                self.step({2: range(100, 101), 0: range(40, 41), 3: range(3)}, range(5)),
            ]
        )


def native_model(ops, shape, dtype):
    return Model(ops.layer_stack(random_layers(shape, dtype), shape.head_dim), shape, dtype)


@every_dtype
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_is_as_accurate_as_torch(ops, shape, dtype):
    layers = random_layers(shape, dtype)
    exact = Model(composed(layers, shape.head_dim, torch.float32), shape, dtype, torch.float32).run()
    output = native_model(ops, shape, dtype).run()
    if dtype == torch.float32:
        assert_close(output, exact, dtype)
    else:
        stock = Model(composed(layers, shape.head_dim, dtype), shape, dtype).run()
        assert output.dtype == dtype
        assert (output - exact).norm() <= (stock - exact).norm()


@every_dtype
def test_a_row_does_not_depend_on_the_batch_the_chunks_or_the_threads(ops, set_threads, dtype):
    shape = Shape(mlp_width=668)  # Wide enough to be read in stripes, with some left over.
    set_threads(7)
    together = native_model(ops, shape, dtype).step({1: range(33), 0: range(70)}, range(33, 103))
    set_threads(1)
    alone = native_model(ops, shape, dtype)
    chunks = [range(start, stop) for start, stop in itertools.pairwise([0, 1, 50, 52, 55, 66, 67, 68, 69, 70])]
    assert torch.equal(torch.cat([alone.step({0: chunk}, range(len(chunk))) for chunk in chunks]), together)


def test_shares_its_cache_layout_with_the_single_kernels(ops):
    shape, dtype = Shape(llama=False, norm_first=False), torch.bfloat16
    layer = random_layers(shape, dtype)[0]
    model = native_model(ops, shape, dtype)
    model.step({0: range(19)}, [])
    hidden = randn(128, shape.width, dtype=dtype, seed=100)[:19]
    heads = (ops.linear(hidden, part).unflatten(1, (-1, 16)) for part in (layer.query, layer.key, layer.value))
    blocks = KVBlocks([torch.full_like(model.blocks.layers[0], torch.nan)])
    ops.write_kv(*heads, blocks, 0, make_batch([([0, 1], 0, 19)], BLOCK_SIZE), None)
    torch.testing.assert_close(blocks.layers[0], model.blocks.layers[0], atol=0, rtol=0, equal_nan=True)


def test_reads_the_weights_where_they_lie_and_keeps_them_alive():
    ops, shape = CpuOps(), Shape()
    layers = random_layers(shape, torch.float32)
    model = Model(ops.layer_stack(layers, shape.head_dim), shape, torch.float32)
    layers[1].up.weight.mul_(2)
    expected = Model(composed(layers, shape.head_dim, torch.float32), shape, torch.float32).run()
    layers[0].up.weight.data = torch.empty(0)
    del layers
    gc.collect()
    _reuse_freed_memory = [torch.full((shape.mlp_width, shape.width), torch.nan) for _ in range(20)]
    assert_close(model.run(), expected, torch.float32)


def test_threads_may_share_a_stack():
    shape = Shape()
    first = native_model(CpuOps(), shape, torch.float32)
    models = [Model(first.stack, shape, torch.float32) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(Model.run, models))
    expected = first.run()
    assert all(torch.equal(output, expected) for output in outputs)


@pytest.mark.parametrize(
    "change",
    [
        {"up": Linear(randn(96, 200).T, None)},
        {"down": Linear(randn(96, 200, dtype=torch.bfloat16), None)},
        {"key": Linear(randn(16, 96), None)},
        {"output": Linear(randn(96, 96), randn(95))},
        {"value": Linear(torch.empty(32, 96, device="meta"), None)},
        {"mlp_norm": Norm(randn(96, dtype=torch.float64), None, 1e-5, False)},
    ],
    ids=["transposed", "other dtype", "other shape", "short bias", "offloaded", "wide norm"],
)
def test_declines_weights_that_it_cannot_read(change):
    first, second = random_layers(Shape(), torch.float32)
    assert CpuOps().layer_stack([first, dataclasses.replace(second, **change)], 16) is None


@pytest.mark.parametrize("head_dim", [4, 24, 64])
def test_declines_a_head_size_that_does_not_fit(head_dim):
    assert CpuOps().layer_stack(random_layers(Shape(), torch.float32), head_dim) is None


@pytest.mark.parametrize("rows", [[3], [-1], [1, 1], [2, 0]])
def test_refuses_bad_rows(rows):
    model = native_model(CpuOps(), Shape(), torch.float32)
    with pytest.raises(ValueError, match="rows must ascend"):
        model.step({0: range(3)}, rows)
    assert all(layer.isnan().all() for layer in model.blocks.layers)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layers: layers[:1], "has 1 layers, not 2"),
        (lambda layers: [layers[0], layers[1][:4]], "must have shape"),
        (lambda layers: [layers[0], layers[1].half()], "must be torch.float32"),
        (lambda layers: [layer[:, :, :1].contiguous() for layer in layers], "must have shape"),
        (lambda layers: [layer[:8] for layer in layers], "block 8 is outside"),
    ],
)
def test_refuses_a_cache_that_does_not_fit(change, message):
    model = native_model(CpuOps(), Shape(), torch.float32)
    model.blocks = KVBlocks(change(model.blocks.layers))
    with pytest.raises(ValueError, match=message):
        model.step({1: range(3)}, [2])
