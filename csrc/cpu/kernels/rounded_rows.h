// Activations, rounded to 8 bits for quantized weights.
//
// Every 32 columns of a row have a scale of their own: a few features of a language model are hundreds of times as
// large as the rest, and one scale for the row would round the rest away.
#pragma once

#include "cpu/kernels/rows.h"

namespace hf_paged::HF_PAGED_ISA {

struct RoundedGroup {
  // For 4-bit weights, each eight are stored as the four that meet the low halves of bytes, and then the other four.
  int8_t values[kGroupColumns];
  float scale, sum;  // `sum` is that of `values`.
  int32_t offset;    // What makes a product with unsigned codes the product with their values.
};

// `values` are kGroupColumns of a row, for weights of this many bits.
void round_group(const float* values, int bits, RoundedGroup&);

}  // namespace hf_paged::HF_PAGED_ISA
