import pytest
import torch

import hf_paged
from hf_paged.distributed.partition import Cut
from hf_paged.distributed.quantized import cut_weight
from hf_paged.quantization.rounding import Precision, rounded
from tests.distributed.ranks import on_ranks
from tests.quantization.models import assert_scores_like, bits_of, expanded, wide_model


def check_shard(folder, scheme, stock):
    model = hf_paged.AutoModelForCausalLM.from_pretrained(folder, tp_size=2, quantize=scheme)
    assert_scores_like(stock, model)
    return bits_of(model), model.get_memory_footprint()


@pytest.mark.parametrize(
    ("shape", "scheme", "is_saved"),
    [
        ("llama-tied", "int4", False),
        pytest.param("llama-biases", "int8", False, marks=pytest.mark.slow),
        pytest.param("phi3", "int4", True, marks=pytest.mark.slow),
        pytest.param("mixtral", "int4", True, marks=pytest.mark.slow),
    ],
)
def test_the_ranks_share_the_whole_models_codes(tmp_path, shape, scheme, is_saved):
    model = wide_model(shape, intermediate_size=192)
    (hf_paged.quantize(model, scheme) if is_saved else model).save_pretrained(tmp_path)
    hf_paged.quantize(model, scheme)
    for bits, size in on_ranks(2, check_shard, tmp_path, None if is_saved else scheme, expanded(model)):
        assert bits == bits_of(model)
        assert size < 0.6 * model.get_memory_footprint()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("columns", "group_size"), [(range(128, 256), 128), (range(32, 192), 32), (range(8, 48), None)]
)
def test_a_cut_through_a_group_keeps_the_values(bits, columns, group_size):
    whole = rounded(torch.randn(3, 5, 256, generator=torch.Generator().manual_seed(0)), Precision(bits, 128))
    part = cut_weight(whole, Cut(2, (columns,)), is_transposed=False)
    assert getattr(part, "group_size", None) == group_size
    assert torch.equal(part.dequantize(), whole.dequantize()[..., columns.start : columns.stop])
