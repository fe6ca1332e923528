#include "cpu/kernels/write_kv.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/pages.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// Returns the scale, as `KVBlocks` defines it. `rounded` has room for whole vectors.
BFloat16 round_head(const float* head, int count, int8_t* rounded) {
  Floats largest = splat(kSmallestRange), poison = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load_some(head + i, count - i);
    largest = max(magnitude(values), largest);
    poison += values * 0;  // Bytes cannot hold a NaN, so the scale carries it.
  }
  const float exact = max_of(largest) / 127;
  const uint32_t bits = sum_of(poison) == 0 ? (read<uint32_t>(&exact) + 0xffff) & 0xffff0000 : 0x7fc00000;
  const float scale = read<float>(&bits);
  for (int i = 0; i < count; i += kLanes) round_to_bytes(load_some(head + i, count - i) / scale, rounded + i);
  return BFloat16(bits >> 16);
}

void store_in_page(const float* key, const float* value, const Pages<int8_t> pages, int64_t slot) {
  int8_t* const page = pages.keys_of_slot(slot);
  const int token = slot & (pages.page_tokens - 1);
  int8_t rounded[kMaxHeadDim];
  pages.key_scales(page)[token] = round_head(key, pages.key_dim, rounded);
  HF_PAGED_UNROLL for (int i = 0; i < pages.key_dim; ++i) page[i * pages.page_tokens + token] = rounded[i];
  pages.value_scales(page)[token] = round_head(value, pages.value_dim, rounded);
  __builtin_memcpy(page + pages.values_offset + pages.value_index(token), rounded, pages.value_dim);
}

template <class T>
void store_in_page(const float* key, const float* value, const Pages<T> pages, int64_t slot) {
  T* const page = pages.keys_of_slot(slot);
  const int token = slot & (pages.page_tokens - 1);
  T rounded[kMaxHeadDim];

  convert(key, rounded, pages.key_dim);
  T* keys = page + pages.key_index(token);
  HF_PAGED_UNROLL for (int i = 0; i < pages.key_dim; i += kDepth<T>) {
    __builtin_memcpy(keys + i * pages.page_tokens, rounded + i, kDepth<T> * sizeof(T));
  }

  T* values = page + pages.values_offset + pages.value_index(token);
  if (pages.value_depth == 1) return convert(value, values, pages.value_dim);
  convert(value, rounded, pages.value_dim);
  // An element at a time: another thread may be writing the other half of each lane.
  HF_PAGED_UNROLL for (int i = 0; i < pages.value_dim; ++i) values[i * kDepth<T>] = rounded[i];
}

}  // namespace

void rotate(float* head, Rope rope, int64_t token) {
  const int half = rope.num_pairs;
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Floats cos = load_some(rope.cos + token * half + i, count);
    const Floats sin = load_some(rope.sin + token * half + i, count);
    const Floats first = load_some(head + i, count), second = load_some(head + half + i, count);
    store_some(head + i, first * cos - second * sin, count);
    store_some(head + half + i, second * cos + first * sin, count);
  }
}

void store_in_slot(const float* key, const float* value, const Cache& cache, int kv_head, int64_t slot) {
  if (slot < 0) return;
  with_stored_type(cache, [&](auto type) { store_in_page(key, value, Pages<decltype(type)>(cache, kv_head), slot); });
}

void write_kv(Resources resources, Heads query, Heads key, Heads value, Heads rotated_query, int64_t num_tokens,
              int num_heads, const int32_t* slots, Rope rope, const Cache& cache) {
  const int key_dim = cache.key_dim;
  run_team(threads_for(num_tokens * num_heads * key_dim * 4, resources.num_threads), [&](Worker& worker) {
    worker.for_each(num_tokens, [&](int64_t token) {
      float rotated[kMaxHeadDim], plain[kMaxHeadDim];
      for (int head = 0; rope.num_pairs && head < num_heads; ++head) {
        widen(head_at(query, token, head), cache.dtype, rotated, key_dim);
        rotate(rotated, rope, token);
        narrow(rotated, head_at(rotated_query, token, head), cache.dtype, key_dim);
      }
      for (int head = 0; head < cache.num_kv_heads; ++head) {
        widen(head_at(key, token, head), cache.dtype, rotated, key_dim);
        widen(head_at(value, token, head), cache.dtype, plain, cache.value_dim);
        rotate(rotated, rope, token);
        store_in_slot(rotated, plain, cache, head, slots[token]);
      }
    });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
