#include "cpu/kernels/transposed_matmul.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// The most rows whose sums fit in the registers.
constexpr int kMaxHeight = kLanes == 8 ? kTileRows / 2 : kTileRows;
// With few rows, this many rows of the weights are read side by side, each as a stream across the whole block.
constexpr int kDirectColumns = 16;
// Past this many passes over a strip, it is cheaper to convert it once than in every pass.
constexpr int kMaxDirectPasses = kLanes == 16 ? 2 : 4;

template <class T>
constexpr int kTermColumns = Product<T>::kPaired ? 2 : 1;

struct Strip {
  Floats vectors[kStripVectors];
};

// `load_column(i)` gives the weights of the term's i-th column.
template <class T, class LoadColumn>
HF_PAGED_INLINE Floats load_term(const LoadColumn& load_column) {
  if constexpr (Product<T>::kPaired) return Floats(Words(load_column(0)) >> 16 | Words(load_column(1)));
  return load_column(0);
}

// Weights where they lie.
template <class T>
struct Direct {
  const T* weights;
  int64_t stride;

  HF_PAGED_INLINE Floats vector(int v) const {
    return load_term<T>([&](int i) __attribute__((always_inline)) { return load(weights + i * stride + v * kLanes); });
  }
  HF_PAGED_INLINE void next_term() { weights += kTermColumns<T> * stride; }
  HF_PAGED_INLINE void next_strip() { weights += kStripFeatures; }
};

// Weights that `stage` has converted.
struct Staged {
  const Strip* terms;

  HF_PAGED_INLINE Floats vector(int v) const { return terms->vectors[v]; }
  HF_PAGED_INLINE void next_term() { ++terms; }
  HF_PAGED_INLINE void next_strip() { terms += kStagedTerms; }
};

// Some rows against some columns of some strips.
struct Pass {
  const Quad* quads;  // The first row's first.
  int64_t quad_stride, num_quads, num_strips;
  Strip* sums;  // [strip][row]
  int64_t sums_stride;
  // The same strip of the next columns, whose weight rows are `ahead_stride` bytes apart. The passes over a strip share
  // its prefetching: this one takes those terms of each quad that have a bit in `ahead_terms`.
  uintptr_t ahead, ahead_stride;
  unsigned ahead_terms;
};

template <class T>
HF_PAGED_INLINE void prefetch_term(uintptr_t address, uintptr_t stride) {
  HF_PAGED_UNROLL for (int column = 0; column < kTermColumns<T>; ++column) {
    HF_PAGED_UNROLL for (size_t byte = 0; byte < kStripFeatures * sizeof(T); byte += kCacheLineBytes) {
      prefetch(address + column * stride + byte);
    }
  }
}

template <class T, int kRows, class Weights>
[[gnu::noinline]] void run_pass(Pass pass, Weights first_terms) {
  for (int64_t strip = 0; strip < pass.num_strips; ++strip, first_terms.next_strip(), pass.sums += pass.sums_stride) {
    Floats sums[kRows][kStripVectors];
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) {
      HF_PAGED_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[r][v] = pass.sums[r].vectors[v];
    }
    Weights weights = first_terms;
    uintptr_t ahead = pass.ahead + strip * kStripFeatures * sizeof(T);
    const Quad* quads = pass.quads;
    for (int64_t left = pass.num_quads; left; --left, quads += pass.quad_stride) {
      HF_PAGED_UNROLL for (int term = 0; term < 4; ++term) {
        if (pass.ahead_terms >> term & 1) prefetch_term<T>(ahead, pass.ahead_stride);
        add_outer_product<T>(
            sums,
            [&](int r) __attribute__((always_inline)) {
              return splat(read<float>(reinterpret_cast<const float*>(quads + r) + term));
            },
            [&](int v) __attribute__((always_inline)) { return weights.vector(v); });
        weights.next_term();
        ahead += kTermColumns<T> * pass.ahead_stride;
      }
    }
    HF_PAGED_UNROLL for (int r = 0; r < kRows; ++r) {
      HF_PAGED_UNROLL for (int v = 0; v < kStripVectors; ++v) pass.sums[r].vectors[v] = sums[r][v];
    }
  }
}

// Packed rows are padded to whole vectors, so only a few heights are needed.
template <class T, int kRows = kMaxHeight, class Weights>
HF_PAGED_INLINE void run_pass_of(int64_t num_rows, const Pass& pass, Weights weights) {
  if constexpr (kRows > 1) {
    constexpr int kLower = kRows == 2 ? 1 : max(kRows - kQuads, 2);
    if (num_rows <= kLower) return run_pass_of<T, kLower>(num_rows, pass, weights);
  }
  run_pass<T, kRows>(pass, weights);
}

// Converts a strip, padded with zeros to all its features and to `num_terms`.
template <class T>
void stage(Direct<T> source, int64_t num_features, int64_t num_columns, int64_t num_terms, Strip* terms) {
  const bool is_whole = num_features >= kStripFeatures && num_columns == num_terms * kTermColumns<T>;
  for (int64_t term = 0; term < num_terms; ++term, source.next_term()) {
    HF_PAGED_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      terms[term].vectors[v] = is_whole ? source.vector(v) : load_term<T>([&](int i) {
        const bool exists = term * kTermColumns<T> + i < num_columns && v * kLanes < num_features;
        return exists ? load_some(source.weights + i * source.stride + v * kLanes, num_features - v * kLanes)
                      : Floats{};
      });
    }
  }
}

template <class T>
void deliver(const Strip* sums, int64_t sums_stride, const Linear& linear, const Block& block, Sums output) {
  for (int64_t i = 0; i < block.run_length; i += kLanes) {
    const int64_t count = block.run_length - i;
    const Floats bias =
        linear.bias ? load_some(static_cast<const T*>(linear.bias) + block.feature + i, count) : Floats{};
    for (int64_t row = 0; row < block.num_rows; ++row) {
      float* place = output.data + row * output.stride + i;
      const Floats total = sums[i / kStripFeatures * sums_stride + row].vectors[i / kLanes % kStripVectors] + bias;
      store_some(place, output.accumulate ? total + load_some(place, count) : total, count);
    }
  }
}

// Every term goes to one of the first four passes.
unsigned share_of_terms(int64_t pass, int64_t num_passes) {
  if (num_passes == 1) return 0b1111;
  if (num_passes < 4) return pass < 2 ? 0b0101 << pass : 0;
  return pass < 4 ? 1 << pass : 0;
}

template <class T>
void multiply_as(const PackedRows& input, const Linear& linear, const Block& block, Sums output,
                 const MatmulSpace& space) {
  constexpr int kQuadColumns = 4 * kTermColumns<T>;
  const int64_t num_strips = ceil_div(block.run_length, kStripFeatures), sums_stride = round_up(block.num_rows, kQuads);
  const int64_t num_passes = ceil_div(block.num_rows, kMaxHeight);
  const int64_t chunk = num_passes <= kMaxDirectPasses ? kDirectColumns : kStagedTerms * kTermColumns<T>;
  Strip *sums = reinterpret_cast<Strip*>(space.running_sums), *staged = reinterpret_cast<Strip*>(space.panel);
  __builtin_memset(sums, 0, num_strips * sums_stride * sizeof(Strip));

  for (int64_t column = 0; column < linear.in_features; column += chunk) {
    const int64_t num_columns = min(chunk, linear.in_features - column);
    const int64_t num_quads = round_up(num_columns, kStepColumns) / kQuadColumns;
    const T* weights = static_cast<const T*>(weights_at(linear, block.feature).weights) + column * linear.stride;
    const auto run = [&](int64_t pass, int64_t strip, int64_t count, auto source) {
      const int64_t row = pass * kMaxHeight, place = row % kTileRows, tile = block.row + row - place;
      const int64_t quad_stride = input.tile_vectors(tile) * kQuads;
      const uintptr_t row_bytes = linear.stride * sizeof(T);
      const bool is_last = column + chunk >= linear.in_features;
      run_pass_of<T>(block.num_rows - row,
                     {input.tile(tile) + column / kQuadColumns * quad_stride + place, quad_stride, num_quads, count,
                      sums + strip * sums_stride + row, sums_stride,
                      uintptr_t(weights + strip * kStripFeatures) + chunk * row_bytes, row_bytes,
                      is_last ? 0 : share_of_terms(pass, num_passes)},
                     source);
    };
    const bool is_direct = num_passes <= kMaxDirectPasses && num_columns % kStepColumns == 0;
    const int64_t direct_strips = is_direct ? block.run_length / kStripFeatures : 0;
    for (int64_t pass = 0; pass < num_passes; ++pass) run(pass, 0, direct_strips, Direct<T>{weights, linear.stride});
    for (int64_t strip = direct_strips; strip < num_strips; ++strip) {
      const int64_t feature = strip * kStripFeatures;
      stage<T>({weights + feature, linear.stride}, block.run_length - feature, num_columns, 4 * num_quads, staged);
      for (int64_t pass = 0; pass < num_passes; ++pass) run(pass, strip, 1, Staged{staged});
    }
  }
  deliver<T>(sums, sums_stride, linear, block, output);
}

}  // namespace

void multiply_transposed(const PackedRows& input, const Linear& linear, const Block& block, Sums sums,
                         const MatmulSpace& space) {
  with_type(linear.dtype, [&](auto type) { multiply_as<decltype(type)>(input, linear, block, sums, space); });
}

}  // namespace hf_paged::HF_PAGED_ISA
