// LoRA's two products for a tile of tokens: shrink to the adapter's rank, then expand and add to the output. They round
// where `add_adapters` in hf_paged/ops/low_rank.py does.
#pragma once

#include "cuda/kernels/layout.cuh"
#include "cuda/low_rank.h"

namespace hf_paged::cuda {

constexpr int kMaxTableChoices = 64;
constexpr int kMaxShrinkWarps = 8, kMaxShrinkThreads = kMaxShrinkWarps * kWarpSize;
constexpr int kExpandThreads = 128, kExpandColumns = 2;  // For each thread.
static_assert(kTileTokens * kRankStep == kWarpSize, "each lane ends up with one of a shrinking warp's sums");

struct LowRankParams {
  RowShape shape;
  Rows hidden;
  const TokenTile* tiles;
  float* workspace;
  int max_rank;
  struct {
    Rows rows;
    int width;
  } outputs[kMaxAdaptedLinears];
  int first_choice, num_choices;                                   // Tiles of other choices are another launch's.
  uint8_t term_starts[kMaxTableChoices * kMaxAdaptedLinears + 1];  // By choice, then by linear.
  LowRankTerm terms[kMaxLowRankTerms];
};

// A thread block's tile and linear, which are x and z of the grid.
struct TileWork {
  int tokens[kTileTokens];
  int first_term = 0, end_term = 0;
  float* shrunk;  // [max_rank, kTileTokens]

  __device__ __forceinline__ explicit TileWork(const LowRankParams& params) {
    const TokenTile* tile = params.tiles ? params.tiles + blockIdx.x : nullptr;
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      const int in_order = blockIdx.x * kTileTokens + i;
      tokens[i] = tile ? tile->tokens[i] : (in_order < params.shape.num_rows ? in_order : -1);
    }
    const int choice = (tile ? tile->choice : 0) - params.first_choice, site = choice * gridDim.z + blockIdx.z;
    if (0 <= choice && choice < params.num_choices) {
      first_term = params.term_starts[site];
      end_term = params.term_starts[site + 1];
    }
    shrunk = params.workspace + (int64_t{blockIdx.x} * gridDim.z + blockIdx.z) * params.max_rank * kTileTokens;
  }
};

__device__ __forceinline__ int padded_rank(int rank) { return ceil_div(rank, kRankStep) * kRankStep; }

// Adapters of one launch may differ in their dtypes.
template <typename Body>
__device__ __forceinline__ void with_adapter_type(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body(__half());
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16());
  return body(float());
}

// Gives lane `i` the warp's total of `sums[i]`. At each step a lane hands on the half that it does not keep.
template <int kCount = kWarpSize>
__device__ __forceinline__ float transposed_sum(float (&sums)[kWarpSize]) {
  if constexpr (kCount == 1) {
    return sums[0];
  } else {
    const bool keeps_upper = threadIdx.x & kCount / 2;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float lower = sums[i], upper = sums[i + kCount / 2];
      sums[i] = (keeps_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, kCount / 2);
    }
    return transposed_sum<kCount / 2>(sums);
  }
}

// `num_rows` rows of A, of which it takes the first `kRankStep`, times the tile's tokens.
template <typename T, typename W>
__device__ __forceinline__ void shrink(const LowRankParams& params, const TileWork& work, const W* a, int num_rows,
                                       float* result) {
  constexpr int kPack = sizeof(uint4) / sizeof(T);
  const int width = params.shape.width;
  float sums[kRankStep * kTileTokens] = {};
  for (int column = threadIdx.x * kPack; column < width; column += blockDim.x * kPack) {
    Pack<W, kPack> weight_packs[kRankStep] = {};
    Pack<T, kPack> input_packs[kTileTokens] = {};
#pragma unroll
    for (int r = 0; r < kRankStep; ++r) {
      if (r < num_rows) weight_packs[r] = Pack<W, kPack>::load_input(a + int64_t{r} * width + column);
    }
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      if (work.tokens[i] >= 0) input_packs[i] = Pack<T, kPack>::load(row_at<T>(params.hidden, work.tokens[i]) + column);
    }
    float weights[kRankStep][kPack];
#pragma unroll
    for (int r = 0; r < kRankStep; ++r) weight_packs[r].to_floats(weights[r]);
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      float inputs[kPack];
      input_packs[i].to_floats(inputs);
#pragma unroll
      for (int k = 0; k < kPack; ++k) {
        const float input = std::is_same_v<T, W> ? inputs[k] : rounded<W>(inputs[k]);
#pragma unroll
        for (int r = 0; r < kRankStep; ++r) sums[r * kTileTokens + i] += input * weights[r][k];
      }
    }
  }
  float* warp_sums = shared_memory<float>();
  warp_sums[threadIdx.x] = transposed_sum(sums);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  float sum = 0;
  for (unsigned i = threadIdx.x; i < blockDim.x; i += kWarpSize) sum += warp_sums[i];
  result[threadIdx.x] = threadIdx.x / kTileTokens < static_cast<unsigned>(num_rows) ? rounded<W>(sum) : 0;
}

// Grid: y is a step of ranks, through all the terms of the tile's adapter.
template <typename T>
__global__ void __launch_bounds__(kMaxShrinkThreads, 2) shrink_kernel(LowRankParams params) {
  follow_previous_kernel();
  const TileWork work(params);
  int index = work.first_term, rank = blockIdx.y * kRankStep;
  for (; index < work.end_term && rank >= params.terms[index].rank; ++index)
    rank -= padded_rank(params.terms[index].rank);
  if (index == work.end_term) return;
  const LowRankTerm& term = params.terms[index];
  with_adapter_type(term.dtype, [&](auto zero) {
    const auto* a = static_cast<const decltype(zero)*>(term.a) + int64_t{rank} * params.shape.width;
    shrink<T>(params, work, a, term.rank - rank, work.shrunk + blockIdx.y * kRankStep * kTileTokens);
  });
}

// A step of ranks from a row of B.
template <typename W>
__device__ __forceinline__ void load_ranks(float (&values)[kRankStep], const W* row, int first, int rank) {
  if (rank % kRankStep == 0) return load_floats(values, row + first);
#pragma unroll
  for (int r = 0; r < kRankStep; ++r) values[r] = first + r < rank ? widen(row[first + r]) : 0;
}

// Adds one term to `totals`. `is_narrow` says whether they still have the output's dtype, as they would in torch.
template <typename T, typename W>
__device__ __forceinline__ void expand(const LowRankTerm& term, const float* shrunk,
                                       const int (&columns)[kExpandColumns],
                                       float (&totals)[kExpandColumns][kTileTokens], bool& is_narrow) {
  float sums[kExpandColumns][kTileTokens] = {};
#pragma unroll 2
  for (int first = 0; first < term.rank; first += kRankStep) {
    float weights[kExpandColumns][kRankStep];
#pragma unroll
    for (int c = 0; c < kExpandColumns; ++c) {
      load_ranks(weights[c], static_cast<const W*>(term.b) + int64_t{columns[c]} * term.rank, first, term.rank);
    }
#pragma unroll
    for (int r = 0; r < kRankStep; ++r) {
      float inputs[kTileTokens];
      Pack<float, kTileTokens>::load(shrunk + (first + r) * kTileTokens).to_floats(inputs);
#pragma unroll
      for (int c = 0; c < kExpandColumns; ++c) {
#pragma unroll
        for (int i = 0; i < kTileTokens; ++i) sums[c][i] += inputs[i] * weights[c][r];
      }
    }
  }
  is_narrow = is_narrow && std::is_same_v<T, W>;
  const float scale = term.scale;
#pragma unroll
  for (int c = 0; c < kExpandColumns; ++c) {
    const float bias = term.bias ? widen(static_cast<const W*>(term.bias)[columns[c]]) : 0;
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      totals[c][i] += rounded<W>(rounded<W>(sums[c][i] + bias) * scale);
      if (is_narrow) totals[c][i] = rounded<T>(totals[c][i]);
    }
  }
}

// Grid: y and the thread give the columns.
template <typename T>
__global__ void __launch_bounds__(kExpandThreads, 4) expand_kernel(LowRankParams params) {
  follow_previous_kernel();
  const auto& output = params.outputs[blockIdx.z];
  const int first_column = blockIdx.y * kExpandThreads * kExpandColumns + threadIdx.x;
  if (first_column >= output.width) return;
  const TileWork work(params);
  if (work.first_term == work.end_term) return;
  const auto each_output = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      T* own = const_cast<T*>(row_at<T>(output.rows, work.tokens[i])) + first_column;
#pragma unroll
      for (int c = 0; c < kExpandColumns; ++c) {
        if (work.tokens[i] >= 0 && first_column + c * kExpandThreads < output.width)
          visit(c, i, own[c * kExpandThreads]);
      }
    }
  };
  float totals[kExpandColumns][kTileTokens] = {};
  each_output([&](int c, int i, T& value) { totals[c][i] = widen(value); });
  int columns[kExpandColumns];
#pragma unroll
  for (int c = 0; c < kExpandColumns; ++c) columns[c] = min(first_column + c * kExpandThreads, output.width - 1);
  const float* shrunk = work.shrunk;
  bool is_narrow = true;
  for (int index = work.first_term; index < work.end_term; ++index) {
    const LowRankTerm& term = params.terms[index];
    with_adapter_type(term.dtype,
                      [&](auto zero) { expand<T, decltype(zero)>(term, shrunk, columns, totals, is_narrow); });
    shrunk += padded_rank(term.rank) * kTileTokens;
  }
  each_output([&](int c, int i, T& value) { value = narrow<T>(totals[c][i]); });
}

}  // namespace hf_paged::cuda
