// The inner loops of the matmul: a panel of weight rows against a tile of packed activations.
#pragma once

#include "cpu/kernels/packed_rows.h"

namespace hf_paged::HF_PAGED_ISA {

// A panel is the weight rows that are read from memory once, and then meet every tile of a block.
constexpr int kPanelFeatures = 8;
constexpr int kMaxBlockFeatures = 64;

// A steady trickle of prefetches that brings in the next panel while this one is multiplied: one for each cache line of
// weights that is read. They go `gap` apart from `address` on, or if `is_striped` along rows that are `gap` apart.
struct Lookahead {
  uintptr_t address, gap;
  bool is_striped;
};

template <class T>
struct Panel {
  const T* weights;
  int64_t stride;
  Lookahead lookahead;
};

// A feature's four running sums for every row of a tile, a quad of lanes to a row.
struct FeatureSums {
  Floats vectors[kTileVectors];
};

// The tile that starts at `row`. The panel's features go to `sums`, `spacing` apart.
template <class T>
void multiply_tile(const PackedRows& input, int64_t row, Panel<T>&, FeatureSums* sums, int64_t spacing);

}  // namespace hf_paged::HF_PAGED_ISA
