// Conversions to and from float32, loads and stores of up to 16 bytes an instruction, and sums over a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/instructions.cuh"

namespace hf_paged::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

template <typename Int>
__host__ __device__ constexpr Int ceil_div(Int count, int divisor) {
  return (count + divisor - 1) / divisor;
}

// A kernel that `starts_early` calls this before it touches global memory, other than to prefetch. Its launch and its
// prefetches then cost no time, which counts when a layer's kernels take a few microseconds each.
__device__ __forceinline__ void follow_previous_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
}

// Gives each lane the sum over every `kStride`-th lane of its warp, itself included.
template <int kStride = 1>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance >= kStride; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// As many bytes as the launch asked for.
template <typename T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<T*>(shared_words);
}

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(__half value) { return __half2float(value); }
__device__ __forceinline__ float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <typename T>
__device__ __forceinline__ T narrow(float value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// Two 16-bit elements, in one conversion.
template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&bits, &pair, sizeof(bits));
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&bits, &pair, sizeof(bits));
  }
  return bits;
}

// What is left of `value` after torch stores it in a tensor of T.
template <typename T>
__device__ __forceinline__ float rounded(float value) {
  return widen(narrow<T>(value));
}

// N neighbouring elements, held in the widest words that fit. In memory they must be aligned to such a word.
template <typename T, int N>
struct Pack {
  static constexpr int kBytes = N * sizeof(T);
  using NarrowWord = std::conditional_t<kBytes == 4, uint32_t, uint16_t>;
  using Word = std::conditional_t<kBytes >= 16, uint4, std::conditional_t<kBytes == 8, uint2, NarrowWord>>;
  static constexpr int kWords = kBytes / sizeof(Word);

  Word words[kWords];

  // Through the read-only cache: for global memory that the running kernel does not write.
  __device__ __forceinline__ static Pack load_input(const T* source) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) pack.words[i] = __ldg(reinterpret_cast<const Word*>(source) + i);
    return pack;
  }

  __device__ __forceinline__ static Pack load(const T* source) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) pack.words[i] = reinterpret_cast<const Word*>(source)[i];
    return pack;
  }

  __device__ __forceinline__ static Pack from_floats(const float (&values)[N]) {
    Pack pack;
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
      uint32_t pairs[N / 2];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      memcpy(static_cast<void*>(pack.words), pairs, kBytes);
    } else {
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = narrow<T>(values[i]);
      memcpy(static_cast<void*>(pack.words), elements, kBytes);
    }
    return pack;
  }

  __device__ __forceinline__ void to_floats(float (&values)[N]) const {
    T elements[N];
    memcpy(static_cast<void*>(elements), words, kBytes);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = widen(elements[i]);
  }

  __device__ __forceinline__ void store(T* target) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Word*>(target)[i] = words[i];
  }
};

template <typename T, int N>
__device__ __forceinline__ void load_floats(float (&values)[N], const T* input) {
  Pack<T, N>::load_input(input).to_floats(values);
}

template <typename T, int N>
__device__ __forceinline__ void store_floats(T* target, const float (&values)[N]) {
  Pack<T, N>::from_floats(values).store(target);
}

}  // namespace hf_paged::cuda
