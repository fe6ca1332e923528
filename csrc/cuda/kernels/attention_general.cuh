// Attention for every element type and head size, without tensor cores.
//
// A team of neighbouring lanes covers one key, 8 features a lane, loaded straight into registers. Each team keeps its
// own softmax state for the warp's `kWarpRows` rows. Warps with other rows find the same keys in the L1 cache.
#pragma once

#include <cmath>

#include "cuda/kernels/attention_merge.cuh"

namespace hf_paged::cuda {

template <typename T, typename Stored, int kWarpRows>
class GeneralWarp {
 public:
  __device__ __forceinline__ GeneralWarp(const AttentionParams& params, const Work& work, int first_row)
      : key_dim_(params.cache.key_dim), value_dim_(params.cache.value_dim) {
    while (team_size_ * kFeaturePack < max(key_dim_, value_dim_)) team_size_ *= 2;
    team_ = threadIdx.x % kWarpSize / team_size_;
    feature_ = threadIdx.x % team_size_ * kFeaturePack;
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const T* query = head_at<T>(params.query, work.token(first_row + row), work.head(first_row + row));
      if (has_key_features()) load_floats(query_[row], query + feature_);
      scorers_[row] = RowScorer::for_row(params.scoring, work, first_row + row);
      max_score_[row] = kNoScore;
    }
  }

  __device__ __forceinline__ void attend(const AttentionParams& params, const Work& work, int key_warp) {
    const CachedHead<Stored> cached(params.cache, blockIdx.y);
    const int num_teams = kWarpSize / team_size_, step_keys = num_teams * kTeamKeys;
    const int key_begin = max(work.key_begin, scorers_[0].visible_begin), key_end = scorers_[kWarpRows - 1].visible_end;
    for (int first = key_begin + key_warp * step_keys; first < key_end; first += params.key_warps * step_keys) {
      int positions[kTeamKeys], blocks[kTeamKeys];
#pragma unroll
      for (int k = 0; k < kTeamKeys; ++k) {  // A loop of its own, so that the lookups wait for memory together.
        positions[k] = first + k * num_teams + team_;
        blocks[k] = __ldg(work.table + (min(positions[k], key_end - 1) >> params.cache.block_bits));
      }
      Features keys[kTeamKeys] = {}, values[kTeamKeys] = {};  // Zeros stand in for unused slots, which may hold NaN.
#pragma unroll
      for (int k = 0; k < kTeamKeys; ++k) {
        const bool is_used = positions[k] < key_end;
        if (is_used && has_key_features()) keys[k] = cached.load(blocks[k], positions[k], false, feature_);
        if (is_used && has_value_features()) values[k] = cached.load(blocks[k], positions[k], true, feature_);
      }
      float scores[kWarpRows][kTeamKeys];
      multiply_keys(scores, keys);
      to_weights(scores, positions, params.scoring);
      add_values(scores, values);
    }
  }

  // Merges the teams' states and leaves them in shared memory.
  __device__ __forceinline__ void store_states(int warp) {
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float max_score = max_score_[row];
      for (int distance = team_size_; distance < kWarpSize; distance *= 2) {
        max_score = fmaxf(max_score, __shfl_xor_sync(kAllLanes, max_score, distance));
      }
      raise_max_score(row, max_score);
      for (int distance = team_size_; distance < kWarpSize; distance *= 2) {
        weight_sum_[row] += __shfl_xor_sync(kAllLanes, weight_sum_[row], distance);
#pragma unroll
        for (int i = 0; i < kFeaturePack; ++i) output_[row][i] += __shfl_xor_sync(kAllLanes, output_[row][i], distance);
      }
      float* state = warp_state<kWarpRows>(warp, row, value_dim_);
      if (team_ == 0 && has_value_features()) store_floats(state + feature_, output_[row]);
      if (team_ == 0 && feature_ == 0) store_weights(state, value_dim_, max_score, weight_sum_[row]);
    }
  }

 private:
  using Features = typename CachedHead<Stored>::Features;
  static constexpr int kTeamKeys = sizeof(Stored) == 4 ? 2 : 4;  // Up to 128 bytes of keys and values in flight a lane.

  // A team is a power of two wide and covers the wider of the two, so its last lanes may have none.
  __device__ __forceinline__ bool has_key_features() const { return feature_ < key_dim_; }
  __device__ __forceinline__ bool has_value_features() const { return feature_ < value_dim_; }

  __device__ __forceinline__ void multiply_keys(float (&scores)[kWarpRows][kTeamKeys],
                                                const Features (&keys)[kTeamKeys]) const {
#pragma unroll
    for (int k = 0; k < kTeamKeys; ++k) {
      float key[kFeaturePack];
      keys[k].to_floats(key);
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        scores[row][k] = 0;
#pragma unroll
        for (int i = 0; i < kFeaturePack; ++i) scores[row][k] += query_[row][i] * key[i];
      }
    }
    for (int distance = 1; distance < team_size_; distance *= 2) {
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
#pragma unroll
        for (int k = 0; k < kTeamKeys; ++k) scores[row][k] += __shfl_xor_sync(kAllLanes, scores[row][k], distance);
      }
    }
  }

  __device__ __forceinline__ void to_weights(float (&scores)[kWarpRows][kTeamKeys], const int (&positions)[kTeamKeys],
                                             const Scoring& scoring) {
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const auto score = [&](int k) -> float& { return scores[row][k]; };
      scorers_[row].template score<kTeamKeys>(scoring, score, [&](int k) { return positions[k]; });
      float max_score = max_score_[row];
#pragma unroll
      for (int k = 0; k < kTeamKeys; ++k) max_score = fmaxf(max_score, scores[row][k]);
      raise_max_score(row, max_score);
#pragma unroll
      for (int k = 0; k < kTeamKeys; ++k) {
        scores[row][k] = exp2f(scores[row][k] - max_score);
        weight_sum_[row] += scores[row][k];
      }
    }
  }

  __device__ __forceinline__ void add_values(const float (&weights)[kWarpRows][kTeamKeys],
                                             const Features (&values)[kTeamKeys]) {
#pragma unroll
    for (int k = 0; k < kTeamKeys; ++k) {
      float value[kFeaturePack];
      values[k].to_floats(value);
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
#pragma unroll
        for (int i = 0; i < kFeaturePack; ++i) output_[row][i] += weights[row][k] * value[i];
      }
    }
  }

  __device__ __forceinline__ void raise_max_score(int row, float max_score) {
    const float rescale = exp2f(max_score_[row] - max_score);
    max_score_[row] = max_score;
    weight_sum_[row] *= rescale;
#pragma unroll
    for (int i = 0; i < kFeaturePack; ++i) output_[row][i] *= rescale;
  }

  int key_dim_, value_dim_, team_size_ = 1, team_, feature_;
  RowScorer scorers_[kWarpRows];
  float query_[kWarpRows][kFeaturePack] = {}, output_[kWarpRows][kFeaturePack] = {};
  float max_score_[kWarpRows], weight_sum_[kWarpRows] = {};
};

template <typename T, typename Stored, int kWarpRows>
__global__ void __launch_bounds__(kAttentionThreads, 2) general_attention_kernel(AttentionParams params) {
  Work work;
  if (!find_work(params, work)) return;
  const int warp = threadIdx.x / kWarpSize, first_row = warp / params.key_warps * kWarpRows;
  if (first_row < work.num_rows) {
    GeneralWarp<T, Stored, kWarpRows> rows(params, work, first_row);
    rows.attend(params, work, warp % params.key_warps);
    rows.store_states(warp);
  }
  finish_tile<T, kWarpRows>(params, work, params.cache.value_dim);
}

}  // namespace hf_paged::cuda
