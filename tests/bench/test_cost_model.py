import pytest

from hf_paged.bench.serving.cost_model import CostModel
from hf_paged.bench.serving.hardware import TABLE_1, Hardware
from hf_paged.bench.serving.model_configs import CONFIGS, ModelShape
from hf_paged.scheduling.output import Chunk, SchedulerOutput
from tests.tiny import stock_model

OPT_13B = ModelShape.of(CONFIGS["opt-13b"])
LAYER_WEIGHTS, HEAD_WEIGHTS, TOKEN_BYTES = 40 * 12 * 5120**2, 50272 * 5120, 800 * 1024


def seconds(spans, num_devices=1, **fields):
    chunks = [Chunk(None, None, start, end, [], 1) for start, end in spans]
    plan = SchedulerOutput(chunks=chunks, num_tokens=sum(end - start for start, end in spans), **fields)
    return CostModel(OPT_13B, Hardware(num_devices), 16).seconds(plan)


@pytest.mark.parametrize("name", ["llama-gqa", "llama-head-dim", "llama-tied", "opt"])
def test_a_shape_counts_the_real_models_matrices(name):
    model = stock_model(name)
    matrices = [weight for key, weight in model.named_parameters() if weight.ndim == 2 and "positions" not in key]
    assert ModelShape.of(model.config.to_dict()).num_weights == sum(weight.numel() for weight in matrices)


@pytest.mark.parametrize(
    ("name", "gigabytes"), [("opt-13b", 26), ("llama-13b", 26), ("opt-66b", 132), ("opt-175b", 346)]
)
def test_the_built_in_models_agree_with_table_1(name, gigabytes):
    shape, (hardware, kv_tokens) = ModelShape.of(CONFIGS[name]), TABLE_1[name]
    assert 2 * shape.num_weights == pytest.approx(gigabytes * 1e9, rel=0.015)
    # The table's cache is in GiB and its weights in GB, so its slots are a little more than we would find.
    assert 0.85 < hardware.kv_tokens(shape) / kv_tokens < 1


def test_a_decode_step_reads_the_weights_once_and_every_context():
    read = 2 * (LAYER_WEIGHTS + HEAD_WEIGHTS) + 8 * 501 * TOKEN_BYTES
    assert seconds([(499, 500)] * 8) == pytest.approx(read / 1555e9)


def test_a_long_prompt_is_bound_by_arithmetic():
    flops = 2 * LAYER_WEIGHTS * 2000 + 4 * 40 * 5120 * 2000 * 2001 / 2
    assert seconds([(0, 2000)]) == pytest.approx(flops / 312e12 + 2 * HEAD_WEIGHTS / 1555e9)


def test_more_devices_split_the_work_and_pay_for_all_reduces():
    reduce = 6.6e-6 + 6 * 0.6e-6 + 1.5 * 100 * 5120 * 2 / 300e9
    assert seconds([(0, 100)], num_devices=4) == pytest.approx(seconds([(0, 100)]) / 4 + 80 * reduce)


def test_copies_cross_memory_twice_and_swaps_cross_the_host_link():
    assert seconds([], copies=[0, 1, 2, 3]) == pytest.approx(2 * 2 * 16 * TOKEN_BYTES / 1555e9)
    swaps = {"swap_outs": [(0, [1, 2])], "swap_ins": [(1, [0], [5])]}
    assert seconds([], **swaps) == pytest.approx(3 * 16 * TOKEN_BYTES / 32e9)
