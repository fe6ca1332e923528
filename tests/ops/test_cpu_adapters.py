"""LoRA adapters in the native layer stack, against the reference backend on weights that have them merged in."""

import itertools
from functools import partial

import pytest
import torch

from hf_paged.ops.cpu import CpuOps
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import AdapterBatch, Linear, LowRank
from hf_paged.ops.reference import ReferenceOps
from tests.ops.described_layers import FAMILIES, Model, Shape, in_float32, map_linears, random_layers
from tests.ops.kernel_contract import every_dtype
from tests.ops.paged_case import assert_close, randn
from tests.ops.test_cpu_memory import fenced

RANKS = {"one": 1, "odd": 19, "whole": 16}
NAMES = [*RANKS, "absent", None]  # None has two adapters at once.
LENGTHS = [70, 1, 33, 5]


def adapted_layers(shapes, dtype, adapter_dtype):
    seeds = itertools.count(7)

    def matrix(*shape):
        return fenced(randn(*shape, dtype=adapter_dtype, seed=next(seeds), scale=shape[-1] ** -0.5))

    def adapt(linear):
        (height, width), adapters = linear.weight.shape, {}
        for name, rank in RANKS.items():
            b = Linear(matrix(height, rank), matrix(height) if name == "odd" else None)
            adapters[name] = (LowRank(Linear(matrix(rank, width), None), b, 0.4),)
        return linear._replace(adapters=adapters | {None: adapters["one"] + adapters["odd"]})

    return map_linears(adapt, random_layers(shapes, dtype))


def merged(name, linear):
    weight, bias = linear.weight.float(), torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias
    for a, b, scale in in_float32(linear.adapters.get(name, ())):
        weight, bias = weight + scale * b.weight @ a.weight, bias + (0 if b.bias is None else scale * b.bias)
    return Linear(weight, bias.float())


def run(stack, shapes, dtype, names, sequences, rows=None):
    """One step with the whole of these sequences, each of which has the name at its own index."""
    choices = torch.tensor([index for index in sequences for _ in range(LENGTHS[index])], dtype=torch.int32)
    model = Model(partial(stack, adapters=AdapterBatch(names, choices)), shapes, dtype)
    return model.step({index: range(LENGTHS[index]) for index in sequences}, rows)


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "ragged", "opt-350m", "gemma", "gpt2", "neox"])
def test_each_row_gets_its_own_adapter(ops, family, adapter_dtype, monkeypatch):
    shapes, dtype = FAMILIES[family], torch.float32
    layers = adapted_layers(shapes, dtype, adapter_dtype)
    for names in (NAMES[:4], NAMES[:0:-1]):
        stacks = [ReferenceOps().layer_stack(map_linears(partial(merged, name), layers)) for name in names]
        exact = torch.cat([run(stack, shapes, dtype, names, [index]) for index, stack in enumerate(stacks)])
        with monkeypatch.context() as native_only:
            native_only.delattr(Ops, "add_adapters")
            for rows in (None, [0, 69, 70, 103, 108], []):
                output = run(ops.layer_stack(layers), shapes, dtype, names, range(4), rows)
                assert_close(output, exact if rows is None else exact[rows], dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_adapters_on_a_narrow_base_are_as_accurate_as_torch(ops, dtype):
    shapes = FAMILIES["ragged"]
    layers = adapted_layers(shapes, dtype, torch.float32)
    merged_stack = ReferenceOps().layer_stack(in_float32(map_linears(partial(merged, None), layers)))
    exact = Model(merged_stack, shapes, dtype, torch.float32).run()
    ours, stock = (Model(backend.layer_stack(layers), shapes, dtype).run() for backend in (ops, ReferenceOps()))
    assert (ours - exact).norm() <= (stock - exact).norm()


@every_dtype
def test_a_row_does_not_depend_on_the_other_adapters_or_the_threads(ops, set_threads, dtype):
    shapes = [Shape(mlp_width=668)] * 2  # Wide enough to be read in stripes.
    stack, names = ops.layer_stack(adapted_layers(shapes, dtype, torch.float32)), NAMES[:0:-1]
    set_threads(7)
    together = run(stack, shapes, dtype, names, range(4))
    set_threads(1)
    assert torch.equal(torch.cat([run(stack, shapes, dtype, names, [index]) for index in range(4)]), together)
    stepwise = Model(stack, shapes, dtype)
    assert torch.equal(torch.cat([stepwise.step({0: range(at, at + 1)}) for at in range(3)]), together[:3])


def test_an_adapter_that_the_kernels_cannot_read_goes_to_torch():
    shapes, dtype = FAMILIES["llama"], torch.float32
    layers = adapted_layers(shapes, dtype, torch.float64)
    exact = Model(ReferenceOps().layer_stack(map_linears(partial(merged, None), layers)), shapes, dtype).run()
    assert_close(Model(CpuOps().layer_stack(layers), shapes, dtype).run(), exact, dtype)


def test_a_choice_of_no_adapter_in_the_list_is_refused():
    shapes, dtype = FAMILIES["llama"], torch.float32
    stack = CpuOps().layer_stack(adapted_layers(shapes, dtype, dtype))
    with pytest.raises(ValueError, match="adapter 2 is not one of 2"):
        run(stack, shapes, dtype, NAMES[:2], [0, 2])
