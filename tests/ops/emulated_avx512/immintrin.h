// A stand-in for the AVX-512 intrinsics that the kernels use, a lane at a time, for processors that lack them.
// They stay out of line so that the unrolled kernels compile quickly.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define EMULATED [[maybe_unused]] [[gnu::noinline]] static

typedef float __m128 __attribute__((vector_size(16)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m128i __attribute__((vector_size(16)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

enum { _CMP_NLE_UQ, _MM_FROUND_TO_NEAREST_INT };

template <class Vector, class Lane>
static Vector from_lanes(Lane lane) {
  Vector result = {};
  for (unsigned i = 0; i < sizeof result / sizeof result[0]; ++i) result[i] = lane(i);
  return result;
}

template <class To, class From>
static To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The BF16 instructions treat subnormal inputs and results as zero.
static inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }
static inline float from_bfloat16(uint16_t bits) { return flushed(same_bits<float>(uint32_t(bits) << 16)); }

static inline uint16_t to_bfloat16(float x) {
  const uint32_t bits = same_bits<uint32_t>(flushed(x)), kept = bits >> 16, dropped = bits & 0xffff;
  return x != x ? kept | 0x40 : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}

static inline float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = (exponent ? (1024 + fraction) * float(1 << (exponent - 1)) : fraction) * 0x1p-24f;
  return std::copysign(exponent < 31 ? finite : fraction ? NAN : INFINITY, bits >> 15 ? -1.f : 1.f);
}

static inline uint16_t to_float16(float x) {
  const int sign = std::signbit(x) << 15;
  if (!(std::fabs(x) < 65536)) return sign | (x != x ? 0x7e00 : 0x7c00);
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent))));
}

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return from_lanes<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  return from_lanes<__m512>([&](int i) {
    const float odd = flushed(std::fma(from_bfloat16(a[2 * i + 1]), from_bfloat16(b[2 * i + 1]), flushed(sum[i])));
    return flushed(std::fma(from_bfloat16(a[2 * i]), from_bfloat16(b[2 * i]), odd));
  });
}

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) {
  return from_lanes<__m512>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}

EMULATED uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int /* _CMP_NLE_UQ */) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= !(a[i] <= b[i]) << i;
  return mask;
}

EMULATED __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int choices) {
  return from_lanes<__m512>([&](int i) { return (i % 4 < 2 ? a : b)[i / 4 * 4 + (choices >> i % 4 * 2 & 3)]; });
}

EMULATED __m512i _mm512_unpacklo_epi16(__m512i a, __m512i b) {
  return __m512i(from_lanes<__m512bh>([&](int i) { return __m512bh(i % 2 ? b : a)[i / 8 * 8 + i % 8 / 2]; }));
}

EMULATED __m512 _mm512_broadcast_f32x4(__m128 a) {
  return from_lanes<__m512>([&](int i) { return a[i % 4]; });
}

EMULATED __m512i _mm512_set1_epi64(uint64_t a) {
  return from_lanes<__m512i>([&](int i) { return uint32_t(a >> i % 2 * 32); });
}

EMULATED __m256i _mm256_set1_epi64x(uint64_t a) {
  return from_lanes<__m256i>([&](int i) { return uint16_t(a >> i % 4 * 16); });
}

EMULATED __m512i _mm512_cvtepu16_epi32(__m256i a) { return __builtin_convertvector(a, __m512i); }
EMULATED __m256i _mm512_cvtepi32_epi16(__m512i a) { return __builtin_convertvector(a, __m256i); }

EMULATED __m512 _mm512_cvtph_ps(__m256i a) {
  return from_lanes<__m512>([&](int i) { return from_float16(a[i]); });
}

EMULATED __m256i _mm512_cvtps_ph(__m512 a, int /* _MM_FROUND_TO_NEAREST_INT */) {
  return from_lanes<__m256i>([&](int i) { return to_float16(a[i]); });
}

EMULATED __m256i _mm512_cvtneps_pbh(__m512 a) {
  return from_lanes<__m256i>([&](int i) { return to_bfloat16(a[i]); });
}

EMULATED __m512i _mm512_unpackhi_epi16(__m512i a, __m512i b) {
  return __m512i(from_lanes<__m512bh>([&](int i) { return __m512bh(i % 2 ? b : a)[i / 8 * 8 + 4 + i % 8 / 2]; }));
}

EMULATED __m512i _mm512_inserti32x4(__m512i a, __m128i b, int quad) {
  return from_lanes<__m512i>([&](int i) { return i / 4 == quad ? b[i % 4] : a[i]; });
}

EMULATED __m512i _mm512_castsi128_si512(__m128i a) { return _mm512_inserti32x4(__m512i{}, a, 0); }

EMULATED __m512 _mm512_permutex2var_ps(__m512 a, __m512i choices, __m512 b) {
  return from_lanes<__m512>([&](int i) { return (choices[i] & 16 ? b : a)[choices[i] % 16]; });
}

EMULATED __m512 _mm512_permutexvar_ps(__m512i choices, __m512 a) { return _mm512_permutex2var_ps(a, choices, a); }

typedef int8_t SignedBytes __attribute__((vector_size(64)));
typedef uint8_t UnsignedBytes __attribute__((vector_size(64)));
typedef int16_t SignedHalves __attribute__((vector_size(64)));
typedef int8_t SixteenBytes __attribute__((vector_size(16)));

EMULATED __m512i _mm512_cvtepi8_epi32(__m128i a) {
  return from_lanes<__m512i>([&](int i) { return uint32_t(SixteenBytes(a)[i]); });
}

EMULATED __m128i _mm512_cvtepi32_epi8(__m512i a) {
  return __m128i(from_lanes<SixteenBytes>([&](int i) { return int8_t(a[i]); }));
}

static inline int sum_of_products(__m512i u, __m512i s, int first, int count) {
  int sum = 0;
  for (int i = first; i < first + count; ++i) sum += UnsignedBytes(u)[i] * SignedBytes(s)[i];
  return sum;
}

EMULATED __m512i _mm512_maddubs_epi16(__m512i u, __m512i s) {
  return __m512i(from_lanes<SignedHalves>([&](int i) {
    const int sum = sum_of_products(u, s, 2 * i, 2);
    return int16_t(sum < INT16_MIN ? INT16_MIN : sum > INT16_MAX ? INT16_MAX : sum);
  }));
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const auto product = [&](int i) { return uint32_t(SignedHalves(a)[i] * SignedHalves(b)[i]); };
  return from_lanes<__m512i>([&](int i) { return product(2 * i) + product(2 * i + 1); });
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i u, __m512i s) {
  return from_lanes<__m512i>([&](int i) { return sum[i] + sum_of_products(u, s, 4 * i, 4); });
}
