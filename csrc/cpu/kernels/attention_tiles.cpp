#include "cpu/kernels/attention_tiles.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

constexpr int kVectorsPerPage = kPageTokens / kLanes;

// The most vectors of sums for each row that leave registers for the operands.
template <int kRows>
constexpr int kWidest = kRegisters == 32 || kRows <= 3 ? 4 : 2;

// Without the BF16 instructions, the two terms in a lane are multiplied one after the other.
template <class T>
constexpr int kPhases = Product<T>::kPaired ? 1 : kDepth<T>;

// `first_only` hides the second term of each lane: an unwritten slot may hold NaN, which a zero weight would not hide.
template <class T>
HF_PAGED_INLINE Floats load_cached(const T* source, int phase, bool first_only) {
  if constexpr (kDepth<T> == 1) return load(source);
  const Words pairs = read<Words>(source);
  if constexpr (Product<T>::kPaired) return Floats(first_only ? pairs & 0xffff : pairs);
  return Floats(phase ? high_halves(pairs) : pairs << 16);
}

// sums[r][v] += factors[r][term] * cached[v], for the kDepth terms of a lane. The rows' factors are an AttentionRow
// apart. Prefetches the same places `ahead` bytes on.
template <class T, int kRows, int kVectors>
HF_PAGED_INLINE void multiply_step(Floats (&sums)[kRows][kVectors], const float* factors,
                                   const T* const (&cached)[kVectors], int64_t ahead, bool first_only = false) {
  constexpr int kVectorsPerLine = kCacheLineBytes / (kLanes * kDepth<T> * sizeof(T));
  constexpr int kRowStride = sizeof(AttentionRow) / sizeof(float);
  HF_PAGED_UNROLL for (int v = 0; v < kVectors; v += kVectorsPerLine) prefetch(uintptr_t(cached[v]) + ahead);
  HF_PAGED_UNROLL for (int phase = 0; phase < kPhases<T>; ++phase) {
    if (phase && first_only) break;
    add_outer_product<T>(
        sums,
        [&](int r) __attribute__((always_inline)) { return splat(read<float>(factors + r * kRowStride + phase)); },
        [&](int v) __attribute__((always_inline)) { return load_cached(cached[v], phase, first_only); });
  }
}

// Scores for the vectors of tokens from `first` to `end`. Prefetches their values.
template <class T, int kRows, int kVectors>
void score(AttentionRow* rows, const Span<T>& span, int first, int end) {
  for (; first + kVectors <= end; first += kVectors) {
    Floats sums[kRows][kVectors] = {};
    const T* keys[kVectors];
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
      // A tile that is wider than a page starts on one.
      const int within_page = (kVectors < kVectorsPerPage ? first + v : v) % kVectorsPerPage;
      keys[v] = span.keys[first / kVectorsPerPage + v / kVectorsPerPage] + within_page * kLanes * kDepth<T>;
    }
    const int64_t ahead = span.values_offset * sizeof(T);
    const float *query = rows->query, *query_end = query + span.head_dim / kDepth<T> * kPhases<T>;
    for (; query != query_end; query += kPhases<T>) {
      multiply_step(sums, query, keys, ahead);
      HF_PAGED_UNROLL for (const T*& key : keys) key += kPageTokens * kDepth<T>;
    }
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) {
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) store(rows[r].scores + (first + v) * kLanes, sums[r][v]);
    }
  }
  if constexpr (kVectors > 1) {
    if (first < end) score<T, kRows, kVectors / 2>(rows, span, first, end);
  }
}

// Adds the weighted values of `num_tokens` to the vectors of features from `first` on. Prefetches the upcoming keys.
template <class T, int kRows, int kVectors>
void weigh_values(AttentionRow* rows, const Span<T>& span, int first, int num_tokens) {
  const int end = span.value_width / kLanes;
  const int64_t stride = span.value_width * kDepth<T>;
  for (; first + kVectors <= end; first += kVectors) {
    Floats sums[kRows][kVectors];
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) {
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load(rows[r].segment.weighted_values + (first + v) * kLanes);
      }
    }
    const float* weights = rows->scores;
    const T* values = nullptr;
    const auto step = [&](int64_t ahead, bool first_only) __attribute__((always_inline)) {
      const T* vectors[kVectors];
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = values + v * kLanes * kDepth<T>;
      multiply_step(sums, weights, vectors, ahead, first_only);
    };
    for (int page = 0; page * kPageTokens < num_tokens; ++page) {
      values = span.keys[page] + span.values_offset;
      const int64_t ahead = uintptr_t(span.upcoming_keys[page]) - uintptr_t(values);
      const float* page_end = weights + min(kPageTokens, num_tokens - page * kPageTokens) / kDepth<T> * kPhases<T>;
      for (values += first * kLanes * kDepth<T>; weights != page_end; weights += kPhases<T>, values += stride) {
        step(ahead, false);
      }
    }
    if (num_tokens % kDepth<T>) step(0, true);
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) {
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(rows[r].segment.weighted_values + (first + v) * kLanes, sums[r][v]);
      }
    }
  }
  if constexpr (kVectors > 1) {
    if (first < end) weigh_values<T, kRows, kVectors / 2>(rows, span, first, num_tokens);
  }
}

// Turns a row's first `num_scores` into weights: zero for all but the first `num_visible`.
template <class Operand>
[[gnu::noinline]] void weights_from_scores(AttentionRow& row, int num_visible, int num_scores, int value_width,
                                           float scale) {
  Softmax& softmax = row.segment;
  Floats largest = splat(softmax.largest);
  for (int i = 0; i < num_scores; i += kLanes) {
    Floats scores = load(row.scores + i) * scale;
    if (i + kLanes > num_visible) scores = keep_first(scores, num_visible - i, -kInfinity);
    store(row.scores + i, scores);
    largest = max(scores, largest);
  }
  const float peak = max_of(largest);
  Floats sums = softmax.weight_sums;
  if (peak > softmax.largest && softmax.largest != -kInfinity) {
    const Floats shrink = exp_nonpositive(splat(softmax.largest - peak));
    sums *= shrink;
    for (int i = 0; i < value_width; i += kLanes) {
      store(softmax.weighted_values + i, load(softmax.weighted_values + i) * shrink);
    }
  }
  for (int i = 0; i < num_scores; i += kLanes) {
    const Floats weights = exp_nonpositive(load(row.scores + i) - peak);
    sums += weights;
    store(reinterpret_cast<Operand*>(row.scores) + i, weights);
  }
  softmax.largest = peak;
  softmax.weight_sums = sums;
}

template <class T, int kRows>
void attend_tile(AttentionRow* rows, int64_t num_rows, const Span<T>& span, float scale) {
  if constexpr (kRows > 1) {
    if (num_rows < kRows) return attend_tile<T, kRows - 1>(rows, num_rows, span, scale);
  }
  const auto visible = [&](int r) { return min(rows[r].visible - span.start, kSpanTokens); };
  int num_tokens = 0;
  for (int r = 0; r < kRows; ++r) num_tokens = max(num_tokens, visible(r));
  score<T, kRows, kWidest<kRows>>(rows, span, 0, ceil_div(num_tokens, kLanes));
  for (int r = 0; r < kRows; ++r) {
    weights_from_scores<typename Product<T>::Operand>(rows[r], visible(r), num_tokens, span.value_width, scale);
  }
  weigh_values<T, kRows, kWidest<kRows>>(rows, span, 0, num_tokens);
}

}  // namespace

template <class T>
void attend_to_span(AttentionRow* rows, int64_t num_rows, const Span<T>& span, float scale) {
  // Tiles of even heights: a lone last row would run at a fraction of the speed.
  for (int64_t tiles_left = ceil_div(num_rows, kMaxTileRows); tiles_left; --tiles_left) {
    const int64_t height = ceil_div(num_rows, tiles_left);
    attend_tile<T, kMaxTileRows>(rows, height, span, scale);
    rows += height;
    num_rows -= height;
  }
}

template void attend_to_span(AttentionRow*, int64_t, const Span<float>&, float);
template void attend_to_span(AttentionRow*, int64_t, const Span<BFloat16>&, float);
template void attend_to_span(AttentionRow*, int64_t, const Span<Float16>&, float);

}  // namespace hf_paged::HF_PAGED_ISA
