"""The kernels stay inside their tensors, and each build inside its own machine code."""

import ctypes
import mmap
import re
import shutil
import subprocess

import pytest
import torch

from hf_paged import _cpu
from hf_paged.ops.operands import KVBlocks, Linear, Norm, StateBatch
from tests.ops.kernel_contract import dense_linear, dense_norm, every_dtype, random_linear, random_norm
from tests.ops.paged_case import PagedCase, assert_close, randn


def fenced(tensor):
    """A copy that ends where an unreadable page begins, so that an overrun ends the test run."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(copy.data_ptr() + copy.nbytes), mmap.PAGESIZE, 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


@every_dtype
@pytest.mark.parametrize(("out_features", "width"), [(24, 8), (24, 12), (13, 37), (32, 20), (64, 8)])
def test_rows_and_weights_are_not_overrun(ops, dtype, out_features, width):
    linear = Linear(*map(fenced, random_linear(out_features, width, dtype, bias=True)[:2]))
    norm = Norm(*map(fenced, random_norm(width, dtype, centered=True)[:2]), 1e-5, True)
    transposed = Linear(fenced(linear.weight.T.contiguous()).T, linear.bias)
    for rows in (1, 5, 30):
        hidden = fenced(randn(rows, width, dtype=dtype))
        assert_close(ops.linear(hidden, linear), dense_linear(hidden, linear), dtype)
        assert_close(ops.linear(hidden, transposed), dense_linear(hidden, linear), dtype)
        assert_close(ops.add_norm(hidden, hidden, norm)[0], dense_norm(2 * hidden, norm), dtype)
        assert_close(ops.activate(hidden, "silu", hidden), hidden.double().sigmoid() * hidden.double() ** 2, dtype)
        assert torch.equal(ops.top_k(fenced(hidden.float()), 1, True).token_ids[:, 0], hidden.argmax(-1))


@every_dtype
@pytest.mark.parametrize(("head_dim", "block_size"), [(8, 16), (24, 1), (24, 2), (48, 16)])
def test_the_last_block_is_not_overrun(ops, dtype, head_dim, block_size):
    case = PagedCase(ops, torch.device("cpu"), dtype, head_dim=head_dim, block_size=block_size, num_slots=16)
    case.blocks = KVBlocks([fenced(layer) for layer in case.blocks.layers], case.blocks.key_dims)
    case.stale_block, *case.free = sorted([case.stale_block, *case.free])
    for count in (15, 1, 1):
        case.run(case.grow("a", count), arrange=fenced)


@every_dtype
@pytest.mark.parametrize(("key_dim", "value_dim"), [(5, 7), (16, 64)])
def test_states_and_their_inputs_are_not_overrun(ops, dtype, key_dim, value_dim):
    heads = [randn(3, 2, width, dtype=dtype) for width in (key_dim, key_dim, value_dim)]
    inputs = *heads, -randn(3, 2).abs(), randn(3, 2).sigmoid(), randn(1, 2, key_dim, value_dim)
    batch = StateBatch(torch.tensor([0, 3]).int(), torch.tensor([0]).int())
    assert torch.equal(ops.gated_delta_rule(*map(fenced, inputs), batch), ops.gated_delta_rule(*inputs, batch))


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_wide_instructions_stay_in_their_own_builds():
    """If the linker merged a function that two builds share, an older processor could be handed the newer one's."""
    command = ["objdump", "--disassemble", "--no-show-raw-insn", _cpu.__file__]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    functions = [function.partition("\n") for function in listing.split("\n\n")]
    if not any("8portable" in name for name, _, _ in functions):
        pytest.skip("the module's symbols are stripped")
    for instruction, builds in ((r"\tv[a-z].*%[xy]mm", "avx"), ("%zmm", "avx512"), (r"\tv\w+bf16", "avx512bf16")):
        users = [name for name, _, code in functions if re.search(instruction, re.sub("<.*>", "", code))]
        assert [name for name in users if builds not in name] == []
