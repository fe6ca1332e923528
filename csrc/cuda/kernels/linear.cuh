// The product of few rows with up to three 16-bit weights, each where it lies. Its time is that of reading them.
//
// A thread block has `16 * kWeightTiles` rows of weights, and its warps take the inputs in turn. The weights go
// straight into registers as the left operand, and eight rows are the right one. A sum may take its inputs in any
// order, so each lane passes off 8 neighbours as those that two fragments assign to it, in both operands alike.
#pragma once

#include "cuda/kernels/activations.cuh"
#include "cuda/kernels/layout.cuh"
#include "cuda/kernels/mma.cuh"

namespace hf_paged::cuda {

constexpr int kPrefetchedInputs = 1024;  // Of each row of weights, while the kernel ahead is still running.
constexpr int kLinearLaneInputs = 8;
constexpr int kLinearStepInputs = 4 * kLinearLaneInputs;

// Which weights a thread block has. They come in groups of eight, and with a gate every other group is the gate's.
template <int kGroups>
class WeightTile {
 public:
  __host__ __device__ static int num_tiles(const LinearArgs& args, int part) {
    return ceil_div(args.parts[part].out_features, args.is_gated ? 4 * kGroups : 8 * kGroups);
  }

  __device__ __forceinline__ explicit WeightTile(const LinearArgs& args) : args_(args), tile_(blockIdx.x) {
#pragma unroll
    for (int part = 0; part < kMaxLinearParts - 1; ++part) {
      if (part_ == part && tile_ >= num_tiles(args, part)) {
        tile_ -= num_tiles(args, part);
        first_column_ += args.parts[part].out_features;
        ++part_;
      }
    }
  }

  __device__ __forceinline__ LinearPart part(int group) const {
    const int index = args_.is_gated ? group % 2 : part_;
    return index == 0 ? args_.parts[0] : index == 1 ? args_.parts[1] : args_.parts[2];
  }

  // The first of the group's, within its part.
  __device__ __forceinline__ int output(int group) const {
    return 8 * (args_.is_gated ? tile_ * kGroups / 2 + group / 2 : tile_ * kGroups + group);
  }

  __device__ __forceinline__ int first_column() const { return first_column_; }

 private:
  const LinearArgs& args_;
  int tile_, part_ = 0, first_column_ = 0;
};

// A lane has the weights of `kSteps` steps on their way at once.
template <typename T, int kRowTiles, int kWeightTiles, int kSteps, int kMaxWarps>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) linear_kernel(LinearArgs args) {
  constexpr int kGroups = 2 * kWeightTiles, kWarpInputs = kSteps * kLinearStepInputs;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, num_warps = blockDim.x / kWarpSize;
  const int in_features = args.shape.width, num_rows = args.shape.num_rows, stride = num_warps * kWarpInputs;
  const WeightTile<kGroups> tile(args);
  const T* weights[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const LinearPart part = tile.part(group);
    weights[group] = row_at<T>(part.weight, min(tile.output(group) + lane / 4, part.out_features - 1));
    for (int input = (4 * warp + lane % 4) * 64; input < min(in_features, kPrefetchedInputs);
         input += 4 * num_warps * 64) {
      ptx::prefetch(weights[group] + input);
    }
  }
  follow_previous_kernel();

  float sums[kWeightTiles][kRowTiles][4] = {};
#pragma unroll 1
  for (int start = warp * kWarpInputs; start < in_features; start += stride) {
    const auto input = [&](int step) { return start + step * kLinearStepInputs + lane % 4 * kLinearLaneInputs; };
    uint4 left[kSteps][kGroups] = {}, right[kSteps][kRowTiles] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (input(step) < in_features) left[step][group] = ptx::load_once(weights[group] + input(step));
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int n = 0; n < kRowTiles; ++n) {
        const int row = 8 * n + lane / 4;
        if (input(step) < in_features && row < num_rows) {
          right[step][n] = Pack<T, kLinearLaneInputs>::load_input(row_at<T>(args.hidden, row) + input(step)).words[0];
        }
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int m = 0; m < kWeightTiles; ++m) {
        const uint4 &upper = left[step][2 * m], &lower = left[step][2 * m + 1];
#pragma unroll
        for (int n = 0; n < kRowTiles; ++n) {
          multiply_add<T>(sums[m][n], {upper.x, lower.x, upper.y, lower.y}, right[step][n].x, right[step][n].y);
          multiply_add<T>(sums[m][n], {upper.z, lower.z, upper.w, lower.w}, right[step][n].z, right[step][n].w);
        }
      }
    }
  }

  using WarpSums = float[8 * kRowTiles][kGroups][8];
  WarpSums* warp_sums = shared_memory<WarpSums>();
#pragma unroll
  for (int i = 0; i < kWeightTiles * kRowTiles * 4; ++i) {
    const int m = i / 4 / kRowTiles, n = i / 4 % kRowTiles;
    warp_sums[warp][8 * n + lane % 4 * 2 + i % 2][2 * m + i % 4 / 2][lane / 4] = sums[m][n][i % 4];
  }
  __syncthreads();

  for (int item = threadIdx.x; item < num_rows * kGroups * 8; item += blockDim.x) {
    const int row = item / (kGroups * 8), group = item / 8 % kGroups, output = tile.output(group) + item % 8;
    if (output >= tile.part(group).out_features || (args.is_gated && group % 2)) continue;
    const auto total = [&](int own) {
      const T* bias = static_cast<const T*>(tile.part(own).bias);
      float sum = bias ? widen(bias[output]) : 0;
      for (int other = 0; other < num_warps; ++other) sum += warp_sums[other][row][own][item % 8];
      return sum;
    };
    float result = total(group);
    if (args.is_gated)
      result = rounded<T>(activated(rounded<T>(result), args.activation)) * rounded<T>(total(group + 1));
    const int64_t index = row * args.output_stride + tile.first_column() + output;
    if (args.is_output_float32) {
      static_cast<float*>(args.output)[index] = result;
    } else {
      static_cast<T*>(args.output)[index] = narrow<T>(result);
    }
  }
}

}  // namespace hf_paged::cuda
