// The experts' matmul for few rows, where the time goes to reading the weights. There is a kernel for each of the two
// ways that they may lie, and a thread takes N of them at a time.
//
// Grid: x is a row, and y gives the outputs. Only the device knows where the groups start, so every row has a thread
// block. One in `kGroupedRows` of a group's does the work for that many rows, and the others leave at once.
#pragma once

#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kGroupedWarps = 8;
constexpr int kGroupedThreads = kGroupedWarps * kWarpSize;
constexpr int kGroupedRows = 4;

template <typename T>
struct ExpertTile {
  const T* weights;
  int expert, num_rows;

  // False, for all its threads alike, if this thread block has nothing to do.
  __device__ __forceinline__ bool find(const GroupedLinearArgs& args) {
    const int row = blockIdx.x;
    expert = group_of_row(args.group_starts, args.weights.num_experts, row);
    weights = static_cast<const T*>(args.weights.data) + expert * args.weights.expert_stride;
    num_rows = min(kGroupedRows, args.group_starts[expert + 1] - row);
    return num_rows > 0 && (row - args.group_starts[expert]) % kGroupedRows == 0;
  }

  __device__ __forceinline__ void store(const GroupedLinearArgs& args, int row, int output, float sum) const {
    if (row >= num_rows || output >= args.weights.out_features) return;
    if (args.bias.data) sum += widen(row_at<T>(args.bias, expert)[output]);
    const int64_t row_start = static_cast<int64_t>(blockIdx.x + row) * args.weights.out_features;
    static_cast<T*>(args.output)[row_start + output] = narrow<T>(sum);
  }
};

constexpr int kWarpOutputs = 4;
constexpr int kDenseInputsOutputs = kGroupedWarps * kWarpOutputs;

// An output's weights are neighbours. A warp reads along those of `kWarpOutputs` outputs.
template <typename T, int N>
__global__ void __launch_bounds__(kGroupedThreads) dense_inputs_kernel(GroupedLinearArgs args) {
  const int lane = threadIdx.x % kWarpSize;
  const int first_output = blockIdx.y * kDenseInputsOutputs + threadIdx.x / kWarpSize * kWarpOutputs;
  ExpertTile<T> tile;
  if (!tile.find(args) || first_output >= args.weights.out_features) return;

  float sums[kGroupedRows][kWarpOutputs] = {};
#pragma unroll 1
  for (int input = lane * N; input < args.shape.width; input += kWarpSize * N) {
    float weights[kWarpOutputs][N];
#pragma unroll
    for (int j = 0; j < kWarpOutputs; ++j) {
      const int output = min(first_output + j, args.weights.out_features - 1);
      load_floats(weights[j], tile.weights + output * args.weights.out_stride + input);
    }
#pragma unroll
    for (int row = 0; row < kGroupedRows; ++row) {
      if (row >= tile.num_rows) continue;
      float hidden[N];
      load_floats(hidden, row_at<T>(args.hidden, blockIdx.x + row) + input);
#pragma unroll
      for (int j = 0; j < kWarpOutputs; ++j) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[row][j] += hidden[i] * weights[j][i];
      }
    }
  }

  float own_sum = 0;  // Each of the first lanes stores one result.
#pragma unroll
  for (int i = 0; i < kGroupedRows * kWarpOutputs; ++i) {
    if (i / kWarpOutputs >= tile.num_rows) continue;
    const float sum = warp_sum(sums[i / kWarpOutputs][i % kWarpOutputs]);
    if (lane == i) own_sum = sum;
  }
  tile.store(args, lane / kWarpOutputs, first_output + lane % kWarpOutputs, own_sum);
}

constexpr int kOutputLanes = 8;  // Together they read up to 128 contiguous bytes.

template <int N>
using WarpSums = float[kGroupedWarps][kGroupedRows][kOutputLanes * N];

// An input's weights are neighbours. `kOutputLanes` threads read along them, and such teams take the inputs in turn.
template <typename T, int N>
__global__ void __launch_bounds__(kGroupedThreads) dense_outputs_kernel(GroupedLinearArgs args) {
  constexpr int kBlockOutputs = kOutputLanes * N, kTeams = kGroupedThreads / kOutputLanes;
  ExpertTile<T> tile;
  if (!tile.find(args)) return;
  const int first_output = blockIdx.y * kBlockOutputs, column = threadIdx.x % kOutputLanes * N;
  const T* own_weights = tile.weights + min(first_output + column, args.weights.out_features - N);

  float sums[kGroupedRows][N] = {};
#pragma unroll 4
  for (int input = threadIdx.x / kOutputLanes; input < args.shape.width; input += kTeams) {
    float weights[N];
    load_floats(weights, own_weights + input * args.weights.in_stride);
#pragma unroll
    for (int row = 0; row < kGroupedRows; ++row) {
      float hidden[1] = {};
      if (row < tile.num_rows) load_floats(hidden, row_at<T>(args.hidden, blockIdx.x + row) + input);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[row][i] += hidden[0] * weights[i];
    }
  }

  auto& warp_sums = *shared_memory<WarpSums<N>>();
#pragma unroll
  for (int i = 0; i < kGroupedRows * N; ++i) {
    if (i / N >= tile.num_rows) continue;
    const float sum = warp_sum<kOutputLanes>(sums[i / N][i % N]);
    if (threadIdx.x % kWarpSize < kOutputLanes) warp_sums[threadIdx.x / kWarpSize][i / N][column + i % N] = sum;
  }
  __syncthreads();

  static_assert(kGroupedRows * kBlockOutputs <= kGroupedThreads, "a thread stores one result at most");
  const int row = threadIdx.x / kBlockOutputs, output = threadIdx.x % kBlockOutputs;
  if (row >= tile.num_rows) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kGroupedWarps; ++warp) sum += warp_sums[warp][row][output];
  tile.store(args, row, first_output + output, sum);
}

}  // namespace hf_paged::cuda
