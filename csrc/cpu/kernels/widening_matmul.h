// The matmul for bfloat16 weights on AVX-512 without its BF16 instructions, where each weight must first become a
// float32, and that takes the same execution ports as the products do.
//
// A vector holds a quad from each of four weight rows, and a quad of one row's activations is repeated against it. So
// one conversion serves four features, and no lane idles when there are few rows. The first tile leaves the converted
// panel behind for the others.
#pragma once

#include "cpu/kernels/matmul.h"

namespace hf_paged::HF_PAGED_ISA {

#if HF_PAGED_LANES == 16 && !defined(HF_PAGED_BF16_DOT)
#define HF_PAGED_WIDENING_MATMUL

inline bool is_widened(const Linear& linear) {
  const bool is_whole = linear.in_features % kStepColumns == 0 && linear.out_features % kPanelFeatures == 0;
  return linear.dtype == Dtype::bfloat16 && !linear.transposed && is_whole;
}
#else
inline bool is_widened(const Linear&) { return false; }
#endif

// A wide matrix is multiplied in parts of this many columns, so that the rows fit the cache. Each part starts on a
// cache line, and has sums of its own.
inline int64_t part_columns(const Linear& linear) {
  constexpr int64_t kMaxColumns = 2560;
  return round_up(ceil_div(linear.in_features, ceil_div(linear.in_features, kMaxColumns)), kCacheLineBytes / 2);
}

// `multiply`, for weights that are widened.
void multiply_widening(const PackedRows& input, const Linear&, const Block&, Sums, const void* upcoming,
                       const MatmulSpace&);

}  // namespace hf_paged::HF_PAGED_ISA
