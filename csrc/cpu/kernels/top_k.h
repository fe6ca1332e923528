// The best few of one row of scores.
#pragma once

#include <cstdint>

namespace hf_paged::HF_PAGED_ISA {

// Leaves the ids of the best `k` in `ids`, best first. NaN ranks first, and the lower id among equals.
void choose(const float* logits, int64_t width, int64_t k, int64_t* ids);

float logsumexp(const float* logits, int64_t width, float largest);

}  // namespace hf_paged::HF_PAGED_ISA
