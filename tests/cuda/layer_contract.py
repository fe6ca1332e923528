"""The kernels that join a layer's operations, on a card and in the emulator alike."""

from functools import partial

import pytest
import torch

from hf_paged.ops.operands import Linear
from hf_paged.ops.reference import ReferenceOps
from tests.ops.described_layers import FAMILIES, Model, in_float32, moved, random_layers
from tests.ops.kernel_contract import ACTIVATIONS, WEIGHT_LAYOUTS, dense_linear, dense_norm, random_linear, random_norm
from tests.ops.paged_case import PagedCase, assert_close, make_batch, randn, rope_at, rotated

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def sliced_linear(out_features, in_features, dtype, device, seed):
    """With NaN all around its weight, and a bias for every other seed."""
    weight, bias, _ = random_linear(out_features, in_features, dtype, seed % 2, device, 10 * seed)
    return Linear(WEIGHT_LAYOUTS["sliced"](weight), bias)


class FewRowsCorners:
    @sixteen_bits
    @pytest.mark.parametrize(("rows", "in_features"), [(1, 2184), (8, 8), (9, 1064), (17, 520), (32, 72), (33, 72)])
    def test_linears_of_one_input(self, ops, device, dtype, rows, in_features):
        hidden = randn(rows, in_features, dtype=dtype).to(device)
        linears = [sliced_linear(size, in_features, dtype, device, seed) for seed, size in enumerate((35, 3, 16))]
        for count in 2, 3:
            for output, linear in zip(ops.linears(hidden, linears[:count]), linears[:count], strict=True):
                assert_close(output, dense_linear(hidden, linear), dtype)
        assert_close(ops.logits(hidden[None], linears[0]).to(dtype), dense_linear(hidden[None], linears[0]), dtype)

    @sixteen_bits
    @pytest.mark.parametrize(("rows", "activation"), list(zip((1, 11, 20, 40), ACTIVATIONS, strict=True)))
    def test_gated_linear(self, ops, device, dtype, rows, activation):
        hidden = randn(rows, 136, dtype=dtype).to(device)
        gate, up = (sliced_linear(27, 136, dtype, device, seed) for seed in (1, 2))
        expected = ACTIVATIONS[activation](dense_linear(hidden, gate)) * dense_linear(hidden, up)
        assert_close(ops.gated_linear(hidden, gate, up, activation), expected, dtype)


class LayerContract(FewRowsCorners):
    @sixteen_bits
    @pytest.mark.parametrize("rows", [3, 40])
    def test_logits_are_not_rounded_to_16_bits(self, ops, device, dtype, rows):
        hidden, head = randn(rows, 64, dtype=dtype).to(device), random_linear(24, 64, dtype, False, device)
        assert_close(ops.logits(hidden, head), dense_linear(hidden, head), torch.float32)

    def test_logits_when_torch_may_sum_in_float16(self, ops, device, request):
        allow = partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
        request.addfinalizer(partial(allow, False))
        allow(True)
        hidden, head = randn(40, 16, dtype=torch.float16), random_linear(24, 16, torch.float16, False, device)
        logits = ops.logits(hidden.to(device), head)
        assert torch.equal(logits, torch.nn.functional.linear(hidden.to(device), head.weight).float())

    @pytest.mark.parametrize(
        ("dtype", "head_dim", "rotary_dim", "centered"),
        [(torch.bfloat16, 128, 128, False), (torch.float32, 200, 6, False), (torch.float16, 32, 0, False),
         (torch.float32, 32, 16, True)],
    )  # fmt: skip
    def test_head_norms_come_before_the_rotation(self, ops, device, dtype, head_dim, rotary_dim, centered):
        case = PagedCase(ops, device, dtype, head_dim=head_dim)
        query, key, value = randn(3, 8, head_dim, dtype=dtype, scale=3).to(device).split(case.head_counts, dim=1)
        query_norm, key_norm = (random_norm(head_dim, dtype, centered, device, seed) for seed in (1, 5))
        key_norm = key_norm._replace(weight=key_norm.weight - 1, weight_offset=1.0, eps=2.0)
        batch, rope = make_batch([([2], 5, 8)], 16, device), rope_at([5, 6, 7], rotary_dim, device)
        result = ops.norm_and_write_kv(query, key, value, case.blocks, case.LAYER, batch, rope, query_norm, key_norm)
        keys, values = ops.read_kv(case.blocks, case.LAYER, batch.slots.long())
        for got, heads, norm in (result, query, query_norm), (keys, key, key_norm):
            normed = dense_norm(heads, norm)
            assert_close(got, rotated(normed, [5, 6, 7], rotary_dim) if rotary_dim else normed, dtype)
        assert torch.equal(values, value)

    @pytest.mark.parametrize("family", FAMILIES)
    def test_layers_are_as_accurate_as_torchs(self, ops, device, family):
        def run(backend, layers, *placement):
            model = Model(backend.layer_stack(layers), shapes, torch.bfloat16, *placement)
            return torch.cat([model.step({0: range(5), 1: range(1)}), model.step({0: range(5, 6)}, [0])]).cpu()

        shapes = FAMILIES[family]
        layers = random_layers(shapes, torch.bfloat16)
        exact, torchs = run(ReferenceOps(), in_float32(layers), torch.float32), run(ReferenceOps(), layers)
        ours = run(ops, moved(layers, device), None, device)
        # Both round at the same places, so their errors are two draws from one distribution.
        assert (ours - exact).norm() <= 1.5 * (torchs - exact).norm()
