// The primitives of vector.h for any processor. The compiler maps four lanes to SSE2 or NEON.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/kernels/vector_types.h"

namespace hf_paged::HF_PAGED_ISA {

typedef uint16_t HalfWords __attribute__((vector_size(2 * kLanes)));

#ifdef __aarch64__
constexpr int kRegisters = 32;
HF_PAGED_INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
#else
constexpr int kRegisters = 16;
HF_PAGED_INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
#endif

HF_PAGED_INLINE Floats add_product(Floats a, Floats b, Floats sum) { return mul_add(a, b, sum); }
HF_PAGED_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
HF_PAGED_INLINE bool all_at_most(Floats a, Floats b) {
  const auto at_most = a <= b;
  return at_most[0] & at_most[1] & at_most[2] & at_most[3];
}
HF_PAGED_INLINE Floats add_neighbours(Floats a, Floats b) {
  return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
}
HF_PAGED_INLINE Words high_halves(Words pairs) { return pairs & 0xffff0000; }

HF_PAGED_INLINE Words load_half_words(const void* source) {
  return __builtin_convertvector(read<HalfWords>(source), Words);
}
HF_PAGED_INLINE void store_half_words(void* target, Words bits) {
  write(target, __builtin_convertvector(bits, HalfWords));
}

HF_PAGED_INLINE Floats load(const BFloat16* source) { return Floats(load_half_words(source) << 16); }
HF_PAGED_INLINE void store(BFloat16* target, Floats values) { store_half_words(target, bfloat16_bits(values)); }

constexpr uint32_t kFloat16ExponentGap = (127 - 15) << 23;

// The floats from 0.5 up are 2^-24 apart, as float16's subnormals are: adding 0.5 converts between the two.
HF_PAGED_INLINE Floats load(const Float16* source) {
  const Words bits = load_half_words(source), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + kFloat16ExponentGap;
  const Words subnormal = Words(Floats(magnitude + Words(splat(0.5f))) - 0.5f);
  const Words wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kFloat16ExponentGap;
  return Floats(wide | (bits & 0x8000) << 16);
}

HF_PAGED_INLINE void store(Float16* target, Floats values) {
  const Words bits = Words(values) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  const Words normal = (bits - kFloat16ExponentGap + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = Words(magnitude + 0.5f) - Words(splat(0.5f));
  const Words beyond = values == values ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words narrow = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : beyond;
  store_half_words(target, narrow | (Words(values) >> 16 & 0x8000));
}

template <class T>
HF_PAGED_INLINE Floats repeat_quad(const T* source, int quad) {
  return load(source + 4 * quad);
}

HF_PAGED_INLINE Floats load(const int8_t* source) {
  return __builtin_convertvector(Ints{source[0], source[1], source[2], source[3]}, Floats);
}
HF_PAGED_INLINE void store_low_bytes(int8_t* target, Words lanes) {
  HF_PAGED_UNROLL for (int i = 0; i < kLanes; ++i) target[i] = int8_t(lanes[i]);
}

HF_PAGED_INLINE void load_columns(const uint8_t* first, int64_t stride, Words (&columns)[4]) {
  const auto row = [&](int index) { return read<Words>(first + index * stride); };
  const Words a = row(0), b = row(1), c = row(2), d = row(3);
  const Words early[] = {{a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]}};
  const Words late[] = {{a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
  columns[0] = Words{early[0][0], early[0][1], early[1][0], early[1][1]};
  columns[1] = Words{early[0][2], early[0][3], early[1][2], early[1][3]};
  columns[2] = Words{late[0][0], late[0][1], late[1][0], late[1][1]};
  columns[3] = Words{late[0][2], late[0][3], late[1][2], late[1][3]};
}

HF_PAGED_INLINE Halves multiply_pairs(Words u, Words s) {
  const Halves firsts = Halves(s << 8) >> 8, seconds = Halves(s) >> 8;
  return Halves(u & 0x00ff00ff) * firsts + Halves(u >> 8 & 0x00ff00ff) * seconds;
}
HF_PAGED_INLINE Ints add_halves(Halves halves) { return (Ints(Words(halves) << 16) >> 16) + (Ints(halves) >> 16); }
#ifdef HF_PAGED_BYTE_DOT
HF_PAGED_INLINE Ints dot_bytes(Words u, Words s, Ints sum) { return vdotq_s32(sum, int8x16_t(u), int8x16_t(s)); }
#endif

template <class Vector>
HF_PAGED_INLINE Vector in_register(Vector value) {
  return value;
}

}  // namespace hf_paged::HF_PAGED_ISA
