"""Random weights in each quantized layout."""

import torch

from hf_paged.ops.quantized import QuantizedWeight
from tests.ops.paged_case import randn

# bits, the codes' dtype, the group's size (0 for a whole row), whether there are zeros
SCHEMES = {
    "w8-signed-rows": (8, torch.int8, 0, False),
    "w8-signed-rows-zeros": (8, torch.int8, 0, True),
    "w8-groups": (8, torch.uint8, 64, False),
    "w4-rows": (4, torch.uint8, 0, False),
    "w4-groups": (4, torch.uint8, 32, False),
    "w4-groups-zeros": (4, torch.uint8, 64, True),
}


def random_weight(shape, scheme, dtype=torch.float32, scale_dtype=None, seed=0):
    """Every code occurs, and a row's product with unit inputs is of about unit size."""
    bits, code_dtype, group, has_zeros = SCHEMES[scheme]
    *rows, width = shape
    generator, num_groups = torch.Generator().manual_seed(seed), width // (group or width)
    codes = torch.randint(256, (*rows, width * bits // 8), generator=generator, dtype=torch.uint8).view(code_dtype)
    scales = randn(*rows, num_groups, dtype=scale_dtype or dtype, seed=seed, scale=2 ** (2 - bits) * width**-0.5)
    zeros = torch.randint(-8, 8, scales.shape, generator=generator, dtype=torch.int8) if has_zeros else None
    return QuantizedWeight(codes, scales, zeros, bits, dtype)
