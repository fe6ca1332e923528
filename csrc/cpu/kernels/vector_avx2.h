// The primitives of vector.h for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/vector_types.h"

namespace hf_paged::HF_PAGED_ISA {

constexpr int kRegisters = 16;

constexpr Words kHighHalves = {0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000,
                               0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000};

HF_PAGED_INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
HF_PAGED_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
HF_PAGED_INLINE bool all_at_most(Floats a, Floats b) { return !_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ)); }
HF_PAGED_INLINE Floats add_neighbours(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}

// The inner loops have no register to spare, so assembly makes them read their constants from memory. Left to itself,
// the compiler gives the constant a register and spills a running sum, which halves their speed.
HF_PAGED_INLINE Words high_halves(Words pairs) {
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kHighHalves));
  return pairs;
}

HF_PAGED_INLINE Floats load(const BFloat16* source) {
  return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(source))) << 16);
}
HF_PAGED_INLINE Floats load(const Float16* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }

HF_PAGED_INLINE void store(BFloat16* target, Floats values) {
  const __m256i bits = __m256i(bfloat16_bits(values));
  write(target, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}
HF_PAGED_INLINE void store(Float16* target, Floats values) {
  write(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Left to itself, the compiler moves the sums from register to register, and spills some on the way.
HF_PAGED_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

HF_PAGED_INLINE Floats repeat_quad(const float* source, int quad) {
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(source + 4 * quad));
}
HF_PAGED_INLINE Floats repeat_quad(const BFloat16* source, int quad) {
  // Half of this load is wasted, but on Zen 2 a broadcast of 8 bytes was slower.
  const __m256i eight = __m256i(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(source)));
  return Floats(quad ? _mm256_unpackhi_epi16(__m256i{}, eight) : _mm256_unpacklo_epi16(__m256i{}, eight));
}
HF_PAGED_INLINE Floats repeat_quad(const Float16* source, int quad) {
  return _mm256_cvtph_ps(_mm_set1_epi64x(read<int64_t>(source + 4 * quad)));
}

HF_PAGED_INLINE Floats load(const int8_t* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(source))));
}
HF_PAGED_INLINE void store_low_bytes(int8_t* target, Words lanes) {
  const __m256i bytes = __m256i(lanes & 0xff);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
  write<int64_t>(target, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

HF_PAGED_INLINE void load_columns(const uint8_t* first, int64_t stride, Words (&columns)[4]) {
  Floats rows[4];
  HF_PAGED_UNROLL for (Floats& two : rows) {
    asm("" : "+r"(first));  // Or the compiler keeps all the rows' addresses, on the stack.
    two = _mm256_insertf128_ps(_mm256_castps128_ps256(read<__m128>(first)), read<__m128>(first + 4 * stride), 1);
    first += stride;
  }
  const Floats early[] = {_mm256_shuffle_ps(rows[0], rows[1], 0x44), _mm256_shuffle_ps(rows[2], rows[3], 0x44)};
  const Floats late[] = {_mm256_shuffle_ps(rows[0], rows[1], 0xee), _mm256_shuffle_ps(rows[2], rows[3], 0xee)};
  columns[0] = Words(_mm256_shuffle_ps(early[0], early[1], 0x88));
  columns[1] = Words(_mm256_shuffle_ps(early[0], early[1], 0xdd));
  columns[2] = Words(_mm256_shuffle_ps(late[0], late[1], 0x88));
  columns[3] = Words(_mm256_shuffle_ps(late[0], late[1], 0xdd));
}

HF_PAGED_INLINE Halves multiply_pairs(Words u, Words s) { return Halves(_mm256_maddubs_epi16(__m256i(u), __m256i(s))); }
HF_PAGED_INLINE Ints add_halves(Halves halves) {
  return Ints(_mm256_madd_epi16(__m256i(halves), __m256i(Halves{} + 1)));
}
#ifdef HF_PAGED_BYTE_DOT
HF_PAGED_INLINE Ints dot_bytes(Words u, Words s, Ints sum) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(u), __m256i(s)));
}
#endif

template <class Vector>
HF_PAGED_INLINE Vector in_register(Vector value) {
  asm("" : "+x"(value));
  return value;
}

#define HF_PAGED_WIDEN_ROW_PAIRS

HF_PAGED_INLINE Floats swap_halves(Floats values) { return _mm256_permute2f128_ps(values, values, 1); }

struct QuadPairs {
  Floats early, late;
};

// Eight elements of two rows: the first quad of each, and then the second.
HF_PAGED_INLINE QuadPairs widen_row_pair(const BFloat16* first, const BFloat16* second) {
  const __m256i both = _mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(first)), read<__m128i>(second), 1);
  return {Floats(_mm256_unpacklo_epi16(__m256i{}, both)), Floats(_mm256_unpackhi_epi16(__m256i{}, both))};
}

}  // namespace hf_paged::HF_PAGED_ISA
