#include "cpu/kernels/matmul_tiles.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// When a panel takes several passes, they go over this much of a tile at a time, so that it stays in the first-level
// cache.
constexpr int64_t kChunkBytes = 28 << 10;

template <class T>
constexpr int kStepQuads = Product<T>::kPaired ? 1 : 2;
template <class T>
constexpr int kLineElements = kCacheLineBytes / sizeof(T);

template <class T>
HF_PAGED_INLINE Floats repeat_weights(const T* weights, int quad) {
  if constexpr (Product<T>::kPaired) return repeat_quad(reinterpret_cast<const float*>(weights), 0);
  return repeat_quad(weights, quad);
}

// Adds the products of kStepColumns columns.
template <class T, int kFeatures, int kVectors>
HF_PAGED_INLINE void multiply_step(Floats (&sums)[kFeatures][kVectors], const Quad* tile, const T* weights,
                                   int64_t stride) {
  HF_PAGED_UNROLL for (int quad = 0; quad < kStepQuads<T>; ++quad) {
    add_outer_product<T>(
        sums, [&](int f) __attribute__((always_inline)) { return repeat_weights(weights + f * stride, quad); },
        [&](int v) __attribute__((always_inline)) { return read<Floats>(tile + (quad * kVectors + v) * kQuads); });
  }
}

// Columns `begin` to `end` of some of a panel's features, from `feature` on.
template <class T, int kFeatures, int kVectors>
HF_PAGED_INLINE void multiply_pass(const Quad* tile, int64_t begin, int64_t end, Panel<T>& panel, int feature,
                                   FeatureSums* results, int64_t spacing) {
  constexpr int kTileStep = kStepQuads<T> * kVectors * kQuads;
  results += feature * spacing;
  Floats sums[kFeatures][kVectors] = {};
  if (begin) {
    HF_PAGED_UNROLL for (int f = 0; f < kFeatures; ++f) {
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) sums[f][v] = results[f * spacing].vectors[v];
    }
  }
  const int64_t stride = panel.stride;
  auto [ahead, gap, is_striped] = panel.lookahead;
  if (is_striped) ahead += feature * gap + begin * sizeof(T);
  const uintptr_t step = is_striped ? kCacheLineBytes : kFeatures * gap;
  tile += begin / kStepColumns * kTileStep;
  const T *weights = panel.weights + feature * stride + begin, *weights_end = weights + (end - begin);
  constexpr int kLineSteps = kLineElements<T> / kStepColumns;
  for (const T* lines_end = weights + ((end - begin) & -kLineElements<T>); weights != lines_end; ahead += step) {
    HF_PAGED_UNROLL for (int f = 0; f < kFeatures; ++f) prefetch(ahead + f * gap);
    HF_PAGED_UNROLL for (int i = 0; i < kLineSteps; ++i) {
      multiply_step(sums, tile + i * kTileStep, weights + i * kStepColumns, stride);
    }
    tile += kLineSteps * kTileStep;
    weights += kLineElements<T>;
    asm("" : "+r"(tile), "+r"(weights));  // Or the compiler keeps a pointer for every load, and spills them.
  }
  for (; weights != weights_end; weights += kStepColumns, tile += kTileStep) multiply_step(sums, tile, weights, stride);
  if (!is_striped) panel.lookahead.address = ahead;
  HF_PAGED_UNROLL for (int f = 0; f < kFeatures; ++f) {
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) results[f * spacing].vectors[v] = sums[f][v];
  }
}

// The features of a pass: the fewest passes of even widths whose sums leave registers for the operands, and one
// for converting them.
constexpr int pass_features(int vectors) {
  int features = kPanelFeatures;
  while (features * vectors + min(features, vectors) + 2 > kRegisters) --features;
  return ceil_div(kPanelFeatures, ceil_div(kPanelFeatures, features));
}

template <class T, int kVectors>
[[gnu::noinline]] void multiply_in_passes(const Quad* tile, int64_t width, Panel<T>& panel, FeatureSums* sums,
                                          int64_t spacing) {
  constexpr int kFeatures = pass_features(kVectors), kLeft = kPanelFeatures % kFeatures;
  constexpr int64_t kChunkColumns = kChunkBytes / (kVectors * kQuads * sizeof(typename Product<T>::Operand));
  const int64_t num_chunks = kFeatures == kPanelFeatures ? 1 : ceil_div(width, kChunkColumns);
  const int64_t chunk = num_chunks > 1 ? round_up(ceil_div(width, num_chunks), kLineElements<T>) : width;
  for (int64_t begin = 0; begin < width; begin += chunk) {
    const int64_t end = min(begin + chunk, width);
    for (int f = 0; f < kPanelFeatures - kLeft; f += kFeatures) {
      multiply_pass<T, kFeatures, kVectors>(tile, begin, end, panel, f, sums, spacing);
    }
    if constexpr (kLeft != 0) {
      multiply_pass<T, kLeft, kVectors>(tile, begin, end, panel, kPanelFeatures - kLeft, sums, spacing);
    }
  }
}

#ifdef HF_PAGED_WIDEN_ROW_PAIRS
// A lone row would leave half of each vector idle, and then arithmetic, not memory, sets the pace. So here the halves
// take two features. The sums and their order are those of multiply_step.
[[gnu::noinline]] void multiply_lone_row(const Quad* tile, int64_t width, const Panel<BFloat16>& panel,
                                         FeatureSums* results, int64_t spacing) {
  constexpr int kPairs = kPanelFeatures / 2;
  Floats sums[kPairs] = {};
  const BFloat16* weights = panel.weights;
  const int64_t stride = panel.stride;
  auto [ahead, gap, is_striped] = panel.lookahead;  // No tile follows this one.
  const uintptr_t step = is_striped ? kCacheLineBytes : kPanelFeatures * gap;
  for (int64_t i = 0; i < width; i += kStepColumns, tile += 2 * kQuads) {
    if (i % kLineElements<BFloat16> == 0) {
      HF_PAGED_UNROLL for (int f = 0; f < kPanelFeatures; ++f) prefetch(ahead + f * gap);
      ahead += step;
    }
    const Floats early = repeat_quad(reinterpret_cast<const float*>(tile), 0);
    const Floats late = repeat_quad(reinterpret_cast<const float*>(tile + kQuads), 0);
    HF_PAGED_UNROLL for (int f = 0; f < kPairs; ++f) {
      const QuadPairs pairs = widen_row_pair(weights + f * stride + i, weights + (f + kPairs) * stride + i);
      sums[f] = mul_add(pairs.late, late, mul_add(pairs.early, early, sums[f]));
    }
  }
  HF_PAGED_UNROLL for (int f = 0; f < kPairs; ++f) {
    results[f * spacing].vectors[0] = sums[f];
    results[(f + kPairs) * spacing].vectors[0] = swap_halves(sums[f]);
  }
}
#endif

template <class T, int kVectors>
HF_PAGED_INLINE void multiply_vectors(int vectors, const Quad* tile, int64_t width, Panel<T>& panel, FeatureSums* sums,
                                      int64_t spacing) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_vectors<T, kVectors - 1>(vectors, tile, width, panel, sums, spacing);
  }
  multiply_in_passes<T, kVectors>(tile, width, panel, sums, spacing);
}

}  // namespace

template <class T>
void multiply_tile(const PackedRows& input, int64_t row, Panel<T>& panel, FeatureSums* sums, int64_t spacing) {
#ifdef HF_PAGED_WIDEN_ROW_PAIRS
  if constexpr (__is_same(T, BFloat16)) {
    if (row + 1 == input.num_rows) return multiply_lone_row(input.tile(row), input.width, panel, sums, spacing);
  }
#endif
  multiply_vectors<T, kTileVectors>(input.tile_vectors(row), input.tile(row), input.width, panel, sums, spacing);
}

template void multiply_tile(const PackedRows&, int64_t, Panel<float>&, FeatureSums*, int64_t);
template void multiply_tile(const PackedRows&, int64_t, Panel<BFloat16>&, FeatureSums*, int64_t);
template void multiply_tile(const PackedRows&, int64_t, Panel<Float16>&, FeatureSums*, int64_t);

}  // namespace hf_paged::HF_PAGED_ISA
