// The matmul for weights whose out dimension is the dense one, as GPT-2 stores them.
//
// Here a vector holds consecutive features, and one term of an activation is broadcast against it. Each output is one
// running sum in one lane, over the terms in order. A term is a column, or two where bfloat16 is multiplied in pairs.
#pragma once

#include "cpu/kernels/matmul.h"

namespace hf_paged::HF_PAGED_ISA {

// A strip is the features whose sums stay in registers.
constexpr int kStripVectors = 2, kStripFeatures = kStripVectors * kLanes;
// For many rows, this many terms of a strip are converted at a time.
constexpr int kStagedTerms = 64;

// The block has one run.
void multiply_transposed(const PackedRows& input, const Linear&, const Block&, Sums, const MatmulSpace&);

}  // namespace hf_paged::HF_PAGED_ISA
