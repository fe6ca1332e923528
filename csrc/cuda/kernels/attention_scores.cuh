// Turns a row's products of query and key into scores: the scale, the soft cap, ALiBi and the mask.
#pragma once

#include <cmath>

#include "cuda/kernels/attention_work.cuh"

namespace hf_paged::cuda {

constexpr float kLog2E = 1.4426950408889634f;  // Scores are kept in base 2.

struct RowScorer {
  int position;
  int visible_begin, visible_end;
  float alibi_slope;

  __device__ __forceinline__ static RowScorer for_row(const Scoring& scoring, const Work& work, int row) {
    const float slope = scoring.alibi_slopes ? __ldg(scoring.alibi_slopes + work.head(row)) * kLog2E : 0;
    return {work.position(row), first_visible(scoring, work.position(row)), work.visible_end(row), slope};
  }

  // `product(i)` is a reference to the product with the key at `key_position(i)`, which its score replaces.
  // Each option has a loop of its own, so that a layer without it pays for one branch only.
  template <int kCount, typename Product, typename KeyPosition>
  __device__ __forceinline__ void score(const Scoring& scoring, Product product, KeyPosition key_position) const {
    float scale = scoring.scale;
    if (scoring.soft_cap != 0) {
      const float inner_scale = __fdividef(scale, scoring.soft_cap);
#pragma unroll
      for (int i = 0; i < kCount; ++i) product(i) = tanhf(product(i) * inner_scale);
      scale = scoring.soft_cap;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_visible = key_position(i) >= visible_begin && key_position(i) < visible_end;
      product(i) = is_visible ? product(i) * (scale * kLog2E) : -INFINITY;
    }
    if (scoring.alibi_slopes) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) product(i) += alibi_slope * (key_position(i) - position);
    }
  }
};

}  // namespace hf_paged::cuda
