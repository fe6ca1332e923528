// Quantized weights: their product with few rows, and their expansion for a library's matmul.
//
// Both round each weight to the activations' type first, so the two ways multiply the same numbers.
#pragma once

#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/layout.cuh"
#include "cuda/kernels/mma.cuh"

namespace hf_paged::cuda {

// N neighbouring weights of one output, which lie in one group. Value-initialized, they are zeros.
template <int kBits, int N>
struct WeightRun {
  Codes<kBits, N> codes;
  float zero, scale;

  __device__ __forceinline__ static WeightRun load(const QuantizedWeights& weights, int expert, int output, int input) {
    const int group = input / weights.group_size;
    const auto index = [&](const Table& table) { return expert * table.expert_stride + output * table.row_stride; };
    const auto* codes = static_cast<const uint8_t*>(weights.codes.data) + index(weights.codes) + input / (8 / kBits);
    const auto* zeros = static_cast<const int8_t*>(weights.zeros.data);
    return {Codes<kBits, N>::load_input(codes), zeros ? zeros[index(weights.zeros) + group] : 0.0f,
            load_scale(weights, index(weights.scales) + group)};
  }

  __device__ __forceinline__ void to_floats(float (&values)[kCodePack], int first, bool is_signed) const {
    codes.to_floats(values, first, kBits == 8 && is_signed, zero, scale);
  }

 private:
  __device__ __forceinline__ static float load_scale(const QuantizedWeights& weights, int64_t index) {
    const void* scales = weights.scales.data;
    if (weights.scale_dtype == DType::kBFloat16) return widen(static_cast<const __nv_bfloat16*>(scales)[index]);
    if (weights.scale_dtype == DType::kFloat16) return widen(static_cast<const __half*>(scales)[index]);
    return static_cast<const float*>(scales)[index];
  }
};

constexpr int kDequantizeThreads = 128;

// Grid: x is the output; y and the thread give `kCodePack` of its weights.
template <typename T, int kBits>
__global__ void __launch_bounds__(kDequantizeThreads) dequantize_kernel(DequantizeArgs args) {
  const int input = (blockIdx.y * kDequantizeThreads + threadIdx.x) * kCodePack;
  if (input >= args.weights.in_features) return;
  float values[kCodePack];
  WeightRun<kBits, kCodePack>::load(args.weights, 0, blockIdx.x, input).to_floats(values, 0, args.weights.is_signed);
  store_floats(static_cast<T*>(args.output) + static_cast<int64_t>(blockIdx.x) * args.weights.in_features + input,
               values);
}

// A thread block multiplies a tile of outputs and rows, and its warps take the inputs in turn. Lane `4 * g + t` reads
// 16 bytes of codes for outputs `g` and `g + 8`, next to those of the other three lanes with its `g`.
constexpr int kTileOutputs = kMmaRows;
constexpr int kTileRows = 16;
constexpr int kMaxQuantizedWarps = 8;

template <int kBits>
constexpr int kLaneInputs = 128 / kBits;
template <int kBits>
constexpr int kWarpInputs = 4 * kLaneInputs<kBits>;

using TileSums = float[kTileRows][kTileOutputs];

struct RowTile {
  int expert, first_row, num_rows;
};

// The weights are the left operand, and eight rows the right one. A sum may take its inputs in any order, so each lane
// passes off its own neighbours as those that the fragments assign to it, in both operands alike.
template <typename T>
class TensorCoreSums {
 public:
  __device__ __forceinline__ void add(const float (&weights)[2][kCodePack], const Rows& hidden, const RowTile& tile,
                                      int input, bool is_used) {
    uint32_t left[2][4];
#pragma unroll
    for (int i = 0; i < kCodePack; ++i) {
      left[i / 4][i % 4] = pack_pair<T>(weights[i % 2][i / 2 * 2], weights[i % 2][i / 2 * 2 + 1]);
    }
#pragma unroll
    for (int n = 0; n < kTileRows / 8; ++n) {
      if (8 * n >= tile.num_rows) continue;
      const int row = 8 * n + threadIdx.x % kWarpSize / 4;
      uint4 right = {};
      if (is_used && row < tile.num_rows) {
        right = Pack<T, kCodePack>::load_input(row_at<T>(hidden, tile.first_row + row) + input).words[0];
      }
      multiply_add<T>(sums_[n], left[0], right.x, right.y);
      multiply_add<T>(sums_[n], left[1], right.z, right.w);
    }
  }

  __device__ __forceinline__ void store(TileSums& target, int) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int n = 0; n < kTileRows / 8; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) target[8 * n + lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums_[n][i];
    }
  }

 private:
  float sums_[kTileRows / 8][4] = {};
};

// For the types that a card's tensor cores do not take.
template <typename T>
class PlainSums {
 public:
  __device__ __forceinline__ void add(const float (&weights)[2][kCodePack], const Rows& hidden, const RowTile& tile,
                                      int input, bool is_used) {
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      if (!is_used || row >= tile.num_rows) break;
      float inputs[kCodePack];
      load_floats(inputs, row_at<T>(hidden, tile.first_row + row) + input);
#pragma unroll
      for (int i = 0; i < 2 * kCodePack; ++i) sums_[row][i % 2] += inputs[i / 2] * rounded<T>(weights[i % 2][i / 2]);
    }
  }

  __device__ __forceinline__ void store(TileSums& target, int num_rows) const {
#pragma unroll
    for (int i = 0; i < 2 * kTileRows; ++i) {
      if (i / 2 >= num_rows) break;
      float sum = sums_[i / 2][i % 2];
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (threadIdx.x % 4 == 0) target[i / 2][threadIdx.x % kWarpSize / 4 + i % 2 * 8] = sum;
    }
  }

 private:
  float sums_[kTileRows][2] = {};
};

// Without experts, the grid's x is the tile. With them it is a row, as in grouped_linear.cuh, and most get no rows.
__device__ __forceinline__ RowTile find_row_tile(const QuantizedLinearArgs& args) {
  const int index = blockIdx.x;
  if (!args.group_starts) return {0, index * kTileRows, min(kTileRows, args.num_rows - index * kTileRows)};
  const int expert = group_of_row(args.group_starts, args.num_experts, index);
  const bool starts_tile = (index - args.group_starts[expert]) % kTileRows == 0;
  return {expert, index, starts_tile ? min(kTileRows, args.group_starts[expert + 1] - index) : 0};
}

// Grid: x gives the rows, and y the outputs.
template <typename T, int kBits, typename Sums>
__global__ void __launch_bounds__(kMaxQuantizedWarps* kWarpSize, 2) quantized_linear_kernel(QuantizedLinearArgs args) {
  using Run = WeightRun<kBits, kLaneInputs<kBits>>;
  follow_previous_kernel();
  const QuantizedWeights& weights = args.weights;
  const RowTile tile = find_row_tile(args);
  if (tile.num_rows <= 0) return;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, num_warps = blockDim.x / kWarpSize;
  const int first_output = blockIdx.y * kTileOutputs, stride = num_warps * kWarpInputs<kBits>;
  const auto load = [&](int half, int input) {
    const int output = min(first_output + lane / 4 + 8 * half, weights.out_features - 1);
    return input < weights.in_features ? Run::load(weights, tile.expert, output, input) : Run{};
  };

  Sums sums;
  int input = warp * kWarpInputs<kBits> + lane % 4 * kLaneInputs<kBits>;
  Run next[2] = {load(0, input), load(1, input)};
#pragma unroll 1
  for (int start = warp * kWarpInputs<kBits>; start < weights.in_features; start += stride, input += stride) {
    const Run runs[2] = {next[0], next[1]};
    next[0] = load(0, input + stride), next[1] = load(1, input + stride);  // On their way while these are multiplied.
#pragma unroll
    for (int first = 0; first < kLaneInputs<kBits>; first += kCodePack) {
      float values[2][kCodePack];
      runs[0].to_floats(values[0], first, weights.is_signed);
      runs[1].to_floats(values[1], first, weights.is_signed);
      sums.add(values, args.hidden, tile, input + first, input < weights.in_features);
    }
  }

  TileSums* warp_sums = shared_memory<TileSums>();
  sums.store(warp_sums[warp], tile.num_rows);
  __syncthreads();
  for (int item = threadIdx.x; item < tile.num_rows * kTileOutputs; item += blockDim.x) {
    const int row = item / kTileOutputs, column = item % kTileOutputs, output = first_output + column;
    if (output >= weights.out_features) continue;
    float sum = args.bias.data ? widen(row_at<T>(args.bias, tile.expert)[output]) : 0;
    for (int other = 0; other < num_warps; ++other) sum += warp_sums[other][row][column];
    const int64_t index = static_cast<int64_t>(tile.first_row + row) * weights.out_features + output;
    if (args.is_output_float32) {
      static_cast<float*>(args.output)[index] = sum;
    } else {
      static_cast<T*>(args.output)[index] = narrow<T>(sum);
    }
  }
}

}  // namespace hf_paged::cuda
