"""Quantized weights and the int8 cache, on a card and in the emulator alike."""

import dataclasses
import itertools

import pytest
import torch
from torch.nn import functional

from hf_paged.ops.cuda import matmuls
from hf_paged.ops.operands import MLP, SCALE_BYTES, KVBlocks, Linear
from hf_paged.ops.quantized import QuantizedWeight
from hf_paged.ops.reference import ReferenceOps
from tests.ops.kernel_contract import STRIDES, VARIANTS, both_paths, dense_linear, every_dtype
from tests.ops.paged_case import PagedCase, assert_close, dense_attention, make_batch, randn, rope_at

# Bits, the codes' dtype, the size of a group or None for a whole row, whether there are zeros, and the scales' dtype.
SCHEMES = {
    "int8-rows": (8, torch.int8, None, False, torch.float32),
    "uint8-groups-zeros": (8, torch.uint8, 32, True, torch.float16),
    "int4-groups": (4, torch.uint8, 32, False, torch.bfloat16),
    "int4-wide-groups-zeros": (4, torch.uint8, 96, True, torch.float32),
}
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def quantized_linear(scheme, shape, dtype, device):
    """With every code, and products of about unit size."""
    bits, code_dtype, group_size, has_zeros, scale_dtype = SCHEMES[scheme]
    generator, (*outputs, inputs) = torch.Generator().manual_seed(0), shape
    codes = torch.randint(256, (*outputs, inputs * bits // 8), dtype=torch.uint8, generator=generator).view(code_dtype)
    scales = randn(*outputs, inputs // (group_size or inputs), dtype=scale_dtype, scale=2 / 2**bits / inputs**0.5)
    half = 2 ** (bits - 1)
    zeros = torch.randint(-half, half, scales.shape, dtype=torch.int8, generator=generator)
    weight = QuantizedWeight(codes.to(device), scales.to(device), zeros.to(device) if has_zeros else None, bits, dtype)
    return Linear(weight, randn(*outputs, dtype=dtype, seed=2).to(device))


def expected_product(hidden, weight, bias, _=None):
    return dense_linear(hidden, Linear(weight.dequantize(), bias))


def expected_by_expert(hidden, counts, experts):
    weight, bias, _ = experts
    return torch.cat([expected_product(rows, weight[i], bias[i]) for i, rows in enumerate(hidden.split(counts))])


class QuantizedCorners:
    """What differs from card to card."""

    @every_dtype
    @every_scheme
    @pytest.mark.parametrize(("rows", "shape"), [(1, (7, 1248)), (19, (35, 96)), (33, (5, 1056))])
    def test_quantized_linear_and_logits(self, ops, device, dtype, scheme, rows, shape):
        hidden = randn(1, rows, shape[1], dtype=dtype, seed=3).to(device)
        weight, bias, _ = quantized_linear(scheme, shape, dtype, device)
        assert_close(ops.linear(hidden, Linear(weight, bias)), expected_product(hidden, weight, bias), dtype)
        logits = ops.bind_logits(Linear(weight, None))(hidden)
        assert logits.dtype == torch.float32
        assert_close(logits.to(dtype), expected_product(hidden, weight, None), dtype)

    @every_dtype
    @pytest.mark.parametrize("head_dim", [64, 128])
    def test_int8_cache_over_several_tiles(self, ops, device, dtype, head_dim):
        case = Int8Case(ops, device, dtype, heads=3, kv_heads=1, head_dim=head_dim)
        case.fill("a", 270)
        case.step(a=7, b=2, c=1)
        case.run(case.grow("a", 1), case.grow(None, 1), case.grow("b", 1))


class QuantizedContract(QuantizedCorners):
    @every_dtype
    @every_scheme
    @pytest.mark.parametrize("rows", [32, 96], ids=["few", "many"])
    def test_quantized_weights_round_as_in_torch(self, ops, device, dtype, scheme, rows):
        weight = quantized_linear(scheme, (9, 96), dtype, device).weight
        picks = torch.eye(96, dtype=dtype, device=device).split(rows)
        assert torch.equal(torch.cat([ops.linear(pick, Linear(weight, None)) for pick in picks]), weight.dequantize().T)

    @every_scheme
    @pytest.mark.parametrize("rows", [2, 33])
    def test_slices_of_quantized_weights(self, ops, device, scheme, rows):
        weight, bias, _ = quantized_linear(scheme, (40, 96), torch.float16, device)
        hidden = randn(rows, 96, dtype=torch.float16).to(device)
        shifted = dataclasses.replace(weight, codes=STRIDES["misaligned"](weight.codes))
        padded = dataclasses.replace(
            weight, codes=STRIDES["sliced"](weight.codes), scales=STRIDES["sliced"](weight.scales)
        )
        for linear in (weight[3:24], bias[3:24]), (weight[1::3], None), (shifted, bias), (padded, bias):
            assert_close(ops.linear(hidden, Linear(*linear)), expected_product(hidden, *linear), torch.float16)

    @pytest.mark.parametrize("strides", STRIDES)
    def test_quantized_linear_on_strided_rows(self, ops, device, strides):
        hidden = STRIDES[strides](randn(3, 96, dtype=torch.bfloat16).to(device))
        linear = quantized_linear("int4-groups", (8, 96), torch.bfloat16, device)
        assert_close(ops.linear(hidden, linear), expected_product(hidden, *linear), torch.bfloat16)

    @pytest.mark.parametrize("has_bias", [False, True])
    def test_many_rows_expand_the_weights_in_parts(self, ops, device, monkeypatch, has_bias):
        monkeypatch.setattr(matmuls, "_MAX_EXPANDED_WEIGHTS", 64 * 96)
        hidden = randn(33, 96).to(device)
        weight, bias, _ = quantized_linear("uint8-groups-zeros", (150, 96), torch.float32, device)
        linear = Linear(weight, bias if has_bias else None)
        assert_close(ops.linear(hidden, linear), expected_product(hidden, *linear), torch.float32)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
    def test_a_quantized_row_does_not_depend_on_its_neighbours(self, ops, device, dtype):
        hidden, linear = (
            randn(20, 288, dtype=dtype).to(device),
            quantized_linear("int4-groups", (16, 288), dtype, device),
        )
        hidden[::2] = torch.nan
        assert torch.equal(ops.logits(hidden, linear)[1::8], torch.stack([ops.logits(x, linear) for x in hidden[1::8]]))

    def test_a_bound_quantized_mlp(self, ops, device):
        up = quantized_linear("int8-rows", (32, 96), torch.float32, device)
        down = quantized_linear("int4-groups", (96, 32), torch.float32, device)
        for shape in (96,), (2, 1, 96), (0, 96):
            hidden = randn(*shape).to(device)
            expected = expected_product(expected_product(hidden, *up).relu(), *down)
            assert_close(ops.bind_mlp(MLP(None, up, down, "relu"))(hidden), expected, torch.float32)

    def test_quantized_linear_under_autocast_and_with_gradients(self, ops, device):
        hidden, linear = randn(2, 96).to(device), quantized_linear("int8-rows", (8, 96), torch.float32, device)
        with torch.autocast(device.type, torch.bfloat16):
            assert_close(ops.linear(hidden, linear), expected_product(hidden, *linear), torch.bfloat16)
        linear.bias.requires_grad_()
        ops.linear(hidden, linear).sum().backward()
        assert linear.bias.grad.tolist() == [2] * 8

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
    @every_scheme
    @pytest.mark.parametrize("counts", [(0, 1, 0, 0, 2, 0), (3, 0, 18), (70, 2)], ids=["sparse", "tiles", "many"])
    def test_quantized_experts(self, ops, device, dtype, scheme, counts):
        hidden = randn(sum(counts), 96, dtype=dtype).to(device)
        weight, bias, _ = quantized_linear(scheme, (len(counts), 30, 96), dtype, device)
        experts = Linear(weight[:, 9:], bias[:, 9:])  # As the second half of a merged projection is.
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        assert_close(ops.grouped_linear(hidden, starts, experts), expected_by_expert(hidden, counts, experts), dtype)

    def test_a_graph_follows_new_groups_of_quantized_experts(self, ops, device, capture):
        hidden = randn(64, 32, dtype=torch.float16).to(device)
        experts = quantized_linear("int4-groups", (2, 8, 32), torch.float16, device)
        assert ops.max_grouped_rows(experts) == len(hidden)
        starts = torch.tensor([0, 64, 64], dtype=torch.int32, device=device)
        output, replay = capture(lambda: ops.grouped_linear(hidden, starts, experts))
        starts[1] = 5
        hidden.neg_()
        replay()
        assert_close(output, expected_by_expert(hidden, [5, 59], experts), torch.float16)

    @every_dtype
    @pytest.mark.parametrize(("block_size", "key_dim", "value_dim"), [(1, 8, 16), (2, 256, 40), (16, 24, 256)])
    def test_int8_cache_holds_what_the_reference_holds(self, ops, device, dtype, block_size, key_dim, value_dim):
        key, value = (randn(13, 3, dim, dtype=dtype, seed=dim) for dim in (key_dim, value_dim))
        key[0], key[1, 0, 5], value[2, 1, -1], key[3] = 0, torch.nan, -torch.inf, key[3] * 1e4
        value[4], value[5, :, :4] = value[4] * 1e-6, torch.tensor([127, 0.5, 1.5, -2.5])

        def stored(ops, device):
            layer = torch.full(
                (14, 3, block_size, key_dim + value_dim + SCALE_BYTES), -1, dtype=torch.int8, device=device
            )
            blocks, table = KVBlocks([layer], [key_dim], dtype), list(range(13, 0, -1))
            batch = make_batch([(table, 0, 13)], block_size, device)
            ops.write_kv(key.to(device), key.to(device), value.to(device), blocks, 0, batch, None)
            ops.copy_blocks(blocks, torch.tensor([[13, 0]], dtype=torch.int32, device=device))
            slots = functional.pad(batch.slots.long(), (0, 1))
            return [part.cpu() for part in (*ops.read_kv(blocks, 0, slots), *ops.read_kv(blocks, 0, slots[:0]))]

        torch.testing.assert_close(stored(ops, device), stored(ReferenceOps(), "cpu"), atol=0, rtol=0, equal_nan=True)

    @both_paths
    @pytest.mark.parametrize("variant", ["window-5", "chunk-80", "all"])
    def test_int8_cache_with_attention_variants(self, ops, device, dtype, head_dim, variant):
        case = Int8Case(ops, device, dtype, head_dim=head_dim, **VARIANTS[variant])
        case.fill("c", 93)
        case.step(b=3, c=11)
        case.step(a=1, b=1, c=1)

    @pytest.mark.parametrize(
        "shape",
        [
            {"head_dim": 64, "block_size": 1, "kv_heads": 1},
            {"head_dim": 64, "block_size": 2, "rotary_dim": 6},
            {"head_dim": 24, "block_size": 1, "value_dim": 16, "heads": 3, "kv_heads": 3},
            {"head_dim": 256, "block_size": 256, "rotary_dim": 250},
            {"head_dim": 192, "value_dim": 128, "rope": False},
        ],
        ids=lambda shape: "-".join(map(str, shape.values())),
    )
    def test_int8_cache_of_other_shapes(self, ops, device, shape):
        case = Int8Case(ops, device, torch.bfloat16, **shape)
        case.step(a=9, b=1)
        case.step(a=1, b=1)


class Int8Case(PagedCase):
    """Checks what the cache holds against the exact keys, and attention against what the cache holds."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        shapes = [(*layer.shape[:3], layer.shape[3] + SCALE_BYTES) for layer in self.blocks.layers]
        layers = [torch.full(shape, -1, dtype=torch.int8, device=self.device) for shape in shapes]  # Scales of NaN.
        self.blocks = KVBlocks(layers, self.blocks.key_dims, self.dtype)

    def grow(self, name, count):
        return name, *super().grow(name, count)

    def run(self, *grown):
        names, spans, positions, fused, queries, _ = zip(*grown, strict=True)
        batch = make_batch(spans, self.block_size, self.device)
        rope = rope_at(list(itertools.chain(*positions)), self.rotary_dim, self.device) if self.rope else None
        query = self.ops.write_kv(*self._heads(torch.cat(fused).to(self.device)), self.blocks, self.LAYER, batch, rope)
        assert_close(query, torch.cat(queries), self.dtype)
        output = self.ops.attention(query, self.blocks, self.LAYER, batch, self.params)
        assert_close(output, torch.cat(list(map(self._attention, names, queries))), self.dtype)
        assert (self.blocks.layers[0] == -1).all()

    def _attention(self, name, query):
        if name is None:
            return torch.zeros(*query.shape[:2], self.value_dim, dtype=torch.float64)
        stored = [part.cpu() for part in self.ops.read_kv(self.blocks, self.LAYER, self.slots(name))]
        for part, exact in zip(stored, (self.keys[name].float(), self.values[name].float()), strict=True):
            # Half a step, whose scale is rounded up, and the dtype's roundings of the rotation and of the product.
            share = 1.01 / 254 + 2 * torch.finfo(self.dtype).eps
            assert ((part - exact).abs() <= share * exact.abs().amax(-1, keepdim=True)).all()
        return dense_attention(query, *stored, self.params)
