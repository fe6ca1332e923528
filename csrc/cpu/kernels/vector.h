// The vocabulary that the kernels are written in. Each instruction set's header supplies:
//
//   kRegisters             the number of vector registers
//   mul_add(a, b, sum)     a * b + sum
//   add_product(a, b, sum) the same, for a running sum that should stay in its register
//   max(a, b)              b if either is NaN
//   all_at_most(a, b)      false if any lane is NaN
//   add_neighbours(a, b)   {a0 + a1, a2 + a3, b0 + b1, b2 + b3} in every quad of lanes
//   high_halves(pairs)     each lane with its low 16 bits cleared
//   load, store            kLanes elements of any dtype, from and to float32
//   repeat_quad(source, i) the i-th four of eight elements as float32, in every quad of lanes
//   dot_pairs(a, b, sum)   with HF_PAGED_BF16_DOT: mul_add on lanes that each hold two bfloat16
//   load(bytes)            kLanes of int8 as float32
//   store_low_bytes        the low byte of each lane
//   load_columns           16 bytes of each of kLanes rows, transposed: vector i has every row's i-th four bytes
//   multiply_pairs(u, s)   unsigned times signed bytes, with each two neighbours added in 16 bits
//   add_halves(halves)     the sum of each lane's two halves
//   dot_bytes(u, s, sum)   with HF_PAGED_BYTE_DOT: adds each lane's four products. On Arm `u` is signed too.
//   in_register(value)     the same value, which keeps the compiler from reordering an integer sum
#pragma once

#if HF_PAGED_LANES == 16
#include "cpu/kernels/vector_avx512.h"
#elif HF_PAGED_LANES == 8
#include "cpu/kernels/vector_avx2.h"
#else
#include "cpu/kernels/vector_portable.h"
#endif

namespace hf_paged::HF_PAGED_ISA {

constexpr int kQuads = kLanes / 4;
constexpr float kInfinity = __builtin_inff();

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// How weights or cached heads of type T are multiplied: `Operand` is the type that the other factor is kept in.
template <class T>
struct Product {
  using Operand = float;
  static constexpr bool kPaired = false;
  static HF_PAGED_INLINE Floats accumulate(Floats a, Floats b, Floats sum) { return add_product(a, b, sum); }
};

#ifdef HF_PAGED_BF16_DOT
template <>
struct Product<BFloat16> {
  using Operand = BFloat16;
  static constexpr bool kPaired = true;
  static HF_PAGED_INLINE Floats accumulate(Floats a, Floats b, Floats sum) { return dot_pairs(a, b, sum); }
};
#endif

// sums[r][c] += of_row(r) * of_column(c). The shorter side is held in registers, and the longer one passes through.
template <class T, int kRows, int kColumns, class OfRow, class OfColumn>
HF_PAGED_INLINE void add_outer_product(Floats (&sums)[kRows][kColumns], OfRow of_row, OfColumn of_column) {
  constexpr bool kHoldRows = kRows < kColumns;
  constexpr int kHeld = kHoldRows ? kRows : kColumns, kPassing = kHoldRows ? kColumns : kRows;
  Floats held[kHeld];
  HF_PAGED_UNROLL for (int i = 0; i < kHeld; ++i) held[i] = kHoldRows ? of_row(i) : of_column(i);
  HF_PAGED_UNROLL for (int j = 0; j < kPassing; ++j) {
    const Floats passing = kHoldRows ? of_column(j) : of_row(j);
    HF_PAGED_UNROLL for (int i = 0; i < kHeld; ++i) {
      Floats& sum = sums[kHoldRows ? i : j][kHoldRows ? j : i];
      sum = Product<T>::accumulate(held[i], passing, sum);
    }
  }
  // Or the compiler keeps what it has loaded for the next product, and spills the sums to make room.
  asm volatile("" ::: "memory");
}

// The first `count` lanes, which may be all of them. The others read as zero.
template <class T>
HF_PAGED_INLINE Floats load_some(const T* source, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return load(source);
  T padded[kLanes] = {};
  __builtin_memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <class T>
HF_PAGED_INLINE void store_some(T* target, Floats values, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return store(target, values);
  T padded[kLanes];
  store(padded, values);
  __builtin_memcpy(target, padded, count * sizeof(T));
}

HF_PAGED_INLINE Floats lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// The first `count` lanes of `values`, then `filler`.
HF_PAGED_INLINE Floats keep_first(Floats values, int64_t count, float filler) {
  return lane_numbers() < float(count) ? values : splat(filler);
}

template <class Combine>
HF_PAGED_INLINE float reduce(Floats values, Combine combine) {
  Quad quads[kQuads];
  write(quads, values);
  HF_PAGED_UNROLL for (int i = 1; i < kQuads; ++i) quads[0] = combine(quads[0], quads[i]);
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

HF_PAGED_INLINE float sum_of(Floats values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}

HF_PAGED_INLINE float max_of(Floats values) {
  return reduce(values, [](auto a, auto b) { return a > b ? a : b; });
}

HF_PAGED_INLINE Floats magnitude(Floats values) { return Floats(Words(values) & 0x7fffffff); }

// The least range that 8 bits are scaled to: 127 over a smaller one could overflow.
constexpr float kSmallestRange = 1e-30f;

// Stores the nearest integers, which must fit in int8, and returns them.
HF_PAGED_INLINE Floats round_to_bytes(Floats values, int8_t* target) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the integer in the low bits.
  const Floats shifted = values + kRounder;
  store_low_bytes(target, Words(shifted));
  return shifted - kRounder;
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Exactly 1 at 0, 0 below the normal floats, and NaN for NaN.
HF_PAGED_INLINE Floats exp_nonpositive(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits; the 127 is the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = mul_add(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  // ln(2) in two parts, the first short enough to multiply exactly.
  const Floats r = mul_add(n, splat(-3.19461849e-5f), mul_add(n, splat(-0x1.62ep-1f), x));
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = splat(1.f / 720);
  HF_PAGED_UNROLL for (float coefficient : kTaylor) series = mul_add(series, r, splat(coefficient));
  return x < -87.f ? Floats{} : series * Floats(Words(rounded) << 23);
}

// Into the second-level cache. The address need not be valid.
HF_PAGED_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

}  // namespace hf_paged::HF_PAGED_ISA
