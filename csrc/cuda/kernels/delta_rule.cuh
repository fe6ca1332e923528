// The gated delta rule, token after token, with the state in registers from a sequence's first token to its last.
//
// The columns of a state, one for each feature of the value, do not depend on each other. Four lanes of a warp share
// the rows of a column, so a token needs two short sums and no barrier. The tokens come through shared memory,
// `kStagedTokens` at a time. Keys are padded with zeros to `kMaxKeyDim` features.
#pragma once

#include <cmath>

#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kDeltaWarps = 4;
constexpr int kDeltaThreads = kDeltaWarps * kWarpSize;
constexpr int kWarpColumns = 8;  // 32 bytes of a state's row, which is the least that a card reads.
constexpr int kDeltaColumns = kDeltaWarps * kWarpColumns;
constexpr int kStagedTokens = 16;

template <int kMaxKeyDim>
struct alignas(16) StagedToken {
  float query[kMaxKeyDim], key[kMaxKeyDim], value[kDeltaColumns];
  float decay, beta;
};

// A warp copies a head, scaled to this length.
template <typename T, int kMaxKeyDim>
__device__ __forceinline__ void stage_scaled(float* target, const T* head, int key_dim, float length) {
  const int lane = threadIdx.x % kWarpSize;
  float features[kMaxKeyDim / kWarpSize], squares = 0;
#pragma unroll
  for (int i = 0; i < kMaxKeyDim / kWarpSize; ++i) {
    features[i] = i * kWarpSize + lane < key_dim ? widen(head[i * kWarpSize + lane]) : 0;
    squares += features[i] * features[i];
  }
  const float scale = length * rsqrtf(warp_sum(squares) + 1e-6f);
#pragma unroll
  for (int i = 0; i < kMaxKeyDim / kWarpSize; ++i) target[i * kWarpSize + lane] = features[i] * scale;
}

// A warp copies all that the thread block needs of a token.
template <typename T, int kMaxKeyDim>
__device__ __forceinline__ void stage_token(const DeltaRuleArgs& args, int token, StagedToken<kMaxKeyDim>& staged) {
  static_assert(kDeltaColumns == kWarpSize, "each lane copies one feature of the value");
  const int head = blockIdx.y, key_head = head / (args.value.num_heads / args.key.num_heads);
  const int lane = threadIdx.x % kWarpSize, column = blockIdx.z * kDeltaColumns + lane;
  const int64_t gate = static_cast<int64_t>(token) * args.value.num_heads + head;
  const float value = column < args.value_dim ? widen(head_at<T>(args.value, token, head)[column]) : 0;
  const float log_decay = __ldg(args.log_decay + gate), beta = __ldg(args.beta + gate);
  stage_scaled<T, kMaxKeyDim>(staged.query, head_at<T>(args.query, token, key_head), args.key_dim,
                              rsqrtf(args.key_dim));
  stage_scaled<T, kMaxKeyDim>(staged.key, head_at<T>(args.key, token, key_head), args.key_dim, 1);
  staged.value[lane] = value;
  if (lane == 0) {
    staged.decay = expf(log_decay);
    staged.beta = beta;
  }
}

// One lane's rows of one column of a state.
template <int kMaxKeyDim>
class StateColumn {
 public:
  // `first` is the column's entry in row 0. With no rows, nothing is read or written.
  __device__ __forceinline__ StateColumn(float* first, int num_rows, int stride)
      : first_(first), num_rows_(num_rows), stride_(stride) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) entries_[i] = row(i) < num_rows_ ? first_[row(i) * stride_] : 0;
  }

  // Takes in a token, and returns this column's feature of its output.
  __device__ __forceinline__ float advance(const StagedToken<kMaxKeyDim>& token, float value) {
    const float correction = token.beta * (value - token.decay * dot(token.key));
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) entries_[i] = token.decay * entries_[i] + token.key[row(i)] * correction;
    return dot(token.query);
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (row(i) < num_rows_) first_[row(i) * stride_] = entries_[i];
    }
  }

 private:
  static constexpr int kColumnLanes = kWarpSize / kWarpColumns;
  static constexpr int kLaneRows = kMaxKeyDim / kColumnLanes;
  static constexpr int kRun = 4;  // A lane's rows come in runs, so that one load from shared memory serves each.

  __device__ __forceinline__ static int row(int i) {
    return (i / kRun * kColumnLanes + threadIdx.x % kWarpSize / kWarpColumns) * kRun + i % kRun;
  }

  __device__ __forceinline__ float dot(const float (&head)[kMaxKeyDim]) const {
    float sums[kRun] = {};  // Several, so that the additions need not wait for each other.
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sums[i % kRun] += entries_[i] * head[row(i)];
    return warp_sum<kWarpColumns>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  float* first_;
  int num_rows_, stride_;
  float entries_[kLaneRows];
};

// Grid: x is the sequence, y the head, and z gives `kDeltaColumns` columns of its state.
template <typename T, int kMaxKeyDim>
__global__ void __launch_bounds__(kDeltaThreads, 2) delta_rule_kernel(DeltaRuleArgs args) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int staged_column = warp * kWarpColumns + lane % kWarpColumns,
            column = blockIdx.z * kDeltaColumns + staged_column;
  const bool has_column = column < args.value_dim;
  const int64_t state_index = static_cast<int64_t>(args.slots[blockIdx.x]) * args.value.num_heads + blockIdx.y;
  float* own_state = args.states + state_index * args.key_dim * args.value_dim + column;
  StateColumn<kMaxKeyDim> state(own_state, has_column ? args.key_dim : 0, args.value_dim);

  auto* staged = shared_memory<StagedToken<kMaxKeyDim>>();
  const int end = args.query_starts[blockIdx.x + 1];
  for (int first = args.query_starts[blockIdx.x]; first < end; first += kStagedTokens) {
    const int num_staged = min(kStagedTokens, end - first);
#pragma unroll 1
    for (int i = warp; i < num_staged; i += kDeltaWarps) stage_token<T>(args, first + i, staged[i]);
    __syncthreads();  // The tokens are in.
#pragma unroll 1
    for (int i = 0; i < num_staged; ++i) {
      const float output = state.advance(staged[i], staged[i].value[staged_column]);
      const int64_t row = static_cast<int64_t>(first + i) * args.value.num_heads + blockIdx.y;
      if (has_column && lane < kWarpColumns)
        static_cast<T*>(args.output)[row * args.value_dim + column] = narrow<T>(output);
    }
    __syncthreads();  // Nobody still reads them.
  }
  state.store();
}

}  // namespace hf_paged::cuda
