// Copies tokens out of the cache's pages, in the order that torch expects.
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/pages.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

template <class T>
void read_slot(const Pages<T> pages, int64_t slot, T* key, T* value) {
  const T* page = pages.keys_of_slot(slot);
  const int token = slot & (pages.page_tokens - 1);
  const T *keys = page + pages.key_index(token), *values = page + pages.values_offset + pages.value_index(token);
  for (int i = 0; i < pages.key_dim; i += kDepth<T>) {
    __builtin_memcpy(key + i, keys + i * pages.page_tokens, kDepth<T> * sizeof(T));
  }
  for (int i = 0; i < pages.value_dim; ++i) value[i] = values[i * pages.value_depth];
}

void scale_head(const int8_t* rounded, const BFloat16* scale, int count, void* target, Dtype dtype) {
  const float factor = load_some(scale, 1)[0];
  float wide[kMaxHeadDim];
  for (int i = 0; i < count; ++i) wide[i] = rounded[i] * factor;
  narrow(wide, target, dtype, count);
}

void read_int8_slot(const Pages<int8_t> pages, int64_t slot, void* key, void* value, Dtype dtype) {
  int8_t rounded_key[kMaxHeadDim], rounded_value[kMaxHeadDim], *page = pages.keys_of_slot(slot);
  const int token = slot & (pages.page_tokens - 1);
  read_slot(pages, slot, rounded_key, rounded_value);
  scale_head(rounded_key, pages.key_scales(page) + token, pages.key_dim, key, dtype);
  scale_head(rounded_value, pages.value_scales(page) + token, pages.value_dim, value, dtype);
}

}  // namespace

void read_kv(Resources resources, const Cache& cache, const int64_t* slots, int64_t num_slots, Heads key, Heads value) {
  const int64_t work = num_slots * cache.num_kv_heads * (cache.key_dim + cache.value_dim);
  run_team(threads_for(work, resources.num_threads), [&](Worker& worker) {
    worker.for_each(num_slots, [&](int64_t i) {
      for (int head = 0; head < cache.num_kv_heads; ++head) {
        void *own_key = head_at(key, i, head), *own_value = head_at(value, i, head);
        if (cache.is_int8) {
          read_int8_slot({cache, head}, slots[i], own_key, own_value, cache.dtype);
          continue;
        }
        with_type(cache.dtype, [&](auto type) {
          using T = decltype(type);
          read_slot(Pages<T>(cache, head), slots[i], static_cast<T*>(own_key), static_cast<T*>(own_value));
        });
      }
    });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
