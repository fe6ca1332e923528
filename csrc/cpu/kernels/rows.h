// Moves rows between the dtypes and float32, in which all arithmetic outside the inner products is done.
#pragma once

#include "cpu/kernel_table.h"
#include "cpu/kernels/vector.h"

namespace hf_paged::HF_PAGED_ISA {

// Calls `body` with a value of the dtype's element type.
template <class Body>
HF_PAGED_INLINE auto with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  if (dtype == Dtype::float16) return body(Float16{});
  return body(float{});
}

constexpr int64_t bytes_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

inline void* element_at(const void* data, Dtype dtype, int64_t index) {
  return const_cast<char*>(static_cast<const char*>(data)) + index * bytes_of(dtype);
}

inline void* row_at(Rows rows, int64_t row, int64_t column = 0) {
  return element_at(rows.data, rows.dtype, row * rows.stride + column);
}

inline void* head_at(Heads heads, int64_t token, int64_t head) {
  return element_at(heads.data, heads.dtype, token * heads.token_stride + head * heads.head_stride);
}

template <class Source, class Target>
HF_PAGED_INLINE void convert(const Source* source, Target* target, int64_t count) {
  int64_t i = 0;
  _Pragma("GCC unroll 2") for (; i + kLanes <= count; i += kLanes) store(target + i, load(source + i));
  if (i < count) store_some(target + i, load_some(source + i, count - i), count - i);
}

void widen(const void* source, Dtype, float* target, int64_t count);
void narrow(const float* source, void* target, Dtype, int64_t count);

// `count` rows of working memory, each starting on a cache line. Often there is one for each thread.
template <class T>
struct ScratchRows {
  ScratchRows(Scratch& scratch, int64_t count, int64_t width)
      : stride(round_up(width * sizeof(T), kCacheLineBytes) / sizeof(T)),
        data(static_cast<T*>(scratch.take(count * stride * sizeof(T)))) {}
  T* operator[](int64_t row) const { return data + row * stride; }

  int64_t stride;
  T* data;
};

inline Rows as_rows(const ScratchRows<float>& rows) { return {rows.data, Dtype::float32, rows.stride}; }

}  // namespace hf_paged::HF_PAGED_ISA
