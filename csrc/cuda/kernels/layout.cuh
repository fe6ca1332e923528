// Where a row or a head lies, in the activations and in the cache.
#pragma once

#include "cuda/api.h"
#include "cuda/kernels/codes.cuh"

namespace hf_paged::cuda {

template <typename T>
__device__ __forceinline__ const T* row_at(const Rows& rows, int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

template <typename T>
__device__ __forceinline__ const T* head_at(const Heads& heads, int token, int head) {
  return static_cast<const T*>(heads.data) + token * heads.token_stride + head * heads.head_stride;
}

// The group that holds `row`. An empty group starts where the next one does.
__device__ __forceinline__ int group_of_row(const int32_t* group_starts, int num_groups, int row) {
  int group = 0;
  for (int end = num_groups; end - group > 1;) {
    const int middle = (group + end) / 2;
    if (group_starts[middle] <= row) {
      group = middle;
    } else {
      end = middle;
    }
  }
  return group;
}

// One key/value head's part of the cache.
template <typename T>
class CachedHead {
 public:
  using Features = Pack<T, 8>;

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

  __device__ __forceinline__ Features load(int block, int position, bool is_value, int feature) const {
    return Features::load_input(key(block, position) + (is_value ? key_dim_ : 0) + feature);
  }

 private:
  int key_dim_, width_, block_stride_, offset_mask_;
  T* first_key_;
};

// In each block of an int8 cache, a head has the codes of all its tokens first, so that they stay aligned. Each token's
// two scales follow.
template <>
class CachedHead<int8_t> {
 public:
  struct Features {
    Codes<8> codes;
    __nv_bfloat16 scale;

    __device__ __forceinline__ void to_floats(float (&values)[kCodePack]) const {
      codes.to_floats(values, 0, true, 0, widen(scale));
    }
  };

  __device__ __forceinline__ CachedHead(const Cache& cache, int kv_head)
      : key_dim_(cache.key_dim),
        width_(cache.key_dim + cache.value_dim),
        block_size_(1 << cache.block_bits),
        block_stride_(cache.num_kv_heads * (width_ + kScaleBytes) * block_size_),
        first_key_(static_cast<int8_t*>(*cache.address) + kv_head * (width_ + kScaleBytes) * block_size_) {}

  __device__ __forceinline__ int8_t* key(int block, int position) const {
    return start(block) + (position & (block_size_ - 1)) * width_;
  }

  // The key's, then the value's.
  __device__ __forceinline__ __nv_bfloat16* scales(int block, int position) const {
    return reinterpret_cast<__nv_bfloat16*>(start(block) + block_size_ * width_) + 2 * (position & (block_size_ - 1));
  }

  __device__ __forceinline__ Features load(int block, int position, bool is_value, int feature) const {
    const auto* words = reinterpret_cast<const uint32_t*>(key(block, position) + (is_value ? key_dim_ : 0) + feature);
    // Blocks of one token are aligned to their scales only.
    const auto codes = block_size_ > 1 ? Codes<8>::load_input(words) : Codes<8>{{__ldg(words), __ldg(words + 1)}};
    return {codes, scales(block, position)[is_value]};
  }

 private:
  static constexpr int kScaleBytes = 2 * sizeof(__nv_bfloat16);

  __device__ __forceinline__ int8_t* start(int block) const {
    return first_key_ + static_cast<int64_t>(block) * block_stride_;
  }

  int key_dim_, width_, block_size_, block_stride_;
  int8_t* first_key_;
};

}  // namespace hf_paged::cuda
