// Norms and activations. They round where the reference does. A thread takes N elements at a time.
#pragma once

#include "cuda/kernels/activations.cuh"
#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kMaxRowThreads = 512;
constexpr int kMaxRowWarps = kMaxRowThreads / kWarpSize;
constexpr int kNormSharedBytes = 2 * kMaxRowWarps * sizeof(float);

// Gives every thread the sum over the thread block. Each call needs its own `warp_sums`.
__device__ __forceinline__ float block_sum(float value, float* warp_sums) {
  value = warp_sum(value);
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
  if (args.weight && blockIdx.x == 0)
    ptx::prefetch(static_cast<const T*>(args.weight) + threadIdx.x * N % args.shape.width);
  follow_previous_kernel();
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
      const float normed = (values[i] - mean) * scale;
      values[i] = (args.weight ? normed * (weight[i] + args.weight_offset) : normed) + bias[i];
    }
    store_floats(static_cast<T*>(args.output) + row_start + column, values);
  });
}

// Grid: x is the row; y and the thread give the columns.
template <typename T, int N>
__global__ void __launch_bounds__(kMaxRowThreads) activate_kernel(ActivateArgs args) {
  follow_previous_kernel();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * N;
  if (column >= args.shape.width) return;
  float values[N], factor[N] = {};
  load_floats(values, row_at<T>(args.hidden, blockIdx.x) + column);
  if (args.factor.data) load_floats(factor, row_at<T>(args.factor, blockIdx.x) + column);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = activated(values[i], args.activation);
    if (args.factor.data) values[i] = rounded<T>(values[i]) * factor[i];
  }
  store_floats(static_cast<T*>(args.output) + static_cast<int64_t>(blockIdx.x) * args.shape.width + column, values);
}

}  // namespace hf_paged::cuda
