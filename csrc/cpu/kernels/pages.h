// The order of the elements that one head has in one block.
//
// They are a run of pages of 16 tokens, or one shorter page. A page has its keys and then its values, arranged so that
// both of attention's products read whole vectors and sum down the lanes, never across them:
//
//   keys    [key_dim / depth][token][depth]
//   values  [token / depth][value_dim][depth]
//
// `depth` is 2 for bfloat16, so that a lane holds two terms of the same sum, and otherwise 1. A page of int8 ends
// with a bfloat16 scale for each token's key, and then one for each value.
#pragma once

#include "cpu/kernels/rows.h"

namespace hf_paged::HF_PAGED_ISA {

constexpr int kPageTokens = 16;

template <class T>
inline constexpr int kDepth = 1;
template <>
inline constexpr int kDepth<BFloat16> = 2;

template <class T>
inline constexpr bool kHasScales = sizeof(T) == 1;

// Calls `body` with a value of the type that the cache stores.
template <class Body>
HF_PAGED_INLINE void with_stored_type(const Cache& cache, const Body& body) {
  cache.is_int8 ? body(int8_t{}) : with_type(cache.dtype, body);
}

template <class T>
struct Pages {
  Pages(const Cache& cache, int kv_head)
      : key_dim(cache.key_dim),
        value_dim(cache.value_dim),
        page_tokens(min(cache.block_size, kPageTokens)),
        value_depth(min(kDepth<T>, page_tokens)),
        block_shift(__builtin_ctz(cache.block_size)),
        token_size(key_dim + value_dim + (kHasScales<T> ? kScaleBytes : 0)),
        values_offset(page_tokens * key_dim),
        block_stride(int64_t(cache.num_kv_heads) * cache.block_size * token_size),
        data(static_cast<T*>(cache.data) + int64_t(kv_head) * cache.block_size * token_size) {}

  // The keys of the page that holds this slot. Its values are `values_offset` further on.
  T* keys_of_slot(int64_t slot) const {
    const int64_t block = slot >> block_shift, first_token = (slot - (block << block_shift)) & -page_tokens;
    return data + block * block_stride + first_token * token_size;
  }

  T* keys_at(const int32_t* table, int64_t position) const {
    const int64_t index = position >> block_shift;
    return keys_of_slot(((table[index] - index) * (int64_t(1) << block_shift)) + position);
  }

  // Where a token's first feature lies in its page.
  int key_index(int token) const { return token * kDepth<T>; }
  int value_index(int token) const { return (token & -value_depth) * value_dim + (token & (value_depth - 1)); }

  BFloat16* key_scales(T* page) const {
    return reinterpret_cast<BFloat16*>(page + page_tokens * (key_dim + value_dim));
  }
  BFloat16* value_scales(T* page) const { return key_scales(page) + page_tokens; }

  int key_dim, value_dim, page_tokens, value_depth, block_shift, token_size;
  int64_t values_offset, block_stride;
  T* data;
};

}  // namespace hf_paged::HF_PAGED_ISA
