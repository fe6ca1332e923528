// Attention on tensor cores, for the 16-bit types.
//
// A warp holds 16 rows. For a prompt each warp has its own rows and all of a tile's keys; for a decode step all hold
// the query group and take a quarter of the keys each. A prompt's block loads one of its two tiles while it
// works on the other. A decode step has little work and waits for memory, so it keeps both on their way.
#pragma once

#include <cmath>

#include "cuda/kernels/attention_merge.cuh"
#include "cuda/kernels/attention_tiles.cuh"
#include "cuda/kernels/mma.cuh"

namespace hf_paged::cuda {

template <typename T, int kKeyDim, int kValueDim, int kWarpKeys>
class MmaWarp {
 public:
  __device__ __forceinline__ MmaWarp(const AttentionParams& params, const Work& work, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_row(half);
      const T* query = head_at<T>(params.query, work.token(row), work.head(row)) + lane_column();
#pragma unroll
      for (int step = 0; step < kKeyDim / 16; ++step) {
        query_[step][half] = __ldg(reinterpret_cast<const uint32_t*>(query + 16 * step));
        query_[step][half + 2] = __ldg(reinterpret_cast<const uint32_t*>(query + 16 * step + 8));
      }
      scorers_[half] = RowScorer::for_row(params.scoring, work, row);
    }
  }

  __device__ __forceinline__ void multiply_keys(const TileRow<T, kKeyDim>* keys) {
#pragma unroll
    for (int n = 0; n < kWarpKeys / 8; ++n) scores_[n][0] = scores_[n][1] = scores_[n][2] = scores_[n][3] = 0;
    const int key = lane() % 8 + lane() / 16 * 8, feature = lane() / 8 % 2 * 8;
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step) {
#pragma unroll
      for (int n = 0; n < kWarpKeys / 8; n += 2) {
        uint32_t b[4];
        ptx::ldmatrix(b, &keys[8 * n + key][16 * step + feature]);
        multiply_add<T>(scores_[n], query_[step], b[0], b[1]);
        multiply_add<T>(scores_[n + 1], query_[step], b[2], b[3]);
      }
    }
  }

  // Turns the products with the keys from `first_key` on into weights.
  __device__ __forceinline__ void to_weights(int first_key, const Scoring& scoring) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = [&](int i) -> float& { return scores_[i / 2][2 * half + i % 2]; };
      const auto key_position = [&](int i) { return first_key + lane_column() + i / 2 * 8 + i % 2; };
      scorers_[half].template score<kWarpKeys / 4>(scoring, score, key_position);
      float max_score = max_score_[half];
#pragma unroll
      for (int i = 0; i < kWarpKeys / 4; ++i) max_score = fmaxf(max_score, score(i));
      max_score = fmaxf(max_score, __shfl_xor_sync(kAllLanes, max_score, 1));
      max_score = fmaxf(max_score, __shfl_xor_sync(kAllLanes, max_score, 2));

      const float rescale = exp2f(max_score_[half] - max_score);
      max_score_[half] = max_score;
      weight_sum_[half] *= rescale;
#pragma unroll
      for (int i = 0; i < kValueDim / 4; ++i) output_[i / 2][2 * half + i % 2] *= rescale;
#pragma unroll
      for (int i = 0; i < kWarpKeys / 4; ++i) {
        score(i) = exp2f(score(i) - max_score);
        weight_sum_[half] += score(i);
      }
    }
  }

  __device__ __forceinline__ void add_values(const TileRow<T, kValueDim>* values) {
    const int key = lane() % 16, feature = lane() / 16 * 8;
#pragma unroll
    for (int step = 0; step < kWarpKeys / 16; ++step) {
      // Two neighbouring result fragments have the layout of one left operand.
      const float *left = scores_[2 * step], *right = scores_[2 * step + 1];
      const uint32_t weights[4] = {pack_pair<T>(left[0], left[1]), pack_pair<T>(left[2], left[3]),
                                   pack_pair<T>(right[0], right[1]), pack_pair<T>(right[2], right[3])};
#pragma unroll
      for (int n = 0; n < kValueDim / 8; n += 2) {
        uint32_t b[4];
        ptx::ldmatrix_transposed(b, &values[16 * step + key][8 * n + feature]);
        multiply_add<T>(output_[n], weights, b[0], b[1]);
        multiply_add<T>(output_[n + 1], weights, b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ void store_states(int warp) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float weight_sum = weight_sum_[half];
      weight_sum += __shfl_xor_sync(kAllLanes, weight_sum, 1);
      weight_sum += __shfl_xor_sync(kAllLanes, weight_sum, 2);
      float* state = warp_state<kMmaRows>(warp, lane_row(half), kValueDim);
      if (lane_column() == 0) store_weights(state, kValueDim, max_score_[half], weight_sum);
#pragma unroll
      for (int n = 0; n < kValueDim / 8; ++n) {
        const float pair[2] = {output_[n][2 * half], output_[n][2 * half + 1]};
        store_floats(state + 8 * n + lane_column(), pair);
      }
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ static int lane_row(int half) { return lane() / 4 + 8 * half; }
  __device__ __forceinline__ static int lane_column() { return lane() % 4 * 2; }

  uint32_t query_[kKeyDim / 16][4];
  float scores_[kWarpKeys / 8][4], output_[kValueDim / 8][4] = {};
  float max_score_[2] = {kNoScore, kNoScore};
  float weight_sum_[2] = {};  // Over this lane's columns only.
  RowScorer scorers_[2];
};

template <typename T, typename Stored, int kKeyDim, int kValueDim, int kKeyWarps>
__global__ void __launch_bounds__(kAttentionThreads, kKeyWarps > 1 && kKeyDim <= 128 && sizeof(Stored) == 2 ? 3 : 2)
    mma_attention_kernel(AttentionParams params) {
  using Tiles = KvTiles<T, kKeyDim, kValueDim>;
  static_assert(sizeof(Tiles) >= warp_states_bytes(kMmaRows, kValueDim), "the states reuse the tiles");
  constexpr int kWarpKeys = kTileKeys / kKeyWarps;
  constexpr bool kLoadsBoth = kKeyWarps > 1 && std::is_same_v<Stored, T>;
  Work work;
  if (!find_work(params, work)) return;
  auto& tiles = *shared_memory<Tiles>();
  TileLoader<T, Stored, kKeyDim, kValueDim> loader(params.cache, work);
  loader.seek(work.key_begin);
  loader.start_keys(tiles);
  if (kLoadsBoth) loader.start_values(tiles);

  const int warp = threadIdx.x / kWarpSize;
  const int first_row = warp / kKeyWarps * kMmaRows, warp_key = warp % kKeyWarps * kWarpKeys;
  const bool has_rows = first_row < work.num_rows;
  MmaWarp<T, kKeyDim, kValueDim, kWarpKeys> rows(params, work, first_row);

  for (int first_key = work.key_begin; first_key < work.key_end; first_key += kTileKeys) {
    loader.finish_keys(tiles);
    __syncthreads();  // The keys are in, and nobody still reads the last values.
    if (!kLoadsBoth) loader.start_values(tiles);
    loader.seek(first_key + kTileKeys);
    if (has_rows) rows.multiply_keys(tiles.keys + warp_key);

    loader.finish_values(tiles);
    __syncthreads();  // The values are in, and nobody still reads the keys.
    loader.start_keys(tiles);
    if (has_rows) {
      rows.to_weights(first_key + warp_key, params.scoring);
      rows.add_values(tiles.values + warp_key);
    }
    if (kLoadsBoth) {
      __syncthreads();  // Nobody still reads the values.
      loader.start_values(tiles);
    }
  }

  __syncthreads();  // The states overwrite the tiles.
  rows.store_states(warp);
  finish_tile<T, kMmaRows>(params, work, kValueDim);
}

}  // namespace hf_paged::cuda
