"""The cases that every backend must pass. They are small, so that an emulator can run them too."""

import pytest
import torch
from torch.nn import functional

from hf_paged.ops.interface import DTYPES, KVBlocks, Linear, Norm
from tests.ops.paged_case import PagedCase, assert_close, dense_attention, make_batch, randn

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))

STRIDES = {
    "sliced": lambda tensor: torch.cat((tensor, tensor), dim=1)[:, : tensor.shape[1]],
    "transposed": lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1),
    "spaced": lambda tensor: torch.stack((tensor, tensor), dim=-1)[..., 0],
    "misaligned": lambda tensor: functional.pad(tensor.flatten(), (1, 0))[1:].view(tensor.shape),
}


def dense_norm(hidden, norm):
    wide = hidden.cpu().double()
    if norm.centered:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = wide / (wide.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    wide = wide if norm.weight is None else wide * norm.weight.cpu()
    return wide if norm.bias is None else wide + norm.bias.cpu()


def dense_linear(hidden, linear):
    product = hidden.cpu().double() @ linear.weight.cpu().double().T
    return product if linear.bias is None else product + linear.bias.cpu()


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
        span, *_ = case.grow("a", 1100)
        key, value = case.keys["a"].to(device), case.values["a"].to(device)
        ops.write_kv(key, key, value, case.blocks, case.LAYER, make_batch([span], 16, device), None)
        case.step(a=1)
        case.step(a=3)
        case.step(b=1, a=1)

    def test_large_scores_do_not_overflow(self, ops, device):
        case = PagedCase(ops, device, rope=False)
        span, _, _, query, _ = grown = case.grow("a", 70)
        case.run(grown)
        # The scores are in the thousands, where float32 resolves about 2e-4; hence the tolerance.
        query = functional.one_hot(query.argmax(-1), case.head_dim).float()
        output = ops.attention(query.to(device), case.blocks, case.LAYER, make_batch([span], 16, device), 1024.0)
        expected = dense_attention(query, case.keys["a"], case.values["a"], 1024.0)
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
        layers = [randn(6, 2, 3, 2, 8, dtype=dtype, seed=seed) for seed in range(3)]
        blocks = KVBlocks([layer.to(device, copy=True) for layer in layers])
        ops.copy_blocks(blocks, torch.empty((0, 2), dtype=torch.int32, device=device))
        ops.copy_blocks(blocks, torch.tensor([[4, 0], [4, 5], [1, 2]], dtype=torch.int32, device=device))
        for layer, original in zip(blocks.layers, layers, strict=True):
            assert torch.equal(layer.cpu(), original[[4, 1, 1, 3, 4, 4]])

    def test_offsets_past_32_bits(self, ops, device):
        """Block 16,384 starts at element 2^31. The rest of the pool stays untouched, and so takes no real memory."""
        far = 1 << 14
        try:
            blocks = KVBlocks([ops.empty_blocks((far + 2, 2, 32, 16, 128), torch.float16, device)])
        except (RuntimeError, MemoryError, OSError):
            pytest.skip("no room for a 4 GiB pool")
        query, key, value = (randn(2, 32, 128, dtype=torch.float16, seed=seed) for seed in range(3))

        def attend(block):
            return ops.attention(query.to(device), blocks, 0, make_batch([([block], 0, 2)], 16, device), 0.1)

        inputs = (part.to(device) for part in (query, key, value))
        ops.write_kv(*inputs, blocks, 0, make_batch([([far], 0, 2)], 16, device), None)
        ops.copy_blocks(blocks, torch.tensor([[far, 0], [far, far + 1]], dtype=torch.int32, device=device))
        assert_close(attend(0), dense_attention(query, key, value, 0.1), torch.float16)
        assert torch.equal(attend(far), attend(0))
        assert torch.equal(attend(far + 1), attend(0))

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
    @pytest.mark.parametrize("width", [3, 64, 1030])
    def test_silu_mul(self, ops, device, dtype, width):
        gate, up = randn(3, width, dtype=dtype, scale=4), randn(3, width, dtype=dtype, seed=1)
        gate[0, :3] = torch.tensor([-1000, 0, 1000])
        assert_close(ops.silu_mul(gate.to(device), up.to(device)), functional.silu(gate.double()) * up, dtype)

    @every_dtype
    @pytest.mark.parametrize(("rows", "out_features", "in_features"), [(1, 64, 32), (3, 7, 5), (19, 50, 72)])
    def test_linear_and_logits(self, ops, device, dtype, rows, out_features, in_features):
        hidden = randn(rows, in_features, dtype=dtype).to(device)
        linear = random_linear(out_features, in_features, dtype, rows > 1, device)
        assert_close(ops.linear(hidden[None], linear), dense_linear(hidden[None], linear), dtype)
        logits = ops.logits(hidden, linear)
        assert logits.dtype == torch.float32
        assert_close(logits.to(dtype), dense_linear(hidden, linear), dtype)

    @pytest.mark.parametrize("strides", STRIDES)
    def test_strided_rows(self, ops, device, strides):
        dtype = torch.bfloat16
        first, second = (STRIDES[strides](randn(3, 40, dtype=dtype, seed=seed).to(device)) for seed in (3, 4))
        norm, linear = random_norm(40, dtype, False, device), random_linear(9, 40, dtype, True, device)
        assert_close(ops.norm(first, norm), dense_norm(first, norm), dtype)
        assert_close(ops.add_norm(first, second, norm)[0], dense_norm(first + second, norm), dtype)
        assert_close(ops.silu_mul(first, second), (functional.silu(first.double()) * second).cpu(), dtype)
        assert_close(ops.linear(first, linear), dense_linear(first, linear), dtype)
        logits = STRIDES[strides](randn(3, 40).to(device))
        assert torch.equal(ops.top_k(logits, 2, False).token_ids, logits.topk(2).indices)

    def test_mixed_dtypes_promote_as_in_torch(self, ops, device):
        hidden, wide = randn(2, 16, dtype=torch.bfloat16).to(device), randn(2, 16, seed=1).to(device)
        norm = random_norm(16, torch.float32, False, device)
        assert ops.norm(hidden, norm).dtype == ops.silu_mul(hidden, wide).dtype == torch.float32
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
