import pytest
import torch

from hf_paged.quantization.rounding import Precision, rounded


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_eight_bits_are_within_a_step_of_each_weight():
    weight = noise(50, 256) * torch.logspace(-6, 3, 50)[:, None]
    errors = (rounded(weight, Precision(8, 64)).dequantize() - weight).view(50, 4, 64).abs()
    steps = weight.view(50, 4, 64).abs().amax(2, keepdim=True) / 128
    assert (errors <= steps).all()
    assert (errors / steps).mean() == pytest.approx(0.25, abs=0.01)


def test_four_bits_beat_a_scale_that_only_looks_at_the_largest_weight():
    groups = noise(2000, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / scales).round().clamp(-8, 7) * scales
    assert (rounded(groups, Precision(4, 32)).dequantize() - groups).norm() < 0.99 * (plain - groups).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_to_eight_bits_again_changes_nothing(dtype):
    first = rounded(noise(500, 128).to(dtype), Precision(8, 64))
    second = rounded(first.dequantize(), Precision(8, 64))
    assert torch.equal(second.dequantize(), first.dequantize())


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zeros_and_a_nan_stays_in_its_group(bits):
    weight = noise(3, 64)
    weight[0], weight[1, :32], weight[2, 40] = 0, 1e-42, torch.nan
    values = rounded(weight, Precision(bits, 32)).dequantize()
    assert not values[0].any()
    assert values[1].isfinite().all()
    assert values[2].isnan().tolist() == [False] * 32 + [True] * 32
