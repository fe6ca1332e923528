// Rounded activations times quantized weights, which are read where they lie.
//
// A group of columns of a panel's rows is transposed into registers, so that a lane is a feature, and then meets every
// row of the block. A group's sum is an exact integer, and the groups are added in order, so a row's result depends
// neither on its neighbours nor on the instructions that multiply the bytes.
#pragma once

#include "cpu/kernels/matmul.h"

namespace hf_paged::HF_PAGED_ISA {

constexpr int64_t kMaxQuantizedRows = 96;  // Of a block. Their running sums stay in the first-level cache.

// `multiply`, for quantized weights. The source is compiled twice, and the second needs `has_byte_dot`.
void multiply_quantized(const PackedRows& input, const Linear&, const Block&, Sums, Upcoming, const MatmulSpace&);
void multiply_quantized_with_dot(const PackedRows& input, const Linear&, const Block&, Sums, Upcoming,
                                 const MatmulSpace&);

}  // namespace hf_paged::HF_PAGED_ISA
