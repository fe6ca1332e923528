#include "cpu/kernels/matmul.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// The weight rows that stay in the first-level cache while the tiles of activations stream past them.
constexpr int kPanelFeatures = 8;
// About half of the second-level cache of the processors that have this instruction set.
constexpr int64_t kBlockInputBytes = (kLanes == 16 ? 512 : 256) << 10;
// From this many rows it is cheaper to convert a panel to float32 once than in every tile.
constexpr int64_t kMinRowsToWiden = (kLanes == 16 ? 1 : 4) * kTileRows + 1;

// A steady trickle of prefetches, which brings in the next panel while this one is multiplied.
struct Lookahead {
  uintptr_t address, step;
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
  constexpr int kPrefetches = ceil_div(kFeatures * kQuadElements<T> * sizeof(T), kCacheLineBytes);
  constexpr bool kCrowded = (kFeatures + 1) * kVectors + 1 >= kRegisters;
  Floats sums[kFeatures][kVectors] = {};
  uintptr_t ahead = lookahead.address;
  const uintptr_t step = ceil_div(lookahead.step * kFeatures, kPanelFeatures * kPrefetches);
  for (const T* end = weights + num_quads * kQuadElements<T>; weights != end; weights += kQuadElements<T>) {
    Floats inputs[kVectors];
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) inputs[v] = read<Floats>(tile + v * kQuads);
    tile += kVectors * kQuads;
    HF_PAGED_UNROLL for (int f = 0; f < kFeatures; ++f) {
      const Floats weight = repeat_weights<kCrowded>(weights + f * stride);
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[f][v] = Product<T>::accumulate(weight, inputs[v], sums[f][v]);
      }
    }
    HF_PAGED_UNROLL for (int i = 0; i < kPrefetches; ++i, ahead += step) prefetch(ahead);
  }
  lookahead.address = ahead;
  HF_PAGED_UNROLL for (int f = 0; f < kFeatures; f += 4) {
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
      write(results[f / 4] + v * kQuads,
            add_neighbours(add_neighbours(sums[f][v], sums[f + 1][v]), add_neighbours(sums[f + 2][v], sums[f + 3][v])));
    }
  }
}

// The whole panel at once if its sums fit in the registers, and else in halves.
template <class T, int kVectors>
[[gnu::noinline]] void multiply_panel_tile(const Quad* tile, int64_t num_quads, const T* weights, int64_t stride,
                                           Lookahead& lookahead, TileSums* results) {
  constexpr int kFeatures = (kPanelFeatures + 1) * kVectors < kRegisters ? kPanelFeatures : kPanelFeatures / 2;
  for (int f = 0; f < kPanelFeatures; f += kFeatures) {
    multiply_tile<T, kFeatures, kVectors>(tile, num_quads, weights + f * stride, stride, lookahead, results + f / 4);
  }
}

HF_PAGED_INLINE void deliver(const TileSums* results, const float* bias, int64_t num_rows, int64_t num_features,
                             Sums sums) {
  for (int64_t row = 0; row < num_rows; ++row) {
    float* target = sums.data + row * sums.stride;
    if (num_features == kPanelFeatures) {
      HF_PAGED_UNROLL for (int f = 0; f < kPanelFeatures; f += 4) {
        const Quad value = results[f / 4][row] + read<Quad>(bias + f);
        write(target + f, sums.accumulate ? value + read<Quad>(target + f) : value);
      }
    } else {
      for (int f = 0; f < num_features; ++f) {
        const float value = results[f / 4][row][f % 4] + bias[f];
        target[f] = sums.accumulate ? value + target[f] : value;
      }
    }
  }
}

template <class T>
void multiply_panel(const PackedRows& input, Block panel, const T* weights, int64_t stride, const float* bias,
                    Sums sums, Lookahead lookahead) {
  static_assert(kTileVectors == 3);
  for (int64_t row = panel.row, end = row + panel.num_rows; row < end; row += kTileRows) {
    TileSums results[kPanelFeatures / 4];
    const int vectors = input.tile_vectors(row);
    const auto kernel = vectors == 3   ? multiply_panel_tile<T, 3>
                        : vectors == 2 ? multiply_panel_tile<T, 2>
                                       : multiply_panel_tile<T, 1>;
    kernel(input.tile(row), input.num_quads, weights, stride, lookahead, results);
    deliver(results, bias, min(kTileRows, end - row), panel.num_features, sums);
    sums.data += kTileRows * sums.stride;
  }
}

// Copies a panel into the type that it is multiplied in, padded with zeros to whole quads and a whole panel.
template <class T, class Operand>
void stage_panel(const T* weights, int64_t num_features, int64_t in_features, Operand* staged, int64_t stride) {
  for (int f = 0; f < kPanelFeatures; ++f, staged += stride) {
    const int64_t count = f < num_features ? in_features : 0;
    if (count) convert(weights + f * in_features, staged, count);
    if (count < stride) __builtin_memset(staged + count, 0, (stride - count) * sizeof(Operand));
  }
}

template <class T>
void multiply_as(const PackedRows& input, const Linear& linear, Block block, Sums sums, const void* upcoming,
                 void* staging) {
  using Operand = typename Product<T>::Operand;
  const int64_t in_features = linear.in_features, padded_width = input.num_quads * kQuadElements<T>;
  const bool widen_first = sizeof(T) < sizeof(Operand) && block.num_rows >= kMinRowsToWiden;
  const int64_t panel_step_bytes = kPanelFeatures * kQuadElements<T> * sizeof(T);
  const uintptr_t step = ceil_div(panel_step_bytes, ceil_div(block.num_rows, kTileRows));
  float bias[kMaxBlockFeatures] = {};
  if (linear.bias) convert(static_cast<const T*>(linear.bias) + block.feature, bias, block.num_features);

  for (int64_t f = 0; f < block.num_features; f += kPanelFeatures) {
    const Block panel{block.row, block.num_rows, block.feature + f, min(kPanelFeatures, block.num_features - f)};
    const T* weights = static_cast<const T*>(weights_at(linear, panel.feature));
    const bool last = f + kPanelFeatures >= block.num_features;
    const Lookahead lookahead{uintptr_t(last ? upcoming : weights + kPanelFeatures * in_features), step};
    const Sums target{sums.data + f, sums.stride, sums.accumulate};
    if (widen_first || padded_width != in_features || panel.num_features < kPanelFeatures) {
      Operand* staged = static_cast<Operand*>(staging);
      stage_panel(weights, panel.num_features, in_features, staged, padded_width);
      multiply_panel(input, panel, staged, padded_width, bias + f, target, lookahead);
    } else {
      multiply_panel(input, panel, weights, in_features, bias + f, target, lookahead);
    }
  }
}

}  // namespace

BlockGrid::BlockGrid(const PackedRows& input, int64_t out_features, int num_threads)
    : num_rows_(input.num_rows), out_features_(out_features) {
  const int64_t num_tiles = max(1, ceil_div(num_rows_, kTileRows));
  const int64_t tiles_in_cache = kBlockInputBytes / (input.num_quads * sizeof(Quad) * kTileRows);
  const int64_t most_tiles = min(max(tiles_in_cache, 4), kMaxBlockRows / kTileRows);
  block_rows_ = ceil_div(num_tiles, ceil_div(num_tiles, most_tiles)) * kTileRows;
  row_blocks_ = ceil_div(num_rows_, block_rows_);
  // Narrow blocks even out the threads; wide ones cost less each.
  block_features_ = kMaxBlockFeatures;
  while (block_features_ > 16 && row_blocks_ * out_features < 16 * num_threads * block_features_) block_features_ /= 2;
  feature_blocks_ = ceil_div(out_features, block_features_);
}

Block BlockGrid::operator[](int64_t index) const {
  const int64_t row = index / feature_blocks_ * block_rows_, feature = index % feature_blocks_ * block_features_;
  return {row, min(block_rows_, num_rows_ - row), feature, min(block_features_, out_features_ - feature)};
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
  const Sums sums{static_cast<float*>(row_at(output, block.row, block.feature)), output.stride, accumulate};
  multiply(input, linear, block, sums, weights_at(linear, block.feature + block.num_features), space);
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
    worker.for_each(grid.size(), [&](int64_t task) {
      const Block block = grid[task];
      if (output.dtype == Dtype::float32) return multiply_into(packed, weights, block, output, false, space);
      multiply(packed, weights, block, space.first, weights_at(weights, block.feature + block.num_features), space);
      for (int64_t row = 0; row < block.num_rows; ++row) {
        narrow(space.first.data + row * space.first.stride, row_at(output, block.row + row, block.feature),
               output.dtype, block.num_features);
      }
    });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
