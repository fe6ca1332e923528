#include "cpu/kernels/widening_matmul.h"

#ifdef HF_PAGED_WIDENING_MATMUL
namespace hf_paged::HF_PAGED_ISA {
namespace {

constexpr int kPanelVectors = kPanelFeatures / kQuads;
constexpr int kLineSteps = kCacheLineBytes / sizeof(BFloat16) / kStepColumns;

// One row's results for a panel.
typedef float Totals __attribute__((vector_size(4 * kPanelFeatures)));

// Some columns of a panel. `widened` has room for them as float32, in the order in which they are read.
struct Part {
  Panel<BFloat16> panel;
  int64_t num_steps;
  QuadPairs* widened;
};

enum class Source { weights, weights_to_keep, widened };

// In every quad: the sum of that quad of `a`, and those of `b`, `c` and `d`.
HF_PAGED_INLINE Floats add_up(Floats a, Floats b, Floats c, Floats d) {
  return add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
}

template <int kRows, Source kSource>
[[gnu::noinline]] void multiply_rows(const Quad* tile, Part& part, Totals* totals) {
  constexpr int kQuadStride = round_up(kRows, kQuads);
  Floats sums[kRows][kPanelVectors] = {};
  const BFloat16* weights = part.panel.weights;
  const int64_t stride = part.panel.stride, num_steps = part.num_steps;
  QuadPairs* widened = part.widened;
  auto [ahead, gap, is_striped] = part.panel.lookahead;
  const uintptr_t advance = is_striped ? kCacheLineBytes : kPanelFeatures * gap;
  for (int64_t step = 0; step < num_steps; ++step, weights += kStepColumns, widened += kPanelVectors) {
    if (step % kLineSteps == 0) {
      HF_PAGED_UNROLL for (int f = 0; f < kPanelFeatures; ++f) prefetch(ahead + f * gap);
      ahead += advance;
    }
    Floats quads[2][kPanelVectors];
    HF_PAGED_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const auto [early, late] =
          kSource == Source::widened ? widened[v] : widen_rows(weights + v * kQuads * stride, stride);
      if (kSource == Source::weights_to_keep) widened[v] = {early, late};
      quads[0][v] = early;
      quads[1][v] = late;
    }
    HF_PAGED_UNROLL for (int quad = 0; quad < 2; ++quad, tile += kQuadStride) {
      add_outer_product<float>(
          sums,
          [&](int r) __attribute__((always_inline)) { return repeat_quad(reinterpret_cast<const float*>(tile), r); },
          [&](int v) __attribute__((always_inline)) { return quads[quad][v]; });
    }
  }
  if (!is_striped) part.panel.lookahead.address = ahead;
  HF_PAGED_UNROLL for (int r = 0; r < kRows; r += 2) {
    const int next = min(r + 1, kRows - 1);
    write(totals + r, transpose_quads(add_up(sums[r][0], sums[r][1], sums[next][0], sums[next][1])));
  }
}

template <Source kSource, int kRows>
HF_PAGED_INLINE void multiply_up_to(int64_t num_rows, const Quad* tile, Part& part, Totals* totals) {
  if constexpr (kRows > 1) {
    if (num_rows < kRows) return multiply_up_to<kSource, kRows - 1>(num_rows, tile, part, totals);
  }
  multiply_rows<kRows, kSource>(tile, part, totals);
}

// With no idle lane and nothing to convert, it takes fewer loads to repeat the weights, as matmul_tiles.cpp does.
[[gnu::noinline]] void multiply_full_tile(const Quad* tile, Part& part, Totals* totals) {
  Floats sums[kPanelFeatures][kTileVectors] = {};
  auto [ahead, gap, is_striped] = part.panel.lookahead;
  const uintptr_t advance = is_striped ? 0 : kPanelFeatures * gap / kLineSteps;
  const QuadPairs *widened = part.widened, *end = widened + part.num_steps * kPanelVectors;
  for (; widened != end; widened += kPanelVectors, ahead += advance) {
    prefetch(ahead);
    HF_PAGED_UNROLL for (int quad = 0; quad < 2; ++quad, tile += kTileRows) {
      add_outer_product<float>(
          sums,
          [&](int f) __attribute__((always_inline)) {
            return repeat_quad(reinterpret_cast<const float*>(widened + f / kQuads), quad * kQuads + f % kQuads);
          },
          [&](int v) __attribute__((always_inline)) { return read<Floats>(tile + v * kQuads); });
    }
  }
  part.panel.lookahead.address = ahead;
  HF_PAGED_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const Floats low = add_up(sums[0][v], sums[1][v], sums[2][v], sums[3][v]);
    write(totals + v * kQuads, interleave_quads(low, add_up(sums[4][v], sums[5][v], sums[6][v], sums[7][v])));
  }
}

Totals bias_of_panel(const Linear& linear, int64_t feature, int64_t spacing) {
  BFloat16 gathered[kLanes] = {};
  for (int f = 0; f < kPanelFeatures; ++f)
    gathered[f] = static_cast<const BFloat16*>(linear.bias)[feature + f * spacing];
  const Floats wide = load(gathered);
  return read<Totals>(&wide);
}

// The panel's features go to `output`, its `run_stride` apart.
HF_PAGED_INLINE void deliver(const Totals* totals, int64_t num_rows, Totals bias, Sums output) {
  for (int64_t row = 0; row < num_rows; ++row) {
    float* place = output.data + row * output.stride;
    const Totals total = totals[row] + bias;
    if (output.run_stride == 1) {
      write(place, output.accumulate ? total + read<Totals>(place) : total);
      continue;
    }
    HF_PAGED_UNROLL for (int f = 0; f < kPanelFeatures; ++f, place += output.run_stride) {
      *place = output.accumulate ? total[f] + *place : total[f];
    }
  }
}

}  // namespace

void multiply_widening(const PackedRows& input, const Linear& linear, const Block& block, Sums output,
                       const void* upcoming, const MatmulSpace& space) {
  const int64_t width = linear.in_features, num_tiles = ceil_div(block.num_rows, kTileRows);
  const int64_t part_width = part_columns(linear);
  // A panel is one feature from each run, or else consecutive features of the only run.
  const bool striped = block.num_runs > 1;
  const int64_t panel_step = striped ? 1 : kPanelFeatures, spacing = striped ? block.run_stride : 1;
  const int64_t stride = spacing * linear.stride;
  const bool has_gaps = stride != width || part_width < width;
  const uintptr_t gap = has_gaps ? stride * sizeof(BFloat16) : ceil_div(kCacheLineBytes, num_tiles);
  const BFloat16* first = static_cast<const BFloat16*>(weights_at(linear, block.feature).weights);

  for (int64_t column = 0; column < width; column += part_width, output.accumulate = true) {
    const void* after_part = column + part_width < width ? first + column + part_width : upcoming;
    for (int64_t i = 0; i < block.run_length; i += panel_step) {
      const BFloat16* weights = first + i * linear.stride + column;
      const void* next = i + panel_step < block.run_length ? weights + panel_step * linear.stride : after_part;
      const Totals bias = linear.bias && !column ? bias_of_panel(linear, block.feature + i, spacing) : Totals{};
      Part part{{weights, stride, {uintptr_t(next), gap, has_gaps}},
                min(part_width, width - column) / kStepColumns,
                reinterpret_cast<QuadPairs*>(space.panel)};
      for (int64_t row = 0; row < block.num_rows; row += kTileRows) {
        const int64_t num_rows = min(kTileRows, block.num_rows - row);
        const Quad* tile = input.tile(block.row + row) + column / 4 * round_up(num_rows, kQuads);
        Totals totals[kTileRows];
        if (num_tiles == 1) {
          multiply_up_to<Source::weights, kTileRows>(num_rows, tile, part, totals);
        } else if (!row) {
          multiply_rows<kTileRows, Source::weights_to_keep>(tile, part, totals);
        } else if (num_rows == kTileRows) {
          multiply_full_tile(tile, part, totals);
        } else {
          multiply_up_to<Source::widened, kTileRows - 1>(num_rows, tile, part, totals);
        }
        deliver(
            totals, num_rows, bias,
            {output.data + row * output.stride + i, output.stride, striped ? output.run_stride : 1, output.accumulate});
      }
    }
  }
}

}  // namespace hf_paged::HF_PAGED_ISA
#endif
