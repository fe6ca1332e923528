// The primitives of vector.h for AVX-512, with or without its BF16 instructions.
#pragma once

// GCC 12 warns about the deliberately undefined operands in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/kernels/vector_types.h"

namespace hf_paged::HF_PAGED_ISA {

constexpr int kRegisters = 32;

HF_PAGED_INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
HF_PAGED_INLINE Floats add_product(Floats a, Floats b, Floats sum) { return mul_add(a, b, sum); }
HF_PAGED_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
HF_PAGED_INLINE bool all_at_most(Floats a, Floats b) { return !_mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ); }
HF_PAGED_INLINE Floats add_neighbours(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
}
HF_PAGED_INLINE Words high_halves(Words pairs) { return pairs & 0xffff0000; }

HF_PAGED_INLINE Floats load(const BFloat16* source) {
  return Floats(Words(_mm512_cvtepu16_epi32(read<__m256i>(source))) << 16);
}
HF_PAGED_INLINE Floats load(const Float16* source) { return _mm512_cvtph_ps(read<__m256i>(source)); }

#ifdef HF_PAGED_BF16_DOT
HF_PAGED_INLINE Floats dot_pairs(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
HF_PAGED_INLINE void store(BFloat16* target, Floats values) { write(target, _mm512_cvtneps_pbh(values)); }
#else
HF_PAGED_INLINE void store(BFloat16* target, Floats values) {
  write(target, _mm512_cvtepi32_epi16(__m512i(bfloat16_bits(values))));
}
#endif
HF_PAGED_INLINE void store(Float16* target, Floats values) {
  write(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

HF_PAGED_INLINE Floats repeat_quad(const float* source, int quad) {
  return _mm512_broadcast_f32x4(read<__m128>(source + 4 * quad));
}
HF_PAGED_INLINE Floats repeat_quad(const BFloat16* source, int quad) {
  return Floats(_mm512_unpacklo_epi16(__m512i{}, _mm512_set1_epi64(read<int64_t>(source + 4 * quad))));
}
HF_PAGED_INLINE Floats repeat_quad(const Float16* source, int quad) {
  return _mm512_cvtph_ps(_mm256_set1_epi64x(read<int64_t>(source + 4 * quad)));
}

HF_PAGED_INLINE Floats load(const int8_t* source) {
  return __builtin_convertvector(Ints(_mm512_cvtepi8_epi32(read<__m128i>(source))), Floats);
}
HF_PAGED_INLINE void store_low_bytes(int8_t* target, Words lanes) {
  write(target, _mm512_cvtepi32_epi8(__m512i(lanes)));
}

// 16 bytes of each of four rows.
HF_PAGED_INLINE __m512i load_four_rows(const uint8_t* first, int64_t stride) {
  __m512i rows = _mm512_castsi128_si512(read<__m128i>(first));
  rows = _mm512_inserti32x4(rows, read<__m128i>(first + stride), 1);
  rows = _mm512_inserti32x4(rows, read<__m128i>(first + 2 * stride), 2);
  return _mm512_inserti32x4(rows, read<__m128i>(first + 3 * stride), 3);
}

HF_PAGED_INLINE void load_columns(const uint8_t* first, int64_t stride, Words (&columns)[4]) {
  Floats rows[4];
  HF_PAGED_UNROLL for (Floats& some : rows) {
    asm("" : "+r"(first));  // Or the compiler keeps all the rows' addresses, on the stack.
    some = Floats(load_four_rows(first, 4 * stride));
    first += stride;
  }
  const Floats early[] = {_mm512_shuffle_ps(rows[0], rows[1], 0x44), _mm512_shuffle_ps(rows[2], rows[3], 0x44)};
  const Floats late[] = {_mm512_shuffle_ps(rows[0], rows[1], 0xee), _mm512_shuffle_ps(rows[2], rows[3], 0xee)};
  columns[0] = Words(_mm512_shuffle_ps(early[0], early[1], 0x88));
  columns[1] = Words(_mm512_shuffle_ps(early[0], early[1], 0xdd));
  columns[2] = Words(_mm512_shuffle_ps(late[0], late[1], 0x88));
  columns[3] = Words(_mm512_shuffle_ps(late[0], late[1], 0xdd));
}

HF_PAGED_INLINE Halves multiply_pairs(Words u, Words s) { return Halves(_mm512_maddubs_epi16(__m512i(u), __m512i(s))); }
HF_PAGED_INLINE Ints add_halves(Halves halves) {
  return Ints(_mm512_madd_epi16(__m512i(halves), __m512i(Halves{} + 1)));
}
#ifdef HF_PAGED_BYTE_DOT
HF_PAGED_INLINE Ints dot_bytes(Words u, Words s, Ints sum) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(u), __m512i(s)));
}
#endif

template <class Vector>
HF_PAGED_INLINE Vector in_register(Vector value) {
#ifdef __AVX512F__  // An emulated build has no such registers.
  asm("" : "+v"(value));
#endif
  return value;
}

// The rest serves widening_matmul.h.

struct QuadPairs {
  Floats early, late;
};

// Eight elements of four rows: the first quad of each, and then the second.
HF_PAGED_INLINE QuadPairs widen_rows(const BFloat16* first, int64_t stride) {
  const __m512i rows = load_four_rows(reinterpret_cast<const uint8_t*>(first), stride * sizeof(BFloat16));
  return {Floats(_mm512_unpacklo_epi16(__m512i{}, rows)), Floats(_mm512_unpackhi_epi16(__m512i{}, rows))};
}

// Lane `i` of quad `j` goes to lane `j` of quad `i`.
HF_PAGED_INLINE Floats transpose_quads(Floats values) {
  return _mm512_permutexvar_ps(__m512i(Words{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}), values);
}

// The quads of `a` and `b` in turns.
HF_PAGED_INLINE QuadPairs interleave_quads(Floats a, Floats b) {
  constexpr Words kEarly = {0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
  return {_mm512_permutex2var_ps(a, __m512i(kEarly), b), _mm512_permutex2var_ps(a, __m512i(kEarly + 8), b)};
}

}  // namespace hf_paged::HF_PAGED_ISA
