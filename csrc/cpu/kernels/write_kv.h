// Rotates one token's heads, and stores its key and value.
#pragma once

#include "cpu/kernels/rows.h"

namespace hf_paged::HF_PAGED_ISA {

// In place.
void rotate(float* head, Rope, int64_t token);

void store_in_slot(const float* key, const float* value, const Cache&, int kv_head, int64_t slot);

}  // namespace hf_paged::HF_PAGED_ISA
