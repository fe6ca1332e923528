// A product on tensor cores, for the 16-bit types.
//
// In an mma fragment, lane `4 * g + t` has columns `2 * t` and `2 * t + 1` of rows `g` and `g + 8`, its two "halves".
#pragma once

#include "cuda/instructions.cuh"
#include "cuda/kernels/elements.cuh"

namespace hf_paged::cuda {

constexpr int kMmaRows = 16;

// c[16][8] += a[16][16] * b[16][8]
template <typename T>
__device__ __forceinline__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (std::is_same_v<T, __nv_bfloat16>) {
    ptx::mma_m16n8k16_bf16(c, a, b0, b1);
  } else if (ptx::has_sm80()) {
    ptx::mma_m16n8k16_f16(c, a, b0, b1);
  } else {
    ptx::mma_m16n8k8_f16(c, a[0], a[1], b0);
    ptx::mma_m16n8k8_f16(c, a[2], a[3], b1);
  }
}

}  // namespace hf_paged::cuda
