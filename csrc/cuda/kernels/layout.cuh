// Where a head lies, in the activations and in the cache.
#pragma once

#include "cuda/api.h"
#include "cuda/kernels/elements.cuh"

namespace hf_paged::cuda {

template <typename T>
__device__ __forceinline__ const T* head_at(const Heads& heads, int token, int head) {
  return static_cast<const T*>(heads.data) + token * heads.token_stride + head * heads.head_stride;
}

// One key/value head's part of the cache.
template <typename T>
class CachedHead {
 public:
  __device__ __forceinline__ CachedHead(const Cache& cache, int kv_head)
      : first_key_(static_cast<T*>(*cache.address) + kv_head * (cache.head_dim << cache.block_bits)),
        key_to_value_(cache.num_kv_heads * (cache.head_dim << cache.block_bits)),
        offset_mask_((1 << cache.block_bits) - 1),
        head_dim_(cache.head_dim) {}

  // `position` may be a slot or a place in a sequence: only its offset in the block counts.
  __device__ __forceinline__ T* key(int block, int position) const {
    return first_key_ + static_cast<int64_t>(block) * (2 * key_to_value_) + (position & offset_mask_) * head_dim_;
  }

  __device__ __forceinline__ T* value(int block, int position) const { return key(block, position) + key_to_value_; }

 private:
  T* first_key_;
  int key_to_value_, offset_mask_, head_dim_;
};

}  // namespace hf_paged::cuda
