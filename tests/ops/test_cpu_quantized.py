"""Quantized weights on each build of the CPU kernels, against products in float64."""

import itertools
from dataclasses import replace

import pytest
import torch

from hf_paged.ops.cpu.layer_stack import CpuLayerStack
from hf_paged.ops.operands import MLP, Linear, LowRank
from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.ops.reference import ReferenceOps
from tests.ops.described_layers import Model, Shape, map_linears, random_layers
from tests.ops.kernel_contract import every_dtype
from tests.ops.paged_case import assert_close, randn
from tests.ops.quantized_weights import SCHEMES, random_weight

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
WHOLE = Shape(width=64, heads=4, kv_heads=2, key_dim=32, value_dim=32, mlp_width=192)


def on_the_grid(num_rows, width, dtype=torch.float32):
    """Rows that rounding leaves as they are: each group is integers up to 127, times a power of two."""
    generator = torch.Generator().manual_seed(1)
    groups = torch.randint(-63, 64, (num_rows, width // 32, 32), generator=generator)
    groups[..., 6], groups[..., 7] = 127, -5
    return (groups * 2.0 ** torch.randint(-9, -4, (*groups.shape[:2], 1), generator=generator)).flatten(1).to(dtype)


def exact(hidden, weight, bias=None):
    product = hidden.double() @ weight.dequantize(torch.float64).mT
    return product if bias is None else product + bias


def test_the_codes_mean_what_checkpoints_mean_by_them():
    codes, scales, zeros = torch.tensor([[0x0F, 0x98]], dtype=torch.uint8), torch.tensor([[2.0, -1.0]]), None
    assert QuantizedWeight(codes, scales, zeros, 4).dequantize().tolist() == [[14, -16, 0, -1]]
    assert QuantizedWeight(codes, scales, zeros, 8).dequantize().tolist() == [[-226, -24]]
    zeros = torch.tensor([[5, -4]], dtype=torch.int8)
    assert QuantizedWeight(codes.view(torch.int8), scales, zeros, 8).dequantize().tolist() == [[20, 100]]


@every_scheme
@every_dtype
def test_products_of_rounded_rows_are_exact(ops, scheme, dtype):
    for num_rows, out_features, width in ((1, 96, 576), (5, 7, 64), (100, 83, 1088), (2, 1100, 128)):
        hidden, bias = on_the_grid(num_rows, width, dtype), randn(out_features, dtype=dtype)
        linear = Linear(random_weight((out_features, width), scheme, dtype), bias)
        expected = exact(hidden, *linear[:2])
        assert_close(ops.logits(hidden, linear), expected, torch.float32)
        assert_close(ops.bind_logits(linear)(hidden), expected, torch.float32)
        assert_close(ops.linear(hidden, linear), expected, dtype)
        assert torch.equal(ops.bind_linear(linear)(hidden), ops.linear(hidden, linear))


@every_scheme
def test_takes_slices_and_scales_of_another_dtype(ops, scheme):
    hidden, weight = on_the_grid(3, 320), random_weight((200, 320), scheme, scale_dtype=torch.float16)
    for part in (weight[13:90], weight[1::3]):
        assert_close(ops.linear(hidden, Linear(part, None)), exact(hidden, part), torch.float32)


@pytest.mark.parametrize(("bits", "code"), [(8, 255), (8, 0), (4, 255), (4, 0)])
@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows(ops, bits, code, sign):
    weight = QuantizedWeight(torch.full((32, 8 * bits), code, dtype=torch.uint8), torch.ones(32, 1), None, bits)
    hidden = torch.full((1, 64), float(sign))
    # Equal neighbours are each 63.5 steps, and round to 64.
    torch.testing.assert_close(
        ops.linear(hidden, Linear(weight, None)).double(), exact(hidden, weight), rtol=1 / 126, atol=0
    )


@every_scheme
def test_an_outlier_costs_only_its_own_group_accuracy(ops, scheme):
    hidden, weight = randn(9, 1024), random_weight((64, 1024), scheme)
    usual = (ops.linear(hidden, Linear(weight, None)) - exact(hidden, weight)).norm() / exact(hidden, weight).norm()
    assert 0 < usual < 0.01
    hidden[:, 5] = 100
    error = (ops.linear(hidden, Linear(weight, None)) - exact(hidden, weight)).std()
    assert error < 0.1  # With one scale for the row it is 0.25.


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_itself_alone(ops, poison):
    hidden, linear = randn(3, 64), Linear(random_weight((40, 64), "w4-groups"), None)
    hidden[1, 33], hidden[2] = poison, 0
    output = ops.linear(hidden, linear)
    assert torch.equal(output[0], ops.linear(hidden[:1], linear)[0])
    assert output[1].isnan().all()
    assert not output[2].any()


@every_scheme
def test_each_expert_multiplies_its_own_rows(ops, scheme):
    starts, hidden = [0, 3, 3, 4, 110], on_the_grid(110, 128)
    weight, bias = random_weight((4, 100, 128), scheme)[:, 20:], randn(4, 80)
    expected = [exact(hidden[a:b], weight[e], bias[e]) for e, (a, b) in enumerate(itertools.pairwise(starts))]
    output = ops.grouped_linear(hidden, torch.tensor(starts, dtype=torch.int32), Linear(weight, bias))
    assert_close(output, torch.cat(expected), torch.float32)


@pytest.mark.parametrize("schemes", [("w4-groups",) * 3, ("w8-groups", "w8-signed-rows", None), (None, None, "w4-rows"),
                                     ("w4-rows", "w8-groups", "w4-rows")])  # fmt: skip
def test_an_mlp_is_its_three_products(ops, schemes):
    shapes = (192, 64), (192, 64), (64, 192)
    gate, up, down = (
        Linear(random_weight(shape, scheme, seed=seed) if scheme else randn(*shape, seed=seed, scale=0.1), None)
        for seed, (shape, scheme) in enumerate(zip(shapes, schemes, strict=True))
    )
    hidden = randn(7, 64)
    expected = ops.linear(ops.activate(ops.linear(hidden, gate), "silu", ops.linear(hidden, up)), down)
    assert torch.equal(ops.bind_mlp(MLP(gate, up, down, "silu"))(hidden), expected)


def test_groups_that_the_kernels_cannot_take_go_to_torch(ops):
    weight = replace(random_weight((8, 64), "w4-groups"), scales=randn(8, 4, scale=0.02))
    assert_close(ops.linear(randn(2, 64), Linear(weight, None)), exact(randn(2, 64), weight), torch.float32)


def quantized_layers(shapes, scheme, dtype=torch.float32):
    """Routers, and linears of another width than the scheme's groups, keep their floats."""
    seeds = itertools.count()

    def quantize(linear):
        shape = linear.weight.shape
        if shape[-1] % 64 or shape[-2] < 16:
            return linear
        return linear._replace(weight=random_weight(shape, scheme, dtype, seed=next(seeds)))

    return map_linears(quantize, random_layers(shapes, dtype))


def native_model(ops, layers, shapes, dtype=torch.float32):
    stack = ops.layer_stack(layers)
    assert isinstance(stack, CpuLayerStack)
    return Model(stack, shapes, dtype)


STACKS = {
    "llama": [WHOLE] * 2,
    "heads-of-16": [replace(WHOLE, key_dim=16, value_dim=16, biased=True, merged=True, gated=False)] * 2,
    "some-floats": [replace(WHOLE, mlp_width=200), replace(WHOLE, value_dim=24, norms=("before", "after"))],
    "experts": [replace(WHOLE, num_experts=4, top_k=4, mlp_width=64, biased=True), WHOLE],
}


@pytest.mark.parametrize("scheme", ["w8-signed-rows", "w4-groups-zeros"])
@pytest.mark.parametrize("family", STACKS)
def test_a_stack_is_near_one_that_does_not_round_its_activations(ops, family, scheme):
    shapes = STACKS[family]
    layers = quantized_layers(shapes, scheme)
    expected = Model(ReferenceOps().layer_stack(layers), shapes, torch.float32).run()
    errors = (native_model(ops, layers, shapes).run() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.04  # Eight roundings, of under 0.01 each.
    assert errors.max() < 0.15


def test_adapters_read_the_activations_unrounded(ops):
    def with_adapter(linear):
        """The quantized weights are all zero, so the adapter alone gives the product."""
        weight = replace(linear.weight, scales=linear.weight.scales * 0)
        a, b = randn(8, weight.shape[1], scale=0.1), randn(len(weight), 8, scale=0.3)
        return Linear(weight, None, {None: (LowRank(Linear(a, None), Linear(b, None), 1.0),)})

    shapes = STACKS["llama"]
    layers = map_linears(with_adapter, quantized_layers(shapes, "w4-groups"))
    expected = Model(ReferenceOps().layer_stack(layers), shapes, torch.float32).run()
    assert_close(native_model(ops, layers, shapes).run(), expected, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "w4-groups"), ("heads-of-16", "w8-groups"), ("experts", "w4-rows")]
)
def test_a_row_does_not_depend_on_the_batch_the_chunks_or_the_threads(ops, set_threads, family, scheme, dtype):
    shapes = STACKS[family]
    layers = quantized_layers(shapes, scheme, dtype)
    set_threads(7)
    together = native_model(ops, layers, shapes, dtype).step({1: range(33), 0: range(70)}, range(33, 103))
    set_threads(1)
    alone = native_model(ops, layers, shapes, dtype)
    chunks = [range(start, stop) for start, stop in itertools.pairwise([0, 1, 50, 52, 69, 70])]
    assert torch.equal(torch.cat([alone.step({0: chunk}) for chunk in chunks]), together)
