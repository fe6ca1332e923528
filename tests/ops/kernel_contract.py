"""The cases that every backend must pass. They are small, so that an emulator can run them too."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from hf_paged.ops.operands import DTYPES, MLP, AttentionParams, KVBlocks, Linear, Norm, StateBatch
from tests.ops.paged_case import PagedCase, assert_close, dense_attention, make_batch, randn

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))

STRIDES = {
    "sliced": lambda tensor: torch.cat((tensor, tensor), dim=1)[:, : tensor.shape[1]],
    "transposed": lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1),
    "spaced": lambda tensor: torch.stack((tensor, tensor), dim=-1)[..., 0],
    "misaligned": lambda tensor: functional.pad(tensor.flatten(), (1, 0))[1:].view(tensor.shape),
}

# The ways in which a model may hold a weight of `[..., out_features, in_features]`.
WEIGHT_LAYOUTS = {
    "plain": lambda weight: weight,
    "transposed": lambda weight: weight.mT.contiguous().mT,
    "sliced": lambda weight: functional.pad(weight, (8, 8, 3, 5), value=torch.nan)[..., 3:-5, 8:-8],
    "transposed-sliced": lambda weight: functional.pad(weight.mT, (3, 4), value=torch.nan)[..., 3:-4].mT,
}

ACTIVATIONS = {
    "silu": lambda x: x * torch.sigmoid(x),
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}

# Arguments of `PagedCase`, whose blocks hold 16 tokens.
VARIANTS = {
    "window-1": {"window": 1},
    "window-5": {"window": 5},
    "window-16": {"window": 16},
    "window-70": {"window": 70},
    "chunk-6": {"chunk": 6},
    "chunk-80": {"chunk": 80},
    "window-in-chunk": {"window": 20, "chunk": 48},
    "cap": {"soft_cap": 1.5},
    "sinks": {"sinks": True},
    "alibi": {"alibi": True},
    "all": {"window": 37, "chunk": 100, "soft_cap": 1.5, "sinks": True, "alibi": True},
}
# For contexts that a kernel divides among its threads.
LONG_VARIANTS = {
    "window-40": {"window": 40},
    "window-600": {"window": 600},
    "chunk-700": {"chunk": 700},
    "sinks": {"sinks": True},
    "all": {"window": 777, "soft_cap": 1.5, "sinks": True, "alibi": True},
}
# Backends have their own paths for 16-bit types at the common head sizes.
both_paths = pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.float32, 24), (torch.float16, 64)], ids=["float32", "float16"]
)


def dense_norm(hidden, norm):
    wide = hidden.cpu().double()
    if norm.centered:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = wide / (wide.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    wide = wide if norm.weight is None else wide * (norm.weight.cpu().double() + norm.weight_offset)
    return wide if norm.bias is None else wide + norm.bias.cpu()


def dense_linear(hidden, linear):
    product = hidden.cpu().double() @ linear.weight.cpu().double().T
    return product if linear.bias is None else product + linear.bias.cpu()


def dense_delta_rule(query, key, value, log_decay, beta, state):
    """One head of one sequence. Returns its outputs and its last state."""
    query, key = (x.double() / (x.double().square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    state, outputs = state.double(), []
    for q, k, v, decay, rate in zip(query, key, value.double(), log_decay.double().exp(), beta.double(), strict=True):
        state = decay * (torch.eye(len(k)) - rate * k.outer(k)) @ state + rate * k.outer(v)
        outputs.append(q @ state / math.sqrt(len(q)))
    return torch.stack(outputs), state


def random_norm(width, dtype, centered, device="cpu", seed=0):
    weight = (1 + randn(width, seed=seed + 1, scale=0.2)).to(device, dtype)
    bias = randn(width, dtype=dtype, seed=seed + 2, scale=0.2).to(device) if centered else None
    return Norm(weight, bias, 1e-2, centered)


def random_linear(out_features, in_features, dtype, bias, device="cpu", seed=0):
    weight = randn(out_features, in_features, dtype=dtype, seed=seed + 1, scale=in_features**-0.5).to(device)
    return Linear(weight, randn(out_features, dtype=dtype, seed=seed + 2, scale=0.5).to(device) if bias else None)


class KernelContract:
    """A subclass supplies the fixtures `ops` and `device`."""

    # Whether `top_k` puts the lowest id first among equals for every k. Plain torch does so only for k = 1.
    orders_ties = True

    @every_dtype
    @pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (5, 1)], ids=["mha", "gqa", "mqa"])
    def test_prompts_chunks_and_decode_tokens_mix(self, ops, device, dtype, heads, kv_heads):
        case = PagedCase(ops, device, dtype, heads, kv_heads, head_dim=64)
        case.step(a=1, b=15, c=16, d=17)
        case.step(a=1, e=35, b=1, d=50, c=1)
        case.step(a=1, b=1, c=1, d=1, e=1)
        assert case.blocks.layers[0].isnan().all()

    @every_dtype
    @pytest.mark.parametrize("head_dim", [8, 24, 80, 128, 256])
    def test_head_sizes(self, ops, device, dtype, head_dim):
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=1, head_dim=head_dim)
        case.step(a=19, b=1)
        case.step(a=1, b=1)

    @every_dtype
    @pytest.mark.parametrize("block_size", [1, 2, 4, 8, 32, 256])
    def test_block_sizes(self, ops, device, dtype, block_size):
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=1, head_dim=16, block_size=block_size)
        case.step(a=max(1, block_size - 1), b=21)
        case.step(a=1, b=1)
        case.step(a=1, b=2)

    def test_without_rope(self, ops, device):
        case = PagedCase(ops, device, rope=False)
        case.step(a=17)
        case.step(a=1, b=3)

    @every_dtype
    def test_many_query_heads_on_one_key_head(self, ops, device, dtype):
        case = PagedCase(ops, device, dtype, heads=71, kv_heads=1, head_dim=16)
        case.step(a=3)
        case.step(a=1)

    @every_dtype
    def test_one_long_sequence(self, ops, device, dtype):
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=1, head_dim=16, num_slots=1200)
        case.fill("a", 1100)
        case.step(a=1)
        case.step(a=3)
        case.step(b=1, a=1)

    @both_paths
    @pytest.mark.parametrize("variant", VARIANTS)
    def test_attention_variants(self, ops, device, dtype, head_dim, variant):
        case = PagedCase(ops, device, dtype, heads=4, kv_heads=2, head_dim=head_dim, **VARIANTS[variant])
        case.fill("c", 93)
        case.step(a=78, b=3, c=1)
        case.step(a=1, b=2, c=19)
        case.step(a=1, b=1, c=1)
        output = case.run(case.grow("a", 1), case.grow(None, 1))
        assert not output[-1].any()

    @both_paths
    @pytest.mark.parametrize("variant", LONG_VARIANTS)
    def test_attention_variants_on_a_long_context(self, ops, device, dtype, head_dim, variant):
        case = PagedCase(ops, device, dtype, 2, 1, head_dim, num_slots=1500, **LONG_VARIANTS[variant])
        case.fill("a", 1390)
        case.step(a=1)
        case.step(a=12, b=1)
        case.step(b=1, a=1)

    @every_dtype
    @pytest.mark.parametrize(("heads", "kv_heads", "block_size"), [(2, 2, 1), (19, 1, 4), (3, 1, 128)])
    def test_all_variants_with_other_groups_and_blocks(self, ops, device, dtype, heads, kv_heads, block_size):
        case = PagedCase(ops, device, dtype, heads, kv_heads, 64, block_size, **VARIANTS["all"])
        case.fill("a", 193)
        case.step(a=9, b=2)
        case.step(a=1, b=1)

    def test_a_wide_window_and_a_high_cap_change_little(self, ops, device):
        case = PagedCase(ops, device, window=2**31 - 1, chunk=2**31 - 1, soft_cap=5000.0)
        case.step(a=20)
        case.step(a=1)

    def test_sinks_far_from_the_scores(self, ops, device):
        case = PagedCase(ops, device)
        case.params = case.params._replace(sinks=torch.tensor([-torch.inf, -500, 500, 0], device=device))
        case.step(a=20)
        case.step(a=1)

    @every_dtype
    @pytest.mark.parametrize(("key_dim", "value_dim"), [(192, 128), (24, 16), (96, 64), (16, 40)])
    def test_keys_and_values_of_different_widths(self, ops, device, dtype, key_dim, value_dim):
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=2, head_dim=key_dim, value_dim=value_dim)
        case.fill("c", 270)
        case.step(a=19, b=1)
        case.step(a=1, b=1, c=1)

    @every_dtype
    @pytest.mark.parametrize(("head_dim", "rotary_dim"), [(64, 16), (80, 20), (24, 6), (16, 2), (40, 38)])
    def test_partial_rope(self, ops, device, dtype, head_dim, rotary_dim):
        case = PagedCase(ops, device, dtype, heads=2, kv_heads=1, head_dim=head_dim, rotary_dim=rotary_dim)
        case.step(a=5, b=1)
        case.run(case.grow("a", 1), case.grow(None, 1))

    @every_dtype
    @pytest.mark.parametrize("block_size", [1, 16, 64])
    def test_read_kv(self, ops, device, dtype, block_size):
        case = PagedCase(ops, device, dtype, head_dim=24, value_dim=16, block_size=block_size)
        case.fill("a", 70)
        order = torch.tensor([69, 3, 3, *range(60)])
        key, value = ops.read_kv(case.blocks, case.LAYER, case.slots("a")[order])
        case.blocks.layers[case.LAYER].zero_()  # The results are copies.
        assert key.dtype == value.dtype == dtype
        assert torch.equal(key.cpu(), case.keys["a"][order])
        assert torch.equal(value.cpu(), case.values["a"][order])
        nothing = ops.read_kv(case.blocks, case.LAYER, case.slots("a")[:0])
        assert [part.shape for part in nothing] == [(0, 2, 24), (0, 2, 16)]

    @every_dtype
    def test_layers_of_different_shapes_share_a_batch(self, ops, device, dtype):
        """What a backend works out for the batch at one layer must not mislead it at the next."""
        layers = [(4, 2, 64, 64, {}), (3, 1, 24, 16, {"window": 7}), (2, 2, 8, 8, {"chunk": 16}), (6, 1, 16, 16, {})]
        shapes = [(4, kv_heads, 16, key_dim + value_dim) for _, kv_heads, key_dim, value_dim, _ in layers]
        pool = [ops.empty_blocks(shape, dtype, device).fill_(torch.nan) for shape in shapes]
        blocks = KVBlocks(pool, [layer[2] for layer in layers])
        for first, end in ((0, 35), (35, 36)):
            batch = make_batch([([3, 0, 2], first, end)], 16, device)
            for layer, (heads, kv_heads, key_dim, value_dim, span) in enumerate(layers):
                sizes = (heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)
                query, key, value = (randn(36, *size, dtype=dtype, seed=seed)[:end] for seed, size in enumerate(sizes))
                inputs, params = (part[first:].to(device) for part in (query, key, value)), AttentionParams(0.2, **span)
                output = ops.attention(ops.write_kv(*inputs, blocks, layer, batch, None), blocks, layer, batch, params)
                assert_close(output, dense_attention(query[first:], key, value, params), dtype)

    def test_large_scores_do_not_overflow(self, ops, device):
        case = PagedCase(ops, device, rope=False)
        span, _, _, query, _ = grown = case.grow("a", 70)
        case.run(grown)
        # The scores are in the thousands, where float32 resolves about 2e-4; hence the tolerance.
        query = functional.one_hot(query.argmax(-1), case.head_dim).float()
        params = AttentionParams(1024.0)
        output = ops.attention(query.to(device), case.blocks, case.LAYER, make_batch([span], 16, device), params)
        expected = dense_attention(query, case.keys["a"], case.values["a"], params)
        torch.testing.assert_close(output.cpu().double(), expected, atol=1e-3, rtol=0)

    @every_dtype
    def test_sequences_share_blocks(self, ops, device, dtype):
        case = PagedCase(ops, device, dtype, head_dim=16)
        case.step(a=144)
        for child, length in {"b": 144, "c": 128, "d": 80, "e": 16}.items():
            case.fork("a", child, length)
        case.step(a=1, b=1, c=5, d=1, e=1)
        case.step(d=1, c=1, f=1, b=1, a=1)

    def test_reads_blocks_written_in_the_same_step(self, ops, device):
        case = PagedCase(ops, device)
        parent = case.grow("a", 70)
        case.fork("a", "b", 64)
        case.run(case.grow("b", 3), parent)

    @every_dtype
    def test_padding_writes_nothing_and_attends_to_zeros(self, ops, device, dtype):
        case = PagedCase(ops, device, dtype)
        output = case.run(case.grow(None, 1), case.grow("a", 5), case.grow(None, 1))
        assert not output[[0, -1]].any()
        output = case.run(case.grow("a", 1), case.grow(None, 1))
        assert not output[-1].any()
        written = ~case.blocks.layers[case.LAYER].isnan()
        assert written.sum() == written[case.tables["a"]].sum() == 2 * case.keys["a"].numel()

    @pytest.mark.parametrize("strides", STRIDES)
    def test_strided_heads(self, ops, device, strides):
        case = PagedCase(ops, device, torch.bfloat16)
        case.run(case.grow("a", 18), case.grow("b", 1), arrange=STRIDES[strides])

    @every_dtype
    def test_copy_blocks(self, ops, device, dtype):
        shapes = (3, 2, 16), (3, 2, 16), (1, 2, 40), (9, 2, 512), (3, 2, 16)
        layers = [randn(6, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
        blocks = KVBlocks([layer.to(device, copy=True) for layer in layers], [8, 8, 24, 256, 8])
        ops.copy_blocks(blocks, torch.empty((0, 2), dtype=torch.int32, device=device))
        ops.copy_blocks(blocks, torch.tensor([[4, 0], [4, 5], [1, 2]], dtype=torch.int32, device=device))
        for layer, original in zip(blocks.layers, layers, strict=True):
            assert torch.equal(layer.cpu(), original[[4, 1, 1, 3, 4, 4]])

    def test_copy_blocks_without_layers(self, ops, device):
        ops.copy_blocks(KVBlocks([], []), torch.tensor([[1, 0]], dtype=torch.int32, device=device))

    def test_offsets_past_32_bits(self, ops, device):
        """Block 16,384 starts at element 2^31. The rest of the pool stays untouched, and so takes no real memory."""
        far = 1 << 14
        try:
            blocks = KVBlocks([ops.empty_blocks((far + 2, 32, 16, 256), torch.float16, device)], [128])
        except (RuntimeError, MemoryError, OSError):
            pytest.skip("no room for a 4 GiB pool")
        query, key, value = (randn(2, 32, 128, dtype=torch.float16, seed=seed) for seed in range(3))
        params = AttentionParams(0.1)

        def attend(block):
            return ops.attention(query.to(device), blocks, 0, make_batch([([block], 0, 2)], 16, device), params)

        inputs = (part.to(device) for part in (query, key, value))
        ops.write_kv(*inputs, blocks, 0, make_batch([([far], 0, 2)], 16, device), None)
        ops.copy_blocks(blocks, torch.tensor([[far, 0], [far, far + 1]], dtype=torch.int32, device=device))
        assert_close(attend(0), dense_attention(query, key, value, params), torch.float16)
        assert torch.equal(attend(far), attend(0))
        assert torch.equal(attend(far + 1), attend(0))
        assert torch.equal(ops.read_kv(blocks, 0, torch.arange(2, device=device) + 16 * far)[1].cpu(), value)

    @every_dtype
    @pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
    @pytest.mark.parametrize("width", [5, 64, 579])
    def test_norms(self, ops, device, dtype, centered, width):
        hidden, residual = ((randn(1, 3, width, seed=seed) + 0.5).to(device, dtype) for seed in (3, 4))
        norm = random_norm(width, dtype, centered, device)
        assert_close(ops.norm(hidden, norm), dense_norm(hidden, norm), dtype)
        bare = Norm(None, None, 1e-5, centered)
        assert_close(ops.norm(hidden, bare), dense_norm(hidden, bare), dtype)
        normed, total = ops.add_norm(hidden, residual, norm)
        assert torch.equal(total, hidden + residual)
        assert_close(normed, dense_norm(total, norm), dtype)

    @every_dtype
    @pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
    @pytest.mark.parametrize("width", [5, 64])
    def test_norm_with_an_offset_and_a_bias(self, ops, device, dtype, centered, width):
        hidden, residual = (randn(3, width, dtype=dtype, seed=seed).to(device) for seed in (3, 4))
        norm = random_norm(width, dtype, True, device)._replace(centered=centered, weight_offset=-0.5)
        assert_close(ops.norm(hidden, norm), dense_norm(hidden, norm), dtype)
        assert_close(ops.add_norm(hidden, residual, norm)[0], dense_norm(hidden + residual, norm), dtype)
        no_weight = norm._replace(weight=None)
        assert_close(ops.norm(hidden, no_weight), dense_norm(hidden, no_weight), dtype)

    @every_dtype
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.parametrize("width", [3, 64, 1030])
    def test_activate(self, ops, device, dtype, activation, width):
        hidden, factor = randn(1, 3, width, dtype=dtype, scale=4), randn(1, 3, width, dtype=dtype, seed=1)
        hidden[0, 0, :3] = torch.tensor([-1000, 0, 1000])
        expected = ACTIVATIONS[activation](hidden.double())
        assert_close(ops.activate(hidden.to(device), activation), expected, dtype)
        assert_close(ops.activate(hidden.to(device), activation, factor.to(device)), expected * factor, dtype)

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_activate_keeps_nan(self, ops, device, activation):
        assert ops.activate(torch.full((2, 24), torch.nan, device=device), activation).isnan().all()

    @every_dtype
    @pytest.mark.parametrize(("rows", "out_features", "in_features"), [(1, 64, 32), (3, 7, 5), (19, 50, 72)])
    def test_linear_and_logits(self, ops, device, dtype, rows, out_features, in_features):
        hidden = randn(rows, in_features, dtype=dtype).to(device)
        linear = random_linear(out_features, in_features, dtype, rows > 1, device)
        assert_close(ops.linear(hidden[None], linear), dense_linear(hidden[None], linear), dtype)
        logits = ops.logits(hidden, linear)
        assert logits.dtype == torch.float32
        assert_close(logits.to(dtype), dense_linear(hidden, linear), dtype)

    @every_dtype
    @pytest.mark.parametrize("layout", list(WEIGHT_LAYOUTS)[1:])
    @pytest.mark.parametrize(("rows", "out_features", "in_features"), [(1, 64, 32), (3, 7, 5), (19, 150, 72)])
    def test_transposed_and_sliced_weights(self, ops, device, dtype, layout, rows, out_features, in_features):
        hidden = randn(rows, in_features, dtype=dtype).to(device)
        weight, bias, _ = random_linear(out_features, in_features, dtype, rows > 1, device)
        linear = Linear(WEIGHT_LAYOUTS[layout](weight), bias)
        assert_close(ops.linear(hidden, linear), dense_linear(hidden, linear), dtype)
        assert_close(ops.logits(hidden, linear).to(dtype), dense_linear(hidden, linear), dtype)

    @every_dtype
    @pytest.mark.parametrize("layout", WEIGHT_LAYOUTS)
    @pytest.mark.parametrize(
        ("counts", "out_features", "in_features"),
        [((0, 1, 0, 0, 2, 0), 40, 264), ((5, 0, 1, 9), 7, 5), ((1, 3), 136, 24), ((70, 0, 33), 16, 16), ((0, 0), 8, 8)],
        ids=["sparse", "odd", "wide", "many", "none"],
    )
    def test_grouped_linear(self, ops, device, dtype, layout, counts, out_features, in_features):
        hidden = randn(sum(counts), in_features, dtype=dtype).to(device)
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        each = [random_linear(out_features, in_features, dtype, True, device, 2 * seed) for seed in range(len(counts))]
        weight, bias = map(torch.stack, zip(*(linear[:2] for linear in each), strict=True))
        sliced_bias = torch.cat((-bias, bias), dim=1)[:, out_features:]
        for biases in (None, sliced_bias):
            output = ops.grouped_linear(hidden, starts, Linear(WEIGHT_LAYOUTS[layout](weight), biases))
            linears = each if biases is not None else [Linear(linear.weight, None) for linear in each]
            assert_close(output, torch.cat(list(map(dense_linear, hidden.split(counts), linears))), dtype)

    @every_dtype
    @pytest.mark.parametrize(
        ("heads", "key_heads", "key_dim", "value_dim"),
        [(2, 1, 128, 128), (6, 2, 16, 24), (2, 2, 5, 7), (1, 1, 200, 40)],
    )
    def test_gated_delta_rule(self, ops, device, dtype, heads, key_heads, key_dim, value_dim):
        states = randn(5, heads, key_dim, value_dim)
        states[1] = torch.nan  # A free slot.
        expected_states, states = states.double(), states.to(device)
        for seed, counts in enumerate(({3: 5, 0: 1, 4: 2}, {0: 1, 3: 1})):  # Tokens, by slot.
            starts = [0, *itertools.accumulate(counts.values())]
            widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim
            merged = randn(starts[-1], sum(widths), dtype=dtype, seed=seed).to(device).split(widths, dim=1)
            inputs = [part.unflatten(1, (n, -1)) for part, n in zip(merged, (key_heads, key_heads, heads), strict=True)]
            inputs += [
                -randn(starts[-1], heads, seed=5).abs().to(device),
                randn(heads, starts[-1]).sigmoid().T.to(device),
            ]
            query, key, *rest = before = [part.cpu().clone() for part in inputs]
            batch = StateBatch(*(torch.tensor(list(x), dtype=torch.int32, device=device) for x in (starts, counts)))
            output = ops.gated_delta_rule(*inputs, states, batch)

            expected = torch.empty((starts[-1], heads, value_dim), dtype=torch.float64)
            for (seq, slot), head in itertools.product(enumerate(counts), range(heads)):
                tokens, key_head = slice(starts[seq], starts[seq + 1]), head // (heads // key_heads)
                own = query[tokens, key_head], key[tokens, key_head], *(part[tokens, head] for part in rest)
                expected[tokens, head], expected_states[slot, head] = dense_delta_rule(
                    *own, expected_states[slot, head]
                )
            assert_close(output, expected, dtype)
            assert_close(states[[0, 2, 3, 4]], expected_states[[0, 2, 3, 4]], torch.float32)
            assert states[1].isnan().all()
            assert all(torch.equal(part.cpu(), kept) for part, kept in zip(inputs, before, strict=True))

    @every_dtype
    @pytest.mark.parametrize("layout", ["plain", "transposed"])
    def test_bound_linear_and_norm(self, ops, device, dtype, layout):
        weight, bias, _ = random_linear(24, 40, dtype, True, device)
        linear, norm = Linear(WEIGHT_LAYOUTS[layout](weight), bias), random_norm(40, dtype, True, device)
        multiply, normalize = ops.bind_linear(linear), ops.bind_norm(norm)
        for shape in ((40,), (3, 40), (2, 1, 5, 40), (0, 40)):
            hidden = randn(*shape, dtype=dtype, seed=7).to(device)
            assert_close(multiply(hidden), dense_linear(hidden, linear), dtype)
            assert_close(normalize(hidden), dense_norm(hidden, norm), dtype)
            linear.weight.neg_()  # The weights are used where they lie.
            norm.weight.neg_()

    @every_dtype
    @pytest.mark.parametrize("is_gated", [False, True], ids=["plain", "gated"])
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_bound_mlp(self, ops, device, dtype, is_gated, activation):
        gate, up = (random_linear(56, 24, dtype, not is_gated, device, seed) for seed in (10, 20))
        down = random_linear(24, 56, dtype, True, device, seed=30)
        run = ops.bind_mlp(MLP(gate if is_gated else None, up, down, activation))
        for shape in ((1, 24), (2, 3, 24)):
            hidden, activate = randn(*shape, dtype=dtype, seed=7).to(device), ACTIVATIONS[activation]
            inner = dense_linear(hidden, up)
            inner = activate(dense_linear(hidden, gate)) * inner if is_gated else activate(inner)
            assert_close(run(hidden), dense_linear(inner, down), dtype)

    def test_bound_calls_keep_their_weights_alive(self, ops, device):
        def weights():
            return random_linear(64, 64, torch.float32, True, device), random_norm(64, torch.float32, True, device)

        linear, norm = weights()
        calls = ops.bind_linear(linear), ops.bind_norm(norm), ops.bind_mlp(MLP(None, linear, linear, "relu"))
        del linear, norm
        # These would take the memory of weights that had been freed.
        litter = [torch.full(shape, torch.nan, device=device) for shape in ((64, 64), (64,)) * 8]
        hidden, (linear, norm) = randn(2, 64, seed=7).to(device), weights()
        once = dense_linear(hidden, linear)
        for call, expected in zip(
            calls, (once, dense_norm(hidden, norm), dense_linear(once.relu(), linear)), strict=True
        ):
            assert_close(call(hidden), expected, torch.float32)
        del litter

    @pytest.mark.parametrize("strides", STRIDES)
    def test_strided_rows(self, ops, device, strides):
        dtype = torch.bfloat16
        first, second = (STRIDES[strides](randn(3, 40, dtype=dtype, seed=seed).to(device)) for seed in (3, 4))
        norm, linear = random_norm(40, dtype, False, device), random_linear(9, 40, dtype, True, device)
        assert_close(ops.norm(first, norm), dense_norm(first, norm), dtype)
        assert_close(ops.add_norm(first, second, norm)[0], dense_norm(first + second, norm), dtype)
        assert_close(ops.activate(first, "silu", second), (functional.silu(first.double()) * second).cpu(), dtype)
        assert_close(ops.linear(first, linear), dense_linear(first, linear), dtype)
        logits = STRIDES[strides](randn(3, 40).to(device))
        assert torch.equal(ops.top_k(logits, 2, False).token_ids, logits.topk(2).indices)

    def test_mixed_dtypes(self, ops, device):
        hidden, wide = randn(2, 16, dtype=torch.bfloat16).to(device), randn(2, 16, seed=1).to(device)
        norm = random_norm(16, torch.float32, False, device)
        assert ops.activate(hidden, "silu", wide).dtype == torch.float32
        assert_close(ops.norm(hidden, norm), dense_norm(hidden, norm), torch.bfloat16)
        assert_close(ops.add_norm(hidden, wide, norm)[0], dense_norm(hidden + wide, norm), torch.float32)

    @pytest.mark.parametrize(("width", "k"), [(1, 1), (37, 1), (37, 37), (2051, 1), (2051, 8), (2051, 300)])
    def test_top_k(self, ops, device, width, k):
        shuffled = randn(width).argsort().float()
        logits = torch.stack((shuffled, shuffled.sort().values, -shuffled.sort().values - 500)) / 16
        best = ops.top_k(logits.to(device), k, True)
        assert torch.equal(best.values.cpu(), logits.topk(k).values)
        assert torch.equal(best.token_ids.cpu(), logits.topk(k).indices)
        assert_close(best.logsumexp, logits.double().logsumexp(-1), torch.float32)
        assert ops.top_k(logits.to(device), k, False).logsumexp is None

    @pytest.mark.parametrize("k", [1, 4])
    def test_top_k_with_ties_infinities_and_nan(self, ops, device, k):
        logits = torch.full((5, 300), -torch.inf)
        logits[1, [299, 270]] = torch.tensor([2.0, 1.0])
        logits[2] = randn(300).round().clamp(max=1)
        logits[3:] = randn(300)
        logits[3, [20, 280]] = torch.tensor([torch.inf, torch.nan])
        logits[4, 100] = torch.inf
        expected = logits.sort(descending=True, stable=True)
        values, token_ids, logsumexp = (part.cpu() for part in ops.top_k(logits.to(device), k, True))
        torch.testing.assert_close(values, expected.values[:, :k], atol=0, rtol=0, equal_nan=True)
        torch.testing.assert_close(logits.gather(1, token_ids), values, atol=0, rtol=0, equal_nan=True)
        torch.testing.assert_close(logsumexp, logits.logsumexp(-1), equal_nan=True)
        if k == 1 or self.orders_ties:
            assert torch.equal(token_ids, expected.indices[:, :k])
