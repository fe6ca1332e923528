// From the small integers of quantized weights and of an int8 cache to floats.
#pragma once

#include "cuda/kernels/elements.cuh"

namespace hf_paged::cuda {

constexpr int kCodePack = 8;

// Codes as they lie in memory, the first in the lowest bits. An unsigned code is its value plus half its range.
template <int kBits, int N = kCodePack>
struct Codes {
  static constexpr int kBytes = N * kBits / 8;

  uint32_t words[kBytes / sizeof(uint32_t)];

  __device__ __forceinline__ static Codes load_input(const void* source) {
    const auto pack = Pack<uint8_t, kBytes>::load_input(static_cast<const uint8_t*>(source));
    Codes codes;
    memcpy(codes.words, pack.words, kBytes);
    return codes;
  }

  // `(value - zero) * scale` for the codes from `first` on. Only the product rounds.
  __device__ __forceinline__ void to_floats(float (&values)[kCodePack], int first, bool is_signed, float zero,
                                            float scale) const {
    constexpr uint32_t kHalfRange = 1 << (kBits - 1), kMask = (1 << kBits) - 1;
#pragma unroll
    for (int i = 0; i < kCodePack; ++i) {
      // Conversion instructions are slower than memory. So the code stays where it is in its 16 bits, and becomes
      // the fraction of the power of two in which its lowest bit counts 1.
      const int bit = (first + i) * kBits, shift = bit % 16;
      const uint32_t code = (words[bit / 32] >> (bit & 16)) & (kMask << shift);
      const uint32_t power = (150 - shift) << 23, sign = is_signed ? kHalfRange << shift : 0;
      values[i] = (__uint_as_float(code ^ (power | sign)) - (__uint_as_float(power) + kHalfRange + zero)) * scale;
    }
  }
};

}  // namespace hf_paged::cuda
