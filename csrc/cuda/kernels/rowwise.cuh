// Norms and the gated activation. They round where torch's separate operations do. A thread takes N elements at a time.
#pragma once

#include "cuda/api.h"
#include "cuda/kernels/elements.cuh"

namespace hf_paged::cuda {

constexpr int kMaxRowThreads = 512;
constexpr int kMaxRowWarps = kMaxRowThreads / kWarpSize;
constexpr int kNormSharedBytes = 2 * kMaxRowWarps * sizeof(float);

template <typename T>
__device__ __forceinline__ const T* row_at(const Rows& rows, int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

// Gives every thread the sum over the thread block. Each call needs its own `warp_sums`.
__device__ __forceinline__ float block_sum(float value, float* warp_sums) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) sum += warp_sums[warp];
  return sum;
}

// Calls `visit(column, values)` for this thread's share of the block's row of `hidden + residual`.
template <typename T, int N, typename Visit>
__device__ __forceinline__ void visit_norm_input(const NormArgs& args, Visit visit) {
  for (int column = threadIdx.x * N; column < args.shape.width; column += blockDim.x * N) {
    float values[N];
    load_floats(values, row_at<T>(args.hidden, blockIdx.x) + column);
    if (args.residual.data) {
      float residual[N];
      load_floats(residual, row_at<T>(args.residual, blockIdx.x) + column);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = rounded<T>(values[i] + residual[i]);
    }
    visit(column, values);
  }
}

// Grid: x is the row. The later passes find it in the cache, so no width is too large.
template <typename T, int N>
__global__ void __launch_bounds__(kMaxRowThreads) norm_kernel(NormArgs args) {
  float* warp_sums = shared_memory<float>();
  float mean = 0;
  if (args.centered) {
    float sum = 0;
    visit_norm_input<T, N>(args, [&](int, float (&values)[N]) {
#pragma unroll
      for (int i = 0; i < N; ++i) sum += values[i];
    });
    mean = block_sum(sum, warp_sums) / args.shape.width;
  }

  float squares = 0;
  visit_norm_input<T, N>(args, [&](int, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (values[i] - mean) * (values[i] - mean);
  });
  const float scale = rsqrtf(block_sum(squares, warp_sums + kMaxRowWarps) / args.shape.width + args.eps);

  const int64_t row_start = static_cast<int64_t>(blockIdx.x) * args.shape.width;
  visit_norm_input<T, N>(args, [&](int column, float (&values)[N]) {
    if (args.residual.data) store_floats(static_cast<T*>(args.total) + row_start + column, values);
    float weight[N] = {}, bias[N] = {};
    if (args.weight) load_floats(weight, static_cast<const T*>(args.weight) + column);
    if (args.bias) load_floats(bias, static_cast<const T*>(args.bias) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float normed = args.centered ? (values[i] - mean) * scale : rounded<T>(values[i] * scale);
      values[i] = (args.weight ? normed * weight[i] : normed) + bias[i];
    }
    store_floats(static_cast<T*>(args.output) + row_start + column, values);
  });
}

// Grid: x is the row; y and the thread give the columns.
template <typename T, int N>
__global__ void __launch_bounds__(kMaxRowThreads) silu_mul_kernel(SiluMulArgs args) {
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * N;
  if (column >= args.shape.width) return;
  float gate[N], up[N];
  load_floats(gate, row_at<T>(args.gate, blockIdx.x) + column);
  load_floats(up, row_at<T>(args.up, blockIdx.x) + column);
#pragma unroll
  for (int i = 0; i < N; ++i) up[i] *= rounded<T>(gate[i] / (1 + expf(-gate[i])));
  store_floats(static_cast<T*>(args.output) + static_cast<int64_t>(blockIdx.x) * args.shape.width + column, up);
}

}  // namespace hf_paged::cuda
