// Softmax states, and how those of several warps, then of several splits, become one result.
//
// A row's state over some of its keys is `value_dim` floats of weighted values, the largest score, and the sum of the
// weights, which are relative to that score. States have this form in shared memory and in the workspace alike.
#pragma once

#include <cfloat>

#include "cuda/kernels/attention_scores.cuh"

namespace hf_paged::cuda {

constexpr int kFeaturePack = 8;
// The largest score before any key is seen. It is finite, since infinity less infinity would be NaN.
constexpr float kNoScore = -FLT_MAX;

// Room for the two extra floats that keeps the states aligned, and in different banks.
__host__ __device__ constexpr int state_floats(int value_dim) { return value_dim + 8; }

__host__ __device__ constexpr int warp_states_bytes(int warp_rows, int value_dim) {
  return kAttentionWarps * warp_rows * state_floats(value_dim) * sizeof(float);
}

__device__ __forceinline__ void store_weights(float* state, int value_dim, float max_score, float weight_sum) {
  state[value_dim] = max_score;
  state[value_dim + 1] = weight_sum;
}

// `kFeaturePack` features of the union of `count` states that lie `stride` floats apart.
struct MergedState {
  float values[kFeaturePack] = {};
  float max_score = kNoScore, weight_sum = 0;

  __device__ __forceinline__ MergedState(const float* states, int count, int stride, int value_dim, int feature) {
    for (int i = 0; i < count; ++i) max_score = fmaxf(max_score, states[i * stride + value_dim]);
    for (int i = 0; i < count; ++i) {
      const float* state = states + i * stride;
      const float rescale = exp2f(state[value_dim] - max_score);
      weight_sum += rescale * state[value_dim + 1];
      float part[kFeaturePack];
      Pack<float, kFeaturePack>::load(state + feature).to_floats(part);
#pragma unroll
      for (int j = 0; j < kFeaturePack; ++j) values[j] += rescale * part[j];
    }
  }

  // The state must cover all of the row's keys. The sink joins only here, so that it counts once.
  template <typename T>
  __device__ __forceinline__ void store_output(const AttentionParams& params, int token, int head, int feature) {
    // A sink far above the scores makes the sum infinite, which rightly gives zeros.
    if (params.scoring.sinks) weight_sum += exp2f(__ldg(params.scoring.sinks + head) * kLog2E - max_score);
    const float inverse = weight_sum == 0 ? 0 : 1 / weight_sum;
#pragma unroll
    for (int j = 0; j < kFeaturePack; ++j) values[j] *= inverse;
    const int64_t row = static_cast<int64_t>(token) * params.query.num_heads + head;
    store_floats(static_cast<T*>(params.output) + row * params.cache.value_dim + feature, values);
  }
};

// The workspace is [num_seqs, num_heads, num_splits] states.
__device__ __forceinline__ float* split_state(const AttentionParams& params, int seq, int head, int split) {
  const int64_t index = (static_cast<int64_t>(seq) * params.query.num_heads + head) * params.num_splits + split;
  return params.workspace + index * state_floats(params.cache.value_dim);
}

// Where a warp leaves a row's state for `finish_tile`. Warps with the same rows are neighbours.
template <int kWarpRows>
__device__ __forceinline__ float* warp_state(int warp, int warp_row, int value_dim) {
  return shared_memory<float>() + (warp * kWarpRows + warp_row) * state_floats(value_dim);
}

// Merges the warps' states into the output or, for a part of the context, into the workspace. All threads call it.
template <typename T, int kWarpRows>
__device__ __forceinline__ void finish_tile(const AttentionParams& params, const Work& work, int value_dim) {
  __syncthreads();
  const int packs_per_row = value_dim / kFeaturePack;
  for (int item = threadIdx.x; item < work.num_rows * packs_per_row; item += kAttentionThreads) {
    const int row = item / packs_per_row, feature = item % packs_per_row * kFeaturePack;
    const float* states = warp_state<kWarpRows>(row / kWarpRows * params.key_warps, row % kWarpRows, value_dim);
    MergedState merged(states, params.key_warps, kWarpRows * state_floats(value_dim), value_dim, feature);
    if (work.is_only_split) {
      merged.store_output<T>(params, work.token(row), work.head(row), feature);
    } else {
      float* state = split_state(params, work.seq, work.head(row), blockIdx.z);
      store_floats(state + feature, merged.values);
      if (feature == 0) store_weights(state, value_dim, merged.max_score, merged.weight_sum);
    }
  }
}

// Grid: x is the sequence; y and the thread give the head and its features.
template <typename T>
__global__ void __launch_bounds__(kAttentionThreads) merge_splits_kernel(AttentionParams params) {
  follow_previous_kernel();
  const int seq = blockIdx.x, item = blockIdx.y * kAttentionThreads + threadIdx.x;
  const int value_dim = params.cache.value_dim, packs_per_row = value_dim / kFeaturePack;
  const int head = item / packs_per_row, feature = item % packs_per_row * kFeaturePack;
  if (head >= params.query.num_heads || query_len(params.batch, seq) != 1) return;
  const int context_len = params.batch.context_lens[seq];
  const int num_keys = context_len - first_visible(params.scoring, context_len - 1);
  const int used_splits = ceil_div(num_keys, keys_per_split(num_keys, params.num_splits));
  if (used_splits <= 1) return;  // `finish_tile` wrote the output itself.
  MergedState merged(split_state(params, seq, head, 0), used_splits, state_floats(value_dim), value_dim, feature);
  merged.store_output<T>(params, params.batch.query_starts[seq], head, feature);
}

}  // namespace hf_paged::cuda
