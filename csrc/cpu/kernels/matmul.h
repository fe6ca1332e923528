// Packed activations times weights that are read where they lie.
//
// Every output is the same four running sums, added in the same order, for one row or for thousands: a row's result
// does not depend on its neighbours, nor on the number of threads.
#pragma once

#include "cpu/kernels/packed_rows.h"

namespace hf_paged::HF_PAGED_ISA {

constexpr int kMaxBlockRows = 24 * kTileRows, kMaxBlockFeatures = 64;

// A part of the output: one task.
struct Block {
  int64_t row, num_rows, feature, num_features;
};

// Cuts an output into blocks. Consecutive blocks read consecutive weights, against rows that fit in the cache.
class BlockGrid {
 public:
  BlockGrid(const PackedRows& input, int64_t out_features, int num_threads);
  int64_t size() const { return row_blocks_ * feature_blocks_; }
  Block operator[](int64_t index) const;

 private:
  int64_t num_rows_, out_features_, block_rows_, block_features_, row_blocks_, feature_blocks_;
};

// Where a block's sums go: `data` is its first row and feature.
struct Sums {
  float* data;
  int64_t stride;
  bool accumulate;
};

// One thread's working memory.
struct MatmulSpace {
  float* panel;
  Sums first, second;  // Room for a block each.
};

class MatmulSpaces {
 public:
  MatmulSpaces(Resources, int64_t max_in_features);
  MatmulSpace operator[](int thread) const;

 private:
  ScratchRows<float> panels_, blocks_;
};

inline const void* weights_at(const Linear& linear, int64_t feature) {
  return element_at(linear.weight, linear.dtype, feature * linear.in_features);
}

// One block of `linear(input)`, bias included. `upcoming` is the weights that this thread will probably read next.
void multiply(const PackedRows& input, const Linear&, Block, Sums, const void* upcoming, const MatmulSpace&);

// The same, into its place in a whole output of float32.
void multiply_into(const PackedRows& input, const Linear&, Block, Rows output, bool accumulate, const MatmulSpace&);

}  // namespace hf_paged::HF_PAGED_ISA
