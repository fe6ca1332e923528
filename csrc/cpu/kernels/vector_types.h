// The types that every instruction set shares, with arithmetic from the compiler's vector extensions.
//
// All code in this folder is compiled once for each instruction set, inside that set's namespace. It must not use the
// standard library's functions or templates: the linker would merge their copies, and could keep an AVX-512 one.
#pragma once

#include <cstdint>

#define HF_PAGED_INLINE inline __attribute__((always_inline))
#define HF_PAGED_UNROLL _Pragma("GCC unroll 16")

namespace hf_paged::HF_PAGED_ISA {

constexpr int kLanes = HF_PAGED_LANES;
constexpr int kCacheLineBytes = 64;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Unaligned, and free of the aliasing rules.
template <class Value>
HF_PAGED_INLINE Value read(const void* source) {
  Value value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class Value>
HF_PAGED_INLINE void write(void* target, Value value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// Subtracting zero changes no value, not even -0, so only the broadcast is left.
HF_PAGED_INLINE Floats splat(float value) { return value - Floats{}; }
HF_PAGED_INLINE Floats load(const float* source) { return read<Floats>(source); }
HF_PAGED_INLINE void store(float* target, Floats values) { write(target, values); }

// Rounds to nearest even, into the low half of each lane.
HF_PAGED_INLINE Words bfloat16_bits(Floats values) {
  const Words bits = Words(values);
  return values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

}  // namespace hf_paged::HF_PAGED_ISA
