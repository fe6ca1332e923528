"""The native loop over layers, against the same layers run one operation at a time by the reference backend."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from hf_paged.ops.cpu import CpuOps
from hf_paged.ops.cpu.layer_stack import CpuLayerStack
from hf_paged.ops.operands import AttentionParams, KVBlocks, Linear, Norm
from hf_paged.ops.reference import ReferenceOps
from tests.ops.described_layers import (
    BLOCK_SIZE,
    FAMILIES,
    LLAMA,
    MIXTURES,
    OPT,
    Model,
    Shape,
    in_float32,
    random_layers,
)
from tests.ops.kernel_contract import every_dtype
from tests.ops.paged_case import assert_close, make_batch, randn, rope_at


def native_model(ops, shapes, dtype):
    stack = ops.layer_stack(random_layers(shapes, dtype))
    assert isinstance(stack, CpuLayerStack)
    return Model(stack, shapes, dtype)


def exact_output(layers, shapes, dtype=torch.float32):
    return Model(ReferenceOps().layer_stack(in_float32(layers)), shapes, dtype, torch.float32).run()


@every_dtype
@pytest.mark.parametrize("family", FAMILIES | MIXTURES)
def test_is_as_accurate_as_torch(ops, family, dtype):
    shapes = (FAMILIES | MIXTURES)[family]
    layers = random_layers(shapes, dtype)
    exact, output = exact_output(layers, shapes, dtype), native_model(ops, shapes, dtype).run()
    if dtype == torch.float32:
        assert_close(output, exact, dtype)
        return
    stock = Model(ReferenceOps().layer_stack(layers), shapes, dtype).run()
    # Any rounding can send a token to another expert, so a mixture is judged by its typical row.
    overall = torch.median if family in MIXTURES else torch.norm
    assert output.dtype == dtype
    assert overall((output - exact).norm(dim=1)) <= overall((stock - exact).norm(dim=1))


@every_dtype
@pytest.mark.parametrize(
    "shapes",
    # The first is wide enough to be read in stripes, with some left over.
    [[Shape(mlp_width=668)] * 2, FAMILIES["gemma"], FAMILIES["gpt2"], MIXTURES["mixtral"], MIXTURES["transposed"]],
    ids=["llama", "gemma", "gpt2", "mixtral", "transposed-experts"],
)
def test_a_row_does_not_depend_on_the_batch_the_chunks_or_the_threads(ops, set_threads, shapes, dtype):
    set_threads(7)
    together = native_model(ops, shapes, dtype).step({1: range(33), 0: range(70)}, range(33, 103))
    set_threads(1)
    alone = native_model(ops, shapes, dtype)
    chunks = [range(start, stop) for start, stop in itertools.pairwise([0, 1, 50, 52, 55, 66, 67, 68, 69, 70])]
    assert torch.equal(torch.cat([alone.step({0: chunk}) for chunk in chunks]), together)


def test_a_stack_may_be_any_of_a_model_s_layers():
    shapes = FAMILIES["unlike"]
    layers = random_layers(shapes, torch.float32)
    first, rest = CpuOps().layer_stack(layers[:1]), CpuOps().layer_stack(layers[1:])

    def both(hidden, blocks, batch, ropes, rows):
        return rest(first(hidden, blocks, batch, ropes[:1], None), blocks, batch, ropes[1:], rows)

    assert torch.equal(Model(both, shapes, torch.float32).run(), native_model(CpuOps(), shapes, torch.float32).run())


def test_shares_its_cache_layout_with_the_single_kernels(ops):
    shape, dtype = replace(OPT, norms=("after_sum",)), torch.bfloat16
    layer = random_layers([shape], dtype)[0]
    model = native_model(ops, [shape], dtype)
    model.step({0: range(19)}, [])
    hidden = randn(128, shape.width, dtype=dtype, seed=100)[:19]
    heads = (ops.linear(hidden, part).unflatten(1, (-1, 16)) for part in layer.attention.projections)
    blocks = KVBlocks([torch.full_like(model.blocks.layers[0], torch.nan)], [16])
    ops.write_kv(*heads, blocks, 0, make_batch([([0, 1], 0, 19)], BLOCK_SIZE), None)
    torch.testing.assert_close(blocks.layers[0], model.blocks.layers[0], atol=0, rtol=0, equal_nan=True)


def test_reads_the_weights_where_they_lie_and_keeps_them_alive():
    layers = random_layers(LLAMA, torch.float32)
    model = Model(CpuOps().layer_stack(layers), LLAMA, torch.float32)
    layers[1].mlp.up.weight.mul_(2)
    expected = exact_output(layers, LLAMA)
    layers[0].mlp.up.weight.data = layers[0].attention.output.weight.data = torch.empty(0)
    del layers
    gc.collect()
    _reuse_freed_memory = [torch.full((200, 96), torch.nan) for _ in range(20)]
    assert_close(model.run(), expected, torch.float32)


def test_threads_may_share_a_stack():
    first = native_model(CpuOps(), LLAMA, torch.float32)
    models = [Model(first.stack, LLAMA, torch.float32) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(Model.run, models))
    expected = first.run()
    assert all(torch.equal(output, expected) for output in outputs)


def with_attention(layer, **fields):
    return layer._replace(attention=layer.attention._replace(**fields))


def with_mlp(layer, **fields):
    return layer._replace(mlp=layer.mlp._replace(**fields))


UNREADABLE = {
    "spaced": lambda layer: with_mlp(layer, down=Linear(randn(96, 400, scale=0.1)[:, ::2], None)),
    "mixed layouts": lambda layer: with_mlp(layer, up=Linear(randn(96, 200, scale=0.1).T, None)),
    "other dtype": lambda layer: with_attention(layer, key_norm=Norm(randn(16).bfloat16(), None, 1e-5, False)),
    "many projections": lambda layer: with_attention(
        layer, projections=tuple(Linear(part, None) for part in randn(160, 96, scale=0.1).chunk(4))
    ),
    "all_reduce": lambda layer: layer._replace(all_reduce=lambda result: result * 2),
}


@pytest.mark.parametrize("change", UNREADABLE)
def test_what_it_cannot_read_runs_op_by_op(change):
    first, second = random_layers(LLAMA, torch.float32)
    layers = [first, UNREADABLE[change](second)]
    output = Model(CpuOps().layer_stack(layers), LLAMA, torch.float32).run()
    assert_close(output, exact_output(layers, LLAMA), torch.float32)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: with_mlp(layer, down=Linear(randn(96, 199), None)),
        lambda layer: with_mlp(layer, down=Linear(randn(95, 200), None)),
        lambda layer: with_mlp(layer, gate=Linear(randn(100, 96), None)),
        lambda layer: with_mlp(layer, up=Linear(torch.empty(200, 96, device="meta"), None)),
        lambda layer: with_attention(layer, output=Linear(randn(96, 96), randn(95))),
        lambda layer: with_attention(layer, output=Linear(randn(96, 96).bfloat16(), None)),
    ],
    ids=["short down", "narrow down", "short gate", "offloaded", "short bias", "other dtype"],
)
def test_weights_that_disagree_never_reach_the_kernels(change):
    first, second = random_layers(LLAMA, torch.float32)
    assert not isinstance(CpuOps().layer_stack([first, change(second)]), CpuLayerStack)


def test_large_steps_run_op_by_op_on_amx(monkeypatch):
    monkeypatch.delenv("HF_PAGED_CPU_ISA", raising=False)
    plain = CpuOps(CpuOps().isa)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    for count in (63, 64):
        with_amx, without = (
            native_model(ops, LLAMA, torch.bfloat16).step({0: range(count)}) for ops in (CpuOps(), plain)
        )
        assert torch.equal(with_amx, without) == (count < 64)


@pytest.mark.parametrize("rows", [[3], [-1], [1, 1], [2, 0]])
def test_refuses_bad_rows(rows):
    model = native_model(CpuOps(), LLAMA, torch.float32)
    with pytest.raises(ValueError, match="rows must ascend"):
        model.step({0: range(3)}, rows)
    assert all(layer.isnan().all() for layer in model.blocks.layers)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layers: [layers[0], layers[1].half()], "must be torch.float32"),
        (lambda layers: [layers[0], layers[1][:, :1].contiguous()], "does not fit layer 1"),
        (lambda layers: [layers[0], layers[1][..., :24].contiguous()], "does not fit layer 1"),
        (lambda layers: [layers[0], layers[1][:, :, :8].contiguous()], "is for blocks of 16, not 8"),
        (lambda layers: [layers[0], layers[1][:8]], "block 8 is outside"),
    ],
)
def test_refuses_a_cache_that_does_not_fit(change, message):
    model = native_model(CpuOps(), LLAMA, torch.float32)
    model.step({0: range(3)})
    model.blocks = KVBlocks(change(model.blocks.layers), model.blocks.key_dims)
    with pytest.raises(ValueError, match=message):
        model.step({1: range(3)}, [2])


@pytest.mark.parametrize(
    ("params", "ropes", "message"),
    [
        (AttentionParams(1.0, sinks=randn(5)), [None], "sinks must have shape"),
        (AttentionParams(1.0, window=-1), [None], "window must be at least 0"),
        (AttentionParams(1.0), [rope_at([0, 1], 18)], "at most 8 angles"),
        (AttentionParams(1.0), [rope_at([0], 16)], "rope.cos must have shape"),
        (AttentionParams(1.0), [None, None], "zip"),
    ],
)
def test_refuses_bad_params_and_ropes(params, ropes, message):
    stack = CpuOps().layer_stack([with_attention(random_layers(LLAMA, torch.float32)[0], params=params)])
    with pytest.raises(ValueError, match=message):
        stack(
            randn(2, 96), Model(stack, LLAMA, torch.float32).blocks, make_batch([([0], 0, 2)], BLOCK_SIZE), ropes, None
        )
