// Stands in for CUDA's header. The conversions are spelled out, since not every compiler has _Float16.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

struct __half {
  uint16_t bits;
};

struct __half2 {
  __half x, y;
};

inline float __half2float(__half value) {
  const uint32_t exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
  const uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  float magnitude;
  std::memcpy(&magnitude, &bits, sizeof(bits));
  if (exponent == 0) magnitude = fraction * 0x1p-24f;
  return std::copysign(magnitude, 0.5f - (value.bits >> 15));
}

inline __half __float2half_rn(float value) {
  if (std::isnan(value)) return {0x7fff};
  const float magnitude = std::fmin(std::fabs(value), 0x1p16f);  // Which encodes as infinity.
  const int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
  const int significand = std::lrint(std::ldexp(magnitude, 10 - exponent));  // Its leading 1 carries into the exponent.
  return {static_cast<uint16_t>((std::signbit(value) ? 0x8000 : 0) + ((exponent + 14) << 10) + significand)};
}

inline __half2 __floats2half2_rn(float low, float high) { return {__float2half_rn(low), __float2half_rn(high)}; }
