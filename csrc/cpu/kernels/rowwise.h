// Norms and activations, a row at a time.
#pragma once

#include "cpu/kernels/rows.h"

namespace hf_paged::HF_PAGED_ISA {

// `output` may be `input`. `input` is read in whole vectors.
void normalize(const float* input, int64_t width, const Norm&, float* output);

}  // namespace hf_paged::HF_PAGED_ISA
