#include "cpu/kernels/attention_tiles.h"

#include "cpu/kernels/activations.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

constexpr int kVectorsPerPage = kPageTokens / kLanes;

// The most vectors of sums for each row that leave registers for the operands.
template <int kRows>
constexpr int kWidest = kRegisters == 32 || kRows <= 3 ? 4 : 2;

// Without the BF16 instructions, the two terms in a lane are multiplied one after the other.
template <class T>
constexpr int kPhases = Product<T>::kPaired ? 1 : kDepth<T>;

// Tokens, counted from the start of a span.
struct Range {
  int begin, end;
};

// Which of a lane's two terms count. A slot that no row sees may hold NaN, which a zero weight would not hide.
enum class Terms { both, first, second };

template <class T>
HF_PAGED_INLINE Floats load_cached(const T* source, int phase, Terms terms) {
  if constexpr (kDepth<T> == 1) return load(source);
  const Words pairs = read<Words>(source);
  if constexpr (Product<T>::kPaired) {
    return Floats(terms == Terms::both ? pairs : terms == Terms::first ? pairs & 0xffff : high_halves(pairs));
  }
  return Floats(phase ? high_halves(pairs) : pairs << 16);
}

// sums[r][v] += factors[r][term] * cached[v], for the kDepth terms of a lane. The rows' factors are an AttentionRow
// apart. Prefetches the same places `ahead` bytes on.
template <class T, int kRows, int kVectors>
HF_PAGED_INLINE void multiply_step(Floats (&sums)[kRows][kVectors], const float* factors,
                                   const T* const (&cached)[kVectors], int64_t ahead, Terms terms = Terms::both) {
  // A line's worth of int8 keys would lie in several pages.
  constexpr int kVectorsPerLine = kHasScales<T> ? kVectorsPerPage : kCacheLineBytes / (kLanes * kDepth<T> * sizeof(T));
  constexpr int kRowStride = sizeof(AttentionRow) / sizeof(float);
  HF_PAGED_UNROLL for (int v = 0; v < kVectors; v += kVectorsPerLine) prefetch(uintptr_t(cached[v]) + ahead);
  HF_PAGED_UNROLL for (int phase = 0; phase < kPhases<T>; ++phase) {
    if (kPhases<T> > 1 && terms == (phase ? Terms::first : Terms::second)) continue;
    add_outer_product<T>(
        sums,
        [&](int r) __attribute__((always_inline)) { return splat(read<float>(factors + r * kRowStride + phase)); },
        [&](int v) __attribute__((always_inline)) { return load_cached(cached[v], phase, terms); });
  }
}

// Scores for the vectors of tokens from `first`, which starts a page, to `end`. Prefetches their values.
template <class T, int kRows, int kVectors>
void score(AttentionRow* rows, const Span<T>& span, int first, int end) {
  for (; first + kVectors <= end; first += kVectors) {
    Floats sums[kRows][kVectors] = {};
    const T* keys[kVectors];
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
      // A tile that is wider than a page starts on one.
      const int within_page = (kVectors < kVectorsPerPage ? first + v : v) % kVectorsPerPage;
      keys[v] = span.keys[first / kVectorsPerPage + v / kVectorsPerPage] + within_page * kLanes * kDepth<T>;
      if (kHasScales<T> && !within_page) prefetch(uintptr_t(keys[v] + span.scales_offset()));
    }
    const int64_t ahead = span.values_offset * sizeof(T);
    const float *query = rows->query, *query_end = query + span.key_dim / kDepth<T> * kPhases<T>;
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

// Adds the weighted values of `tokens` to the vectors of features from `first` on. Prefetches the upcoming keys.
template <class T, int kRows, int kVectors>
void weigh_values(AttentionRow* rows, const Span<T>& span, int first, Range tokens) {
  const int end = span.value_width / kLanes;
  const int64_t stride = span.value_width * kDepth<T>;
  for (; first + kVectors <= end; first += kVectors) {
    Floats sums[kRows][kVectors];
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) {
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load(rows[r].segment.weighted_values + (first + v) * kLanes);
      }
    }
    const T* const* page = span.keys + tokens.begin / kPageTokens;
    const float* weights = rows->scores + tokens.begin / kDepth<T> * kPhases<T>;
    const int64_t offset = span.values_offset + first * kLanes * kDepth<T>;
    const T* values = *page + offset + tokens.begin % kPageTokens / kDepth<T> * stride;
    const auto step = [&](int64_t ahead, Terms terms) __attribute__((always_inline)) {
      const T* vectors[kVectors];
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = values + v * kLanes * kDepth<T>;
      multiply_step(sums, weights, vectors, ahead, terms);
    };
    if (tokens.begin % kDepth<T>) {
      step(0, Terms::second);
      weights += kPhases<T>;
      values += stride;
    }
    constexpr int kPageWeights = kPageTokens / kDepth<T> * kPhases<T>;
    const float* const weights_end = rows->scores + tokens.end / kDepth<T> * kPhases<T>;
    const float* page_end = rows->scores + (tokens.begin / kPageTokens + 1) * kPageWeights;
    for (const T* const* last_page = span.keys + (tokens.end - 1) / kPageTokens;; page_end += kPageWeights) {
      const int64_t ahead = uintptr_t(span.upcoming_keys[page - span.keys]) - uintptr_t(*page + span.values_offset);
      const float* const stop = page == last_page ? weights_end : page_end;
      for (; weights != stop; weights += kPhases<T>, values += stride) step(ahead, Terms::both);
      if (page == last_page) break;
      values = *++page + offset;
    }
    if (tokens.end % kDepth<T>) step(0, Terms::first);
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) {
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(rows[r].segment.weighted_values + (first + v) * kLanes, sums[r][v]);
      }
    }
  }
  if constexpr (kVectors > 1) {
    if (first < end) weigh_values<T, kRows, kVectors / 2>(rows, span, first, tokens);
  }
}

// Scales a row's scores for a tile's `tokens`, with all that only some layers ask for.
[[gnu::noinline]] void adjust_scores(AttentionRow& row, Range seen, Range tokens, int64_t span_start,
                                     const AttentionParams& params) {
  const float cap = params.soft_cap, scale = cap ? params.scale / cap : params.scale, slope = row.alibi_slope;
  for (int i = tokens.begin & -kLanes; i < tokens.end; i += kLanes) {
    Floats scores = load(row.scores + i) * scale;
    if (cap) scores = tanh(scores) * cap;
    if (slope) scores += slope * (lane_numbers() + float(span_start + i - (row.end - 1)));
    store(row.scores + i, lane_numbers() < float(seen.begin - i) ? splat(-kInfinity) : scores);
  }
}

// Turns a row's scores for a tile's `tokens` into weights: zero after those that it has `seen`.
template <class Operand>
[[gnu::noinline]] void weights_from_scores(AttentionRow& row, Range seen, Range tokens, int value_width, float scale) {
  Softmax& softmax = row.segment;
  const int first = tokens.begin & -kLanes;
  Floats largest = splat(softmax.largest);
  for (int i = first; i < tokens.end; i += kLanes) {
    Floats scores = load(row.scores + i) * scale;
    if (i + kLanes > seen.end) scores = keep_first(scores, seen.end - i, -kInfinity);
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
  for (int i = first; i < tokens.end; i += kLanes) {
    const Floats weights = exp_nonpositive(load(row.scores + i) - peak);
    sums += weights;
    store(reinterpret_cast<Operand*>(row.scores) + i, weights);
  }
  softmax.largest = peak;
  softmax.weight_sums = sums;
}

// Multiplies the rows' scores by their keys' scales, or their weights by their values'.
template <class T, int kRows>
HF_PAGED_INLINE void apply_scales(AttentionRow* rows, const Span<T>& span, Range tokens, bool of_values) {
  for (int i = tokens.begin & -kLanes; kHasScales<T> && i < tokens.end; i += kLanes) {
    const auto* page = reinterpret_cast<const BFloat16*>(span.keys[i / kPageTokens] + span.scales_offset());
    const Floats scales = load(page + of_values * kPageTokens + i % kPageTokens);
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) store(rows[r].scores + i, load(rows[r].scores + i) * scales);
  }
}

template <class T, int kRows>
void attend_tile(AttentionRow* rows, int64_t num_rows, const Span<T>& span, const AttentionParams& params) {
  if constexpr (kRows > 1) {
    if (num_rows < kRows) return attend_tile<T, kRows - 1>(rows, num_rows, span, params);
  }
  Range seen[kRows], tokens{kSpanTokens, 0};
  for (int r = 0; r < kRows; ++r) {
    seen[r] = {int(max(rows[r].begin - span.start, 0)), int(min(rows[r].end - span.start, kSpanTokens))};
    tokens = {int(min(tokens.begin, seen[r].begin)), int(max(tokens.end, seen[r].end))};
  }
  score<T, kRows, kWidest<kRows>>(rows, span, tokens.begin / kPageTokens * kVectorsPerPage,
                                  ceil_div(tokens.end, kLanes));
  apply_scales<T, kRows>(rows, span, tokens, false);
  for (int r = 0; r < kRows; ++r) {
    const bool is_plain = !params.soft_cap && !params.alibi_slopes && !seen[r].begin;
    if (!is_plain) adjust_scores(rows[r], seen[r], tokens, span.start, params);
    weights_from_scores<typename Product<T>::Operand>(rows[r], seen[r], tokens, span.value_width,
                                                      is_plain ? params.scale : 1);
  }
  apply_scales<T, kRows>(rows, span, tokens, true);
  weigh_values<T, kRows, kWidest<kRows>>(rows, span, 0, tokens);
}

}  // namespace

template <class T>
void attend_to_span(AttentionRow* rows, int64_t num_rows, const Span<T>& span, const AttentionParams& params) {
  // Tiles of even heights: a lone last row would run at a fraction of the speed.
  for (int64_t tiles_left = ceil_div(num_rows, kMaxTileRows); tiles_left; --tiles_left) {
    const int64_t height = ceil_div(num_rows, tiles_left);
    attend_tile<T, kMaxTileRows>(rows, height, span, params);
    rows += height;
    num_rows -= height;
  }
}

template void attend_to_span(AttentionRow*, int64_t, const Span<int8_t>&, const AttentionParams&);
template void attend_to_span(AttentionRow*, int64_t, const Span<float>&, const AttentionParams&);
template void attend_to_span(AttentionRow*, int64_t, const Span<BFloat16>&, const AttentionParams&);
template void attend_to_span(AttentionRow*, int64_t, const Span<Float16>&, const AttentionParams&);

}  // namespace hf_paged::HF_PAGED_ISA
