"""The CUDA backend on a real card."""

from unittest.mock import Mock

import pytest
import torch

from hf_paged.ops.cuda import CudaOps, long_chunks
from hf_paged.ops.operands import KVBlocks
from tests.cuda.cuda_contract import CudaContract
from tests.ops.paged_case import PagedCase, randn

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA card")]


@pytest.fixture
def ops():
    return CudaOps()


@pytest.fixture
def device():
    return torch.device("cuda", 0)


class TestCard(CudaContract):
    @pytest.fixture
    def capture(self):
        def capture(call):
            call()  # Loads the kernels.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = call()
            return result, graph.replay

        return capture


@pytest.mark.parametrize("kv_heads", [32, 8])
def test_a_step_of_a_large_model_on_a_side_stream(ops, device, kv_heads):
    with torch.cuda.stream(torch.cuda.Stream(device)):
        case = PagedCase(ops, device, torch.float16, heads=32, kv_heads=kv_heads, head_dim=128, num_slots=8192)
        case.fill("a", 4000)
        case.fill("b", 1000)
        case.step(a=1, b=300, c=513)
        case.step(a=1, b=1, c=1)


@pytest.mark.parametrize(
    ("dtype", "options", "goes_to_torch"),
    [
        (torch.bfloat16, {}, True),
        (torch.float16, {"head_dim": 256, "block_size": 1, "window": 5000}, True),
        (torch.float16, {"window": 1500}, False),
        (torch.float16, {"sinks": True}, False),
        (torch.float16, {"value_dim": 32}, False),
        (torch.float32, {}, False),
    ],
)
def test_long_chunks_beside_short_ones(ops, device, monkeypatch, dtype, options, goes_to_torch):
    case = PagedCase(ops, device, dtype, **{"heads": 2, "kv_heads": 1, "head_dim": 64, "num_slots": 8192} | options)
    case.fill("a", 3000)
    attend, torch_attend = ops.attention, Mock(wraps=long_chunks.attend)

    def attend_knowing_the_chunks(query, blocks, layer, batch, params):
        columns = batch.query_starts[:-1], batch.query_starts.diff(), batch.context_lens, batch.table_starts
        batch.long_chunks = tuple(tuple(x) for x in torch.stack(columns, 1).tolist() if ops.is_long_chunk(*x[1:3]))
        assert len(batch.long_chunks) == 2
        return attend(query, blocks, layer, batch, params)

    monkeypatch.setattr(ops, "attention", attend_knowing_the_chunks)
    monkeypatch.setattr(long_chunks, "attend", torch_attend)
    case.step(b=1, a=1101, c=30, d=2050)
    assert torch_attend.called == (goes_to_torch and torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")
def test_a_second_card_serves_without_becoming_current(ops, device):
    second = torch.device("cuda", 1)
    layer = randn(2, 1, 16, 128)
    blocks = KVBlocks([layer.to(device), layer.to(second)], [64, 64])
    with torch.cuda.device(device):
        PagedCase(ops, second, torch.float16, head_dim=64).step(a=70, b=1)
        ops.copy_blocks(blocks, torch.tensor([[1, 0]], dtype=torch.int32, device=device))
        assert torch.cuda.current_device() == device.index
    assert all(torch.equal(copied.cpu(), layer[[1, 1]]) for copied in blocks.layers)
