#include "cpu/kernels/matmul.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// A panel is the weight rows that stay in the first-level cache while the tiles of activations stream past them.
constexpr int kPanelFeatures = 8;
// About half of the second-level cache of the processors that have this instruction set.
constexpr int64_t kBlockInputBytes = (kLanes == 16 ? 512 : 256) << 10;
// From this many rows it is cheaper to convert a panel to float32 once than in every tile. With 512-bit vectors the
// conversions compete with the products for two ports.
constexpr int64_t kMinRowsToWiden = (kLanes == 16 ? 1 : 4) * kTileRows + 1;
// Past this, arithmetic is the limit, and scattering a striped panel's sums would add to it.
constexpr int64_t kMaxStripedRows = Product<BFloat16>::kPaired ? kTileRows : kQuads;
static_assert(kMaxStripedRun * kPanelFeatures == kMaxBlockFeatures);

// A steady trickle of prefetches that brings in the next panel while this one is multiplied. For each cache line that
// a kernel reads from the rows of a whole panel, it asks for as many addresses, `gap` apart, and moves on by `step`.
struct Lookahead {
  uintptr_t address, gap, step;
};

template <class T>
constexpr int kQuadElements = Product<T>::kPaired ? 8 : 4;

template <bool kCrowded, class T>
HF_PAGED_INLINE Floats repeat_weights(const T* weights) {
  if constexpr (Product<T>::kPaired) return repeat_quad<kCrowded>(reinterpret_cast<const float*>(weights));
  return repeat_quad<kCrowded>(weights);
}

// Four features' sums for every row of a tile.
using TileSums = Quad[kTileRows];

template <class T, int kFeatures, int kVectors>
HF_PAGED_INLINE void multiply_tile(const Quad* tile, int64_t num_quads, const T* weights, int64_t stride,
                                   Lookahead& lookahead, TileSums* results) {
  constexpr bool kCrowded = (kFeatures + 1) * kVectors + 1 >= kRegisters;
  constexpr int64_t kLineElements = kCacheLineBytes / sizeof(T);
  Floats sums[kFeatures][kVectors] = {};
  const uintptr_t gap = lookahead.gap, step = lookahead.step * kFeatures / kPanelFeatures;
  uintptr_t ahead = lookahead.address;
  for (const T* end = weights + num_quads * kQuadElements<T>; weights != end; ahead += step) {
  HF_PAGED_UNROLL for (int f = 0; f < kFeatures; ++f) prefetch(ahead + f * gap);
    const T* line_end = weights + min(end - weights, kLineElements);
    do {
      Floats inputs[kVectors];
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) inputs[v] = read<Floats>(tile + v * kQuads);
      tile += kVectors * kQuads;
      HF_PAGED_UNROLL for (int f = 0; f < kFeatures; ++f) {
        const Floats weight = repeat_weights<kCrowded>(weights + f * stride);
        HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[f][v] = Product<T>::accumulate(weight, inputs[v], sums[f][v]);
        }
      }
    } while ((weights += kQuadElements<T>) != line_end);
  }
  lookahead.address = ahead;
  HF_PAGED_UNROLL for (int f = 0; f < kFeatures; f += 4) {
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
      write(results[f / 4] + v * kQuads,
            add_neighbours(add_neighbours(sums[f][v], sums[f + 1][v]), add_neighbours(sums[f + 2][v], sums[f + 3][v])));
    }
  }
}

#ifdef HF_PAGED_WIDEN_ROW_PAIRS
// A lone row would leave half of each vector idle, and then arithmetic, not memory, sets the pace. So here the halves
// take two features. The sums and their order are those of multiply_tile. `num_quads` is even.
[[gnu::noinline]] void multiply_lone_row(const Quad* tile, int64_t num_quads, const BFloat16* weights, int64_t stride,
                                         Lookahead& lookahead, TileSums* results) {
  constexpr int kPairs = kPanelFeatures / 2, kLineElements = kCacheLineBytes / sizeof(BFloat16);
  Floats sums[kPairs] = {};
  Lookahead ahead = lookahead;  // No tile follows this one.
  for (int64_t i = 0; i < 4 * num_quads; i += 8, tile += 2 * kQuads) {
    if (i % kLineElements == 0) {
      HF_PAGED_UNROLL for (int f = 0; f < kPanelFeatures; ++f) prefetch(ahead.address + f * ahead.gap);
      ahead.address += ahead.step;
    }
    const Floats early = repeat_quad<false>(reinterpret_cast<const float*>(tile));
    const Floats late = repeat_quad<false>(reinterpret_cast<const float*>(tile + kQuads));
    HF_PAGED_UNROLL for (int f = 0; f < kPairs; ++f) {
      const QuadPairs pairs = widen_row_pair(weights + f * stride + i, weights + (f + kPairs) * stride + i);
      sums[f] = mul_add(pairs.late, late, mul_add(pairs.early, early, sums[f]));
    }
  }
  Quad totals[2];
  write(totals, add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3])));
  results[0][0] = totals[0];
  results[1][0] = totals[1];
}
#endif

// The whole panel at once if its sums fit in the registers, and else in halves.
template <class T, int kVectors>
[[gnu::noinline]] void multiply_panel_tile(const Quad* tile, int64_t num_quads, const T* weights, int64_t stride,
                                           Lookahead& lookahead, TileSums* results) {
  constexpr int kFeatures = (kPanelFeatures + 1) * kVectors < kRegisters ? kPanelFeatures : kPanelFeatures / 2;
  for (int f = 0; f < kPanelFeatures; f += kFeatures) {
    multiply_tile<T, kFeatures, kVectors>(tile, num_quads, weights + f * stride, stride, lookahead, results + f / 4);
  }
}

template <class T>
HF_PAGED_INLINE auto kernel_for(const T*, const PackedRows& input, int64_t row) {
  static_assert(kTileVectors == 3);
#ifdef HF_PAGED_WIDEN_ROW_PAIRS
  if constexpr (__is_same(T, BFloat16)) {
    if (row + 1 == input.num_rows && input.num_quads % 2 == 0) return multiply_lone_row;
  }
#endif
  const int vectors = input.tile_vectors(row);
  return vectors == 3 ? multiply_panel_tile<T, 3> : vectors == 2 ? multiply_panel_tile<T, 2> : multiply_panel_tile<T, 1>;
}

// A panel's place in the output.
struct PanelOutput {
  float* data;
  int64_t row_stride, feature_stride, num_features;
  bool accumulate;
  float bias[kPanelFeatures];
};

HF_PAGED_INLINE void deliver(const TileSums* results, int64_t first_row, int64_t num_rows, const PanelOutput& output) {
  float* target = output.data + first_row * output.row_stride;
  const int64_t row_stride = output.row_stride;
  const bool accumulate = output.accumulate;
  if (output.num_features == kPanelFeatures && output.feature_stride == 1) {
    const Quad bias[] = {read<Quad>(output.bias), read<Quad>(output.bias + 4)};
    for (int64_t row = 0; row < num_rows; ++row, target += row_stride) {
      HF_PAGED_UNROLL for (int f = 0; f < kPanelFeatures; f += 4) {
        const Quad value = results[f / 4][row] + bias[f / 4];
        write(target + f, accumulate ? value + read<Quad>(target + f) : value);
      }
    }
    return;
  }
  for (int f = 0; f < output.num_features; ++f, target += output.feature_stride) {
    const float bias = output.bias[f];
    for (int64_t row = 0; row < num_rows; ++row) {
      const float value = results[f / 4][row][f % 4] + bias;
      target[row * row_stride] = accumulate ? value + target[row * row_stride] : value;
    }
  }
}

template <class T>
void multiply_panel(const PackedRows& input, const Block& block, const T* weights, int64_t stride,
                    const PanelOutput& output, Lookahead lookahead) {
  for (int64_t row = 0; row < block.num_rows; row += kTileRows) {
    TileSums results[kPanelFeatures / 4];
    const auto kernel = kernel_for(weights, input, block.row + row);
    kernel(input.tile(block.row + row), input.num_quads, weights, stride, lookahead, results);
    deliver(results, row, min(kTileRows, block.num_rows - row), output);
  }
}

// Copies a panel into the type that it is multiplied in, padded with zeros to whole quads and a whole panel.
template <class T, class Operand>
void stage_panel(const T* weights, int64_t stride, int64_t num_features, int64_t width, Operand* staged,
                 int64_t padded_width) {
  for (int f = 0; f < kPanelFeatures; ++f, staged += padded_width) {
    const int64_t count = f < num_features ? width : 0;
    if (count) convert(weights + f * stride, staged, count);
    if (count < padded_width) __builtin_memset(staged + count, 0, (padded_width - count) * sizeof(Operand));
  }
}

template <class T>
void multiply_as(const PackedRows& input, const Linear& linear, const Block& block, Sums sums, const void* upcoming,
                 void* staging) {
  using Operand = typename Product<T>::Operand;
  const int64_t width = linear.in_features, padded_width = input.num_quads * kQuadElements<T>;
  const bool widen_first = sizeof(T) < sizeof(Operand) && block.num_rows >= kMinRowsToWiden;
  // A panel is one feature from each run, or else consecutive features of the only run.
  const bool striped = block.num_runs > 1;
  const int64_t panel_step = striped ? 1 : kPanelFeatures, spacing = striped ? block.run_stride : 1;
  const int64_t num_tiles = ceil_div(block.num_rows, kTileRows);

  for (int64_t i = 0; i < block.run_length; i += panel_step) {
    const int64_t feature = block.feature + i;
    const int64_t num_features = striped ? kPanelFeatures : min(kPanelFeatures, block.run_length - i);
    PanelOutput output{sums.data + i, sums.stride, striped ? kMaxStripedRun : 1, num_features, sums.accumulate, {}};
    if (linear.bias) {
      T bias[kPanelFeatures] = {};
      for (int f = 0; f < num_features; ++f) bias[f] = static_cast<const T*>(linear.bias)[feature + f * spacing];
      convert(bias, output.bias, kPanelFeatures);
    }
    const T* weights = static_cast<const T*>(weights_at(linear, feature));
    const void* next = i + panel_step < block.run_length ? weights + panel_step * width : upcoming;
    const bool stage = widen_first || padded_width != width || num_features < kPanelFeatures;
    // Always in the order of memory, which the processor's own prefetcher then joins in.
    const uintptr_t share = ceil_div(kCacheLineBytes * sizeof(T), num_tiles * (stage ? sizeof(Operand) : sizeof(T)));
    const Lookahead lookahead{uintptr_t(next), striped ? spacing * width * sizeof(T) : share,
                              striped ? share : kPanelFeatures * share};
    if (stage) {
      Operand* staged = static_cast<Operand*>(staging);
      stage_panel(weights, spacing * width, num_features, width, staged, padded_width);
      multiply_panel(input, block, staged, padded_width, output, lookahead);
    } else {
      multiply_panel(input, block, weights, spacing * width, output, lookahead);
    }
  }
}

}  // namespace

BlockGrid::BlockGrid(const PackedRows& input, int64_t out_features, int num_threads, bool for_packing)
    : num_rows_(input.num_rows), out_features_(out_features) {
  const int64_t num_tiles = max(1, ceil_div(num_rows_, kTileRows));
  const int64_t tiles_in_cache = kBlockInputBytes / (input.num_quads * sizeof(Quad) * kTileRows);
  const int64_t most_tiles = min(max(tiles_in_cache, 4), kMaxBlockRows / kTileRows);
  block_rows_ = ceil_div(num_tiles, ceil_div(num_tiles, most_tiles)) * kTileRows;
  row_blocks_ = ceil_div(num_rows_, block_rows_);

  // Narrow blocks even out the threads; wide ones cost less each.
  block_features_ = kMaxBlockFeatures;
  while (block_features_ > 16 && row_blocks_ * out_features < 8 * num_threads * block_features_) block_features_ /= 2;

  // Stripes are an odd number of units long: at a rounder distance, their streams would compete for one cache set.
  const int64_t unit = for_packing ? kMaxStripedRun : 1, units = out_features / (kPanelFeatures * unit);
  const bool striped = num_rows_ <= kMaxStripedRows && units && block_features_ >= kPanelFeatures * unit;
  stripe_features_ = striped ? (units - 1 + units % 2) * unit : 0;
  striped_blocks_ = ceil_div(kPanelFeatures * stripe_features_, block_features_);
  feature_blocks_ = striped_blocks_ + ceil_div(out_features - kPanelFeatures * stripe_features_, block_features_);
}

Block BlockGrid::operator[](int64_t index) const {
  const int64_t row = index / feature_blocks_ * block_rows_, num_rows = min(block_rows_, num_rows_ - row);
  index %= feature_blocks_;
  if (index < striped_blocks_) {
    const int64_t run_length = block_features_ / kPanelFeatures, feature = index * run_length;
    return {row, num_rows, feature, min(run_length, stripe_features_ - feature), kPanelFeatures, stripe_features_};
  }
  const int64_t feature = kPanelFeatures * stripe_features_ + (index - striped_blocks_) * block_features_;
  return {row, num_rows, feature, min(block_features_, out_features_ - feature), 1, 0};
}

MatmulSpaces::MatmulSpaces(Resources resources, int64_t max_in_features)
    : panels_(resources.scratch, resources.num_threads, kPanelFeatures * round_up(max_in_features, 8)),
      blocks_(resources.scratch, 2 * resources.num_threads, kMaxBlockRows * kMaxBlockFeatures) {}

MatmulSpace MatmulSpaces::operator[](int thread) const {
  return {panels_[thread],
          {blocks_[2 * thread], kMaxBlockFeatures, false},
          {blocks_[2 * thread + 1], kMaxBlockFeatures, false}};
}

void multiply(const PackedRows& input, const Linear& linear, Block block, Sums sums, const void* upcoming,
              const MatmulSpace& space) {
  with_type(linear.dtype, [&](auto type) {
    multiply_as<decltype(type)>(input, linear, block, sums, upcoming, space.panel);
  });
}

void multiply_into(const PackedRows& input, const Linear& linear, Block block, Rows output, bool accumulate,
                   const MatmulSpace& space) {
  const void* upcoming = weights_at(linear, block.feature + block.run_length);
  if (output.dtype == Dtype::float32 && block.num_runs == 1) {
    const Sums sums{static_cast<float*>(row_at(output, block.row, block.feature)), output.stride, accumulate};
    return multiply(input, linear, block, sums, upcoming, space);
  }
  multiply(input, linear, block, space.first, upcoming, space);
  for_each_run(block, space.first, [&](int64_t row, int64_t feature, const float* sums) {
    if (output.dtype != Dtype::float32) return narrow(sums, row_at(output, row, feature), output.dtype, block.run_length);
    float* target = static_cast<float*>(row_at(output, row, feature));
    for (int64_t i = 0; i < block.run_length; ++i) target[i] = accumulate ? sums[i] + target[i] : sums[i];
  });
}

void linear(Resources resources, Rows input, int64_t num_rows, const Linear& weights, Rows output) {
  const int64_t width = weights.in_features;
  resources.num_threads = threads_for(num_rows * width * weights.out_features, resources.num_threads);
  const PackedRows packed(resources.scratch, num_rows, width, weights.dtype);
  const MatmulSpaces spaces(resources, width);
  const BlockGrid grid(packed, weights.out_features, resources.num_threads);
  run_team(resources.num_threads, [&](Worker& worker) {
    const MatmulSpace space = spaces[worker.index];
    worker.for_each(num_rows, [&](int64_t row) {
      widen(row_at(input, row), input.dtype, space.panel, width);
      packed.put(row, 0, space.panel, width);
    });
    worker.for_each(grid.size(), [&](int64_t i) { multiply_into(packed, weights, grid[i], output, false, space); });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
