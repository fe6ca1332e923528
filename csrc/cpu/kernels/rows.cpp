#include "cpu/kernels/rows.h"

namespace hf_paged::HF_PAGED_ISA {

void widen(const void* source, Dtype dtype, float* target, int64_t count) {
  with_type(dtype, [&](auto type) { convert(static_cast<const decltype(type)*>(source), target, count); });
}

void narrow(const float* source, void* target, Dtype dtype, int64_t count) {
  with_type(dtype, [&](auto type) { convert(source, static_cast<decltype(type)*>(target), count); });
}

}  // namespace hf_paged::HF_PAGED_ISA
