#include "cpu/kernels/matmul.h"

#include "cpu/byte_dot.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/quantized_matmul.h"
#include "cpu/kernels/transposed_matmul.h"
#include "cpu/kernels/widening_matmul.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// About half of the second-level cache of the processors that have this instruction set.
constexpr int64_t kBlockInputBytes = (kLanes == 16 ? 512 : 256) << 10;
// From this many rows it is cheaper to convert a panel to float32 once than in every tile. AVX2's tiles hide the cost.
constexpr int64_t kMinRowsToWiden = kLanes == 8 ? kMaxBlockRows + 1 : 13;
constexpr int64_t kMinBlockTiles = kLanes == 8 ? 2 : 4;
// A block is halved if a thread would get fewer than the first number, and again if fewer than the second.
constexpr int kBlocksPerThread[] = {8, 3};
// Past this, arithmetic is the limit.
constexpr int64_t kMaxStripedRows = Product<BFloat16>::kPaired ? kTileRows : min(4, kTileRows);
constexpr int kMaxStripedRun = kMaxBlockFeatures / kPanelFeatures;
static_assert(kMaxStripedRows <= kTileRows && kMaxBlockRows * kMaxBlockFeatures <= kMaxBlockSums);

// Adds up the running sums of `count` consecutive features, from `feature` on, for the rows of a tile.
template <class T>
HF_PAGED_INLINE void deliver(const FeatureSums* sums, int64_t num_rows, const Linear& linear, int64_t feature,
                             int64_t count, float* target, Sums output) {
  for (int64_t f = 0; f < count; f += 4, sums += 4) {
    const int64_t kept = min(4, count - f);
    Quad bias = {};
    if (linear.bias) {
      const int64_t first = feature + f;
      const Floats wide = load_some(static_cast<const T*>(linear.bias) + first, linear.out_features - first);
      bias = read<Quad>(&wide);
    }
    float* place = target + f;
    for (int64_t row = 0, v = 0; row < num_rows; ++v) {
      Quad totals[kQuads];
      write(totals, add_neighbours(add_neighbours(sums[0].vectors[v], sums[1].vectors[v]),
                                   add_neighbours(sums[2].vectors[v], sums[3].vectors[v])));
      HF_PAGED_UNROLL for (int q = 0; q < kQuads; ++q, ++row, place += output.stride) {
        if (row == num_rows) break;
        const Quad total = totals[q] + bias;
        if (__builtin_expect(kept == 4, true)) {
          write(place, output.accumulate ? total + read<Quad>(place) : total);
        } else {
          for (int i = 0; i < kept; ++i) place[i] = output.accumulate ? total[i] + place[i] : total[i];
        }
      }
    }
  }
}

// Copies a panel into the type that it is multiplied in, padded with zeros to whole steps and a whole panel.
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
void multiply_as(const PackedRows& input, const Linear& linear, const Block& block, Sums output, const void* upcoming,
                 void* staging) {
  using Operand = typename Product<T>::Operand;
  const int64_t width = linear.in_features, num_tiles = ceil_div(block.num_rows, kTileRows);
  const bool widen_first = sizeof(T) < sizeof(Operand) && block.num_rows >= kMinRowsToWiden;
  const uintptr_t line_share = ceil_div(kCacheLineBytes, num_tiles);
  // A panel is one feature from each run, or else consecutive features of the only run.
  const bool striped = block.num_runs > 1;
  const int64_t panel_step = striped ? 1 : kPanelFeatures, stride = (striped ? block.run_stride : 1) * linear.stride;
  const bool has_gaps = stride != width;
  FeatureSums sums[kMaxBlockFeatures];

  for (int64_t i = 0; i < block.run_length; i += panel_step) {
    const int64_t feature = block.feature + i;
    const int64_t num_features = striped ? kPanelFeatures : min(kPanelFeatures, block.run_length - i);
    const auto multiply_panel = [&](auto panel) {
      if (striped) return multiply_tile(input, block.row, panel, sums + i, kMaxStripedRun);
      for (int64_t row = 0; row < block.num_rows; row += kTileRows) {
        multiply_tile(input, block.row + row, panel, sums, 1);
        deliver<T>(sums, min(kTileRows, block.num_rows - row), linear, feature, num_features,
                   output.data + row * output.stride + i, output);
      }
    };
    const T* weights = static_cast<const T*>(weights_at(linear, feature).weights);
    const void* next = i + panel_step < block.run_length ? weights + panel_step * linear.stride : upcoming;
    const bool stage = widen_first || input.width != width || num_features < kPanelFeatures;
    // Always in the order of memory, which the processor's own prefetcher then joins in.
    const uintptr_t share = stage ? ceil_div(line_share * sizeof(T), sizeof(Operand)) : line_share;
    const Lookahead lookahead{uintptr_t(next), has_gaps ? stride * sizeof(T) : share, has_gaps};
    if (stage) {
      Operand* staged = static_cast<Operand*>(staging);
      stage_panel(weights, stride, num_features, width, staged, input.width);
      multiply_panel(Panel<Operand>{staged, input.width, lookahead});
    } else {
      multiply_panel(Panel<T>{weights, stride, lookahead});
    }
  }
  for (int64_t run = 0; striped && run < block.num_runs; ++run) {
    deliver<T>(sums + run * kMaxStripedRun, block.num_rows, linear, block.feature + run * block.run_stride,
               block.run_length, output.data + run * output.run_stride, output);
  }
}

}  // namespace

BlockGrid::BlockGrid(const PackedRows& input, const Linear& linear, int num_threads, bool for_packing)
    : num_rows_(input.num_rows), out_features_(linear.out_features) {
  if (linear.quantization.bits) {
    cut_quantized(num_threads);
    return;
  }
  const int64_t num_tiles = max(1, ceil_div(num_rows_, kTileRows));
  const int64_t quads_at_once = is_widened(linear) ? part_columns(linear) / 4 : input.num_quads;
  const int64_t tiles_in_cache = kBlockInputBytes / (quads_at_once * sizeof(Quad) * kTileRows);
  const int64_t most_tiles = min(max(tiles_in_cache, kMinBlockTiles), kMaxBlockRows / kTileRows);
  block_rows_ = ceil_div(num_tiles, ceil_div(num_tiles, most_tiles)) * kTileRows;
  row_blocks_ = ceil_div(num_rows_, block_rows_);
  if (linear.transposed) {
    cut_transposed_features(num_threads);
  } else {
    cut_features(num_threads, for_packing, is_widened(linear) ? kTileRows : kMaxStripedRows);
  }
  feature_blocks_ = striped_blocks_ + ceil_div(out_features_ - kPanelFeatures * stripe_features_, block_features_);
}

// A block's features are whole groups of the next product's input.
void BlockGrid::cut_quantized(int num_threads) {
  block_rows_ = max(1, ceil_div(num_rows_, max(1, ceil_div(num_rows_, kMaxQuantizedRows))));
  row_blocks_ = ceil_div(num_rows_, block_rows_);
  const bool is_plenty = row_blocks_ * out_features_ >= kBlocksPerThread[0] * num_threads * kMaxBlockFeatures;
  block_features_ = is_plenty ? kMaxBlockFeatures : kGroupColumns;
  feature_blocks_ = ceil_div(out_features_, block_features_);
}

void BlockGrid::cut_transposed_features(int num_threads) {
  const int64_t widest = min(kMaxWideFeatures, kMaxBlockSums / block_rows_ / kMaxBlockFeatures * kMaxBlockFeatures);
  const int64_t num_blocks = round_up(ceil_div(out_features_, widest), num_threads);
  block_features_ = round_up(ceil_div(out_features_, num_blocks), kStripFeatures);
}

void BlockGrid::cut_features(int num_threads, bool for_packing, int64_t max_striped_rows) {
  // Narrow blocks even out the threads; wide ones cost less each.
  block_features_ = kMaxBlockFeatures;
  for (const int blocks_per_thread : kBlocksPerThread) {
    if (row_blocks_ * out_features_ < blocks_per_thread * num_threads * block_features_) block_features_ /= 2;
  }

  // Stripes are an odd number of units long: at a rounder distance, their streams would compete for one cache set.
  const int64_t unit = for_packing ? kMaxStripedRun : 4, units = out_features_ / (kPanelFeatures * unit);
  const bool striped = num_rows_ <= max_striped_rows && units && block_features_ >= kPanelFeatures * unit;
  stripe_features_ = striped ? (units - 1 + units % 2) * unit : 0;
  striped_blocks_ = ceil_div(kPanelFeatures * stripe_features_, block_features_);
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

Sums MatmulSpace::sums_for(const Block& block, int place) const {
  return {blocks[place], round_up(block.run_length, kMaxBlockFeatures), kMaxStripedRun, false};
}

MatmulSpaces::MatmulSpaces(Resources resources, int64_t max_rows, int64_t max_in_features)
    : panels_(resources.scratch, resources.num_threads,
              max(kPanelFeatures * round_up(max_in_features, kStepColumns), kStagedTerms * kStripFeatures)),
      blocks_(resources.scratch, 3 * resources.num_threads,
              min(round_up(max_rows, kQuads) * kMaxWideFeatures, kMaxBlockSums)) {}

MatmulSpace MatmulSpaces::operator[](int thread) const {
  return {panels_[thread], blocks_[3 * thread], {blocks_[3 * thread + 1], blocks_[3 * thread + 2]}};
}

void multiply(const PackedRows& input, const Linear& linear, Block block, Sums sums, Upcoming upcoming,
              const MatmulSpace& space) {
  if (linear.quantization.bits) {
#ifdef HF_PAGED_HAS_BYTE_DOT
    if (has_byte_dot(kLanes)) return multiply_quantized_with_dot(input, linear, block, sums, upcoming, space);
#endif
    return multiply_quantized(input, linear, block, sums, upcoming, space);
  }
  if (linear.transposed) return multiply_transposed(input, linear, block, sums, space);
#ifdef HF_PAGED_WIDENING_MATMUL
  if (is_widened(linear)) return multiply_widening(input, linear, block, sums, upcoming.weights, space);
#endif
  with_type(linear.dtype,
            [&](auto type) { multiply_as<decltype(type)>(input, linear, block, sums, upcoming.weights, space.panel); });
}

void multiply_into(const PackedRows& input, const Linear& linear, Block block, Rows output, bool accumulate,
                   const MatmulSpace& space) {
  const Upcoming upcoming = weights_at(linear, block.feature + block.run_length);
  if (output.dtype == Dtype::float32) {
    float* target = static_cast<float*>(row_at(output, block.row, block.feature));
    return multiply(input, linear, block, {target, output.stride, block.run_stride, accumulate}, upcoming, space);
  }
  const Sums unrounded = space.sums_for(block);
  multiply(input, linear, block, unrounded, upcoming, space);
  for_each_run(block, unrounded, [&](int64_t row, int64_t feature, const float* sums) {
    narrow(sums, row_at(output, row, feature), output.dtype, block.run_length);
  });
}

void multiply_all(Worker& worker, int num_threads, const PackedRows& input, const Linear& linear, Rows output,
                  bool accumulate, const MatmulSpace& space) {
  const BlockGrid grid(input, linear, num_threads);
  worker.for_each(grid.size(), [&](int64_t i) { multiply_into(input, linear, grid[i], output, accumulate, space); });
}

void pack_all(Worker& worker, Rows input, int64_t width, const PackedRows& packed, const MatmulSpace& space) {
  worker.for_each(packed.num_rows, [&](int64_t row) {
    widen(row_at(input, row), input.dtype, space.panel, width);
    packed.put(row, 0, space.panel, width);
  });
}

void linear(Resources resources, Rows input, int64_t num_rows, const Linear& weights, Rows output) {
  const int64_t width = weights.in_features;
  resources.num_threads = threads_for(num_rows * width * weights.out_features, resources.num_threads);
  const PackedRows packed(resources.scratch, num_rows, width, weights.dtype, weights);
  const MatmulSpaces spaces(resources, num_rows, width);
  run_team(resources.num_threads, [&](Worker& worker) {
    pack_all(worker, input, width, packed, spaces[worker.index]);
    multiply_all(worker, resources.num_threads, packed, weights, output, false, spaces[worker.index]);
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
