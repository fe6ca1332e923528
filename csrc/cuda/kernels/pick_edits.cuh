// Penalties, bans and masks, which a thread block writes into its row of logits before it picks a token.
#pragma once

#include "cuda/kernels/layout.cuh"
#include "cuda/pick.h"

namespace hf_paged::cuda {

// A list names an id at most once, unless it is of bans. Ids that lie outside the vocabulary are ignored.
struct LogitsEditor {
  const PickRow& query;
  const int32_t* words;
  float* logits;
  int vocab_size;
  int newest;  // Or -1. It may also be in the lists.

  __device__ __forceinline__ bool is_token(int id) const { return 0 <= id && id < vocab_size; }

  __device__ __forceinline__ void penalize_repeats() const {
    const float penalty = query.repetition_penalty;
    const auto penalize = [&](int id) { logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty; };
    if (threadIdx.x == 0 && is_token(newest)) penalize(newest);
    for (int i = threadIdx.x; i < query.num_penalized; i += blockDim.x) {
      const int id = words[query.penalized_start + i];
      if (is_token(id) && id != newest) penalize(id);
    }
  }

  __device__ __forceinline__ void penalize_counts() const {
    const float frequency = query.frequency_penalty, presence = query.presence_penalty;
    const float before = is_token(newest) ? logits[newest] : 0;
    __syncthreads();
    if (threadIdx.x == 0 && is_token(newest)) logits[newest] = before - frequency - presence;
    __syncthreads();  // If the newest token has come before, its count overrides that.
    const int32_t *ids = words + query.counted_start, *counts = ids + query.num_counted;
    for (int i = threadIdx.x; i < query.num_counted; i += blockDim.x) {
      const int id = ids[i], count = counts[i] + (id == newest);
      if (is_token(id)) logits[id] = (id == newest ? before : logits[id]) - count * frequency - presence;
    }
  }

  __device__ __forceinline__ void ban() const {
    for (int i = threadIdx.x; i < query.num_banned; i += blockDim.x) {
      const int id = words[query.banned_start + i];
      if (is_token(id)) logits[id] = -INFINITY;
    }
  }

  // A warp loads 32 words of the mask at once, and then gives each of their bits to a lane.
  __device__ __forceinline__ void mask() const {
    const int lane = threadIdx.x % kWarpSize, num_words = ceil_div(vocab_size, kWarpSize);
    for (int first = threadIdx.x - lane; first < num_words; first += blockDim.x) {
      const int own_word = first + lane < num_words ? words[query.mask_start + first + lane] : -1;
      for (int i = 0; i < kWarpSize; ++i) {
        const int word = __shfl_sync(kAllLanes, own_word, i), id = (first + i) * kWarpSize + lane;
        if (!(word >> lane & 1) && is_token(id)) logits[id] = -INFINITY;
      }
    }
  }
};

__device__ __forceinline__ void edit_logits(const PickArgs& args, const PickRow& query, float* logits) {
  const int newest = args.newest.data && query.newest_row >= 0 ? *row_at<int32_t>(args.newest, query.newest_row) : -1;
  const int32_t* words = reinterpret_cast<const int32_t*>(args.rows + args.num_rows);
  const LogitsEditor editor{query, words, logits, args.vocab_size, newest};
  if (query.repetition_penalty != 1) {
    editor.penalize_repeats();
    __syncthreads();
  }
  if (query.frequency_penalty != 0 || query.presence_penalty != 0) {
    editor.penalize_counts();
    __syncthreads();
  }
  editor.ban();
  if (query.mask_start >= 0) editor.mask();
  __syncthreads();  // The logits are final.
}

}  // namespace hf_paged::cuda
