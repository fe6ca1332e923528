// Where a row or a head lies, in the activations and in the cache.
#pragma once

#include "cuda/api.h"
#include "cuda/kernels/elements.cuh"

namespace hf_paged::cuda {

template <typename T>
__device__ __forceinline__ const T* row_at(const Rows& rows, int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

template <typename T>
__device__ __forceinline__ const T* head_at(const Heads& heads, int token, int head) {
  return static_cast<const T*>(heads.data) + token * heads.token_stride + head * heads.head_stride;
}

// One key/value head's part of the cache.
template <typename T>
class CachedHead {
 public:
  __device__ __forceinline__ CachedHead(const Cache& cache, int kv_head)
      : key_dim_(cache.key_dim),
        width_(cache.key_dim + cache.value_dim),
        block_stride_(cache.num_kv_heads * (width_ << cache.block_bits)),
        offset_mask_((1 << cache.block_bits) - 1),
        first_key_(static_cast<T*>(*cache.address) + kv_head * (width_ << cache.block_bits)) {}

  // `position` may be a slot or a place in a sequence: only its offset in the block counts.
  __device__ __forceinline__ T* key(int block, int position) const {
    return first_key_ + static_cast<int64_t>(block) * block_stride_ + (position & offset_mask_) * width_;
  }

  __device__ __forceinline__ T* value(int block, int position) const { return key(block, position) + key_dim_; }

 private:
  int key_dim_, width_, block_stride_, offset_mask_;
  T* first_key_;
};

}  // namespace hf_paged::cuda
