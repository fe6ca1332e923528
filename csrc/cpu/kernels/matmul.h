// Packed activations times weights that are read where they lie.
//
// Every output is the same running sums, added in the same order, for one row or for thousands: a row's result
// does not depend on its neighbours, nor on the number of threads.
#pragma once

#include "cpu/kernels/matmul_tiles.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {

constexpr int kMaxBlockRows = 24 * kTileRows;
// Transposed weights are read across a block, so their blocks are as wide as these two allow.
constexpr int64_t kMaxWideFeatures = 2048, kMaxBlockSums = 32 << 10;

// A part of the output: one task. Its features are `num_runs` runs of `run_length`, which start `run_stride` apart.
struct Block {
  int64_t row, num_rows, feature, run_length, num_runs, run_stride;
};

// Cuts an output into blocks. Consecutive blocks read consecutive weights, against rows that fit in the cache.
//
// With few rows, memory is the limit, and a core draws much more from several long streams than from one. So the
// matrix is cut into stripes, and each block takes a short run from every stripe. What the stripes leave over
// goes in ordinary blocks.
class BlockGrid {
 public:
  // `for_packing` starts every run on a multiple of 8, as PackedRows::put needs.
  BlockGrid() = default;
  BlockGrid(const PackedRows& input, const Linear&, int num_threads, bool for_packing = false);
  int64_t size() const { return row_blocks_ * feature_blocks_; }
  Block operator[](int64_t index) const;

 private:
  void cut_features(int num_threads, bool for_packing, int64_t max_striped_rows);
  void cut_transposed_features(int num_threads);
  void cut_quantized(int num_threads);

  int64_t num_rows_, out_features_, block_rows_, block_features_, row_blocks_, feature_blocks_;
  int64_t stripe_features_ = 0, striped_blocks_ = 0;
};

// Where a block's sums go: `data` is its first row and feature, and its runs start `run_stride` apart.
struct Sums {
  float* data;
  int64_t stride, run_stride;
  bool accumulate;
};

// Calls `visit(row, feature, sums)` at the start of every run in every row.
template <class Visit>
HF_PAGED_INLINE void for_each_run(const Block& block, Sums sums, const Visit& visit) {
  for (int64_t row = 0; row < block.num_rows; ++row) {
    for (int64_t run = 0; run < block.num_runs; ++run) {
      visit(block.row + row, block.feature + run * block.run_stride,
            sums.data + row * sums.stride + run * sums.run_stride);
    }
  }
}

// One thread's working memory.
struct MatmulSpace {
  // Room for this block, in one of two places.
  Sums sums_for(const Block&, int place = 0) const;

  float* panel;  // Also has room for a row of the input.
  float* running_sums;
  float* blocks[2];
};

class MatmulSpaces {
 public:
  MatmulSpaces(Resources, int64_t max_rows, int64_t max_in_features);
  MatmulSpace operator[](int thread) const;

 private:
  ScratchRows<float> panels_, blocks_;
};

// Where a thread will probably read next.
struct Upcoming {
  const void *weights, *scales;
};

inline Upcoming weights_at(const Linear& linear, int64_t feature) {
  const Quantization& quantization = linear.quantization;
  if (!quantization.bits) {
    return {element_at(linear.weight, linear.dtype, linear.transposed ? feature : feature * linear.stride), nullptr};
  }
  return {static_cast<const uint8_t*>(linear.weight) + feature * linear.stride,
          element_at(quantization.scales, quantization.scale_dtype, feature * quantization.scale_stride)};
}

// One block of `linear(input)`, bias included.
void multiply(const PackedRows& input, const Linear&, Block, Sums, Upcoming, const MatmulSpace&);

// The same, into its place in a whole output. Only one of float32 can `accumulate`.
void multiply_into(const PackedRows& input, const Linear&, Block, Rows output, bool accumulate, const MatmulSpace&);

// A loop of the team: the whole of `linear(input)`.
void multiply_all(Worker&, int num_threads, const PackedRows& input, const Linear&, Rows output, bool accumulate,
                  const MatmulSpace&);

// A loop of the team: packs `width` columns of each row.
void pack_all(Worker&, Rows input, int64_t width, const PackedRows& packed, const MatmulSpace&);

}  // namespace hf_paged::HF_PAGED_ISA
