// A few query rows against one span of the context: scores, running softmax, weighted values.
//
// Each sum has one lane and one order whatever the tile's shape, so a row's result does not depend on its neighbours.
#pragma once

#include "cpu/kernels/pages.h"

namespace hf_paged::HF_PAGED_ISA {

constexpr int kSpanPages = 8, kSpanTokens = kSpanPages * kPageTokens;
constexpr int kMaxTileRows = 6;
static_assert(kSegmentTokens % kSpanTokens == 0);

// A softmax over part of a context, relative to its largest score so far.
struct alignas(kCacheLineBytes) Softmax {
  float weighted_values[kMaxHeadDim];
  Floats weight_sums;
  float largest;
};

// One head of one query. `query` holds the Product's operand type, as `scores` does once they have become weights.
struct AttentionRow {
  float query[kMaxHeadDim];
  float scores[kSpanTokens];
  Softmax segment, total;
  int64_t begin, end;  // As in its Query.
  float alibi_slope;
};

// Up to kSpanTokens of context, in full pages whose values are a whole number of vectors wide.
template <class T>
struct Span {
  int64_t scales_offset() const { return values_offset + kPageTokens * value_width; }

  const T* keys[kSpanPages];
  const T* upcoming_keys[kSpanPages];  // What to prefetch.
  int64_t values_offset, start;
  int key_dim, value_width;
};

// Folds the span into each row's `segment`. Every row sees some of the span, and only the pages that they see are read.
template <class T>
void attend_to_span(AttentionRow* rows, int64_t num_rows, const Span<T>&, const AttentionParams&);

}  // namespace hf_paged::HF_PAGED_ISA
