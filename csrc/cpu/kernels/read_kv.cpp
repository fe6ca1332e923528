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

}  // namespace

void read_kv(Resources resources, const Cache& cache, const int64_t* slots, int64_t num_slots, Heads key, Heads value) {
  const int64_t work = num_slots * cache.num_kv_heads * (cache.key_dim + cache.value_dim);
  run_team(threads_for(work, resources.num_threads), [&](Worker& worker) {
    worker.for_each(num_slots, [&](int64_t i) {
      with_type(cache.dtype, [&](auto type) {
        using T = decltype(type);
        for (int head = 0; head < cache.num_kv_heads; ++head) {
          read_slot(Pages<T>(cache, head), slots[i], static_cast<T*>(head_at(key, i, head)),
                    static_cast<T*>(head_at(value, i, head)));
        }
      });
    });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
