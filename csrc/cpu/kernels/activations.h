// The nonlinear functions, on vectors. Each is built on e^x for x <= 0, which cannot overflow.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/operands.h"

namespace hf_paged::HF_PAGED_ISA {

HF_PAGED_INLINE Floats minus_magnitude(Floats x) { return Floats(Words(x) | 0x80000000); }

// x * sigmoid(gate)
HF_PAGED_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats decay = exp_nonpositive(minus_magnitude(gate));
  return (gate < 0.f ? x * decay : x) / (decay + 1.f);
}

HF_PAGED_INLINE Floats tanh(Floats x) {
  // Near zero `1 - decay` would lose its digits, so a continued fraction takes over.
  const Floats square = x * x, decay = exp_nonpositive(2.f * minus_magnitude(x));
  const Floats above = square < 0.5f ? x * ((square + 105.f) * square + 945.f) : x < 0.f ? decay - 1.f : 1.f - decay;
  return above / (square < 0.5f ? (15.f * square + 420.f) * square + 945.f : 1.f + decay);
}

// x times the normal distribution's area below x.
HF_PAGED_INLINE Floats gelu(Floats x) {
  // The area beyond |x| is e^(-x^2 / 2) t P(t), where P is a least-squares fit.
  const Floats t = 4.f / (4.f - minus_magnitude(x));
  constexpr float kFit[] = {0.0454191002f, 0.0764962668f, 0.00981229561f, 0.113473906f,
                            0.0834125565f, 0.101337267f,  0.0996329796f};
  Floats fit = splat(-0.0295845989f);
  HF_PAGED_UNROLL for (float coefficient : kFit) fit = mul_add(fit, t, splat(coefficient));
  const Floats tail = exp_nonpositive(-0.5f * x * x) * t * fit;
  return x * (x < 0.f ? tail : 1.f - tail);
}

HF_PAGED_INLINE Floats activated(Floats x, Activation activation) {
  if (activation == Activation::silu) return times_sigmoid(x, x);
  if (activation == Activation::relu) return max(Floats{}, x);
  if (activation == Activation::gelu) return gelu(x);
  // (1 + tanh(u)) / 2 is sigmoid(2 u), and the constant is 2 sqrt(2 / pi).
  return times_sigmoid(x, 1.59576912f * x * (1.f + 0.044715f * x * x));
}

}  // namespace hf_paged::HF_PAGED_ISA
