// The activation functions.
#pragma once

#include <cmath>

#include "cuda/api.h"
#include "cuda/kernels/elements.cuh"

namespace hf_paged::cuda {

__device__ __forceinline__ float activated(float x, Activation activation) {
  constexpr float kSqrtHalf = 0.7071067811865476f, kSqrtTwoOverPi = 0.7978845608028654f;
  if (activation == Activation::kRelu) return x < 0 ? 0 : x;  // Unlike `fmaxf`, this keeps a NaN.
  if (activation == Activation::kGelu) return 0.5f * x * (1 + erff(kSqrtHalf * x));
  // `(1 + tanh(y)) / 2` is the sigmoid of `2 * y`, so the last two differ only in that argument.
  const float logit = activation == Activation::kSilu ? x : 2 * kSqrtTwoOverPi * (x + 0.044715f * x * x * x);
  return x / (1 + expf(-logit));
}

}  // namespace hf_paged::cuda
