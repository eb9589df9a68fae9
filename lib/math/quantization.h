// The scale that a float8 or int8 KV cache stores beside each head.
#pragma once

#include <cfloat>

#include "math/numbers.h"

namespace jax_rope {

// max(|a|, |b|), which is NaN if either is.
template <class Real>
JAX_ROPE_INLINE Real max_abs(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
    return a;
  }
#endif
  const auto left = bit_cast<BitsOf<Real>>(std::fabs(a)), right = bit_cast<BitsOf<Real>>(std::fabs(b));
  return bit_cast<Real>(left < right ? right : left);
}

// The scale that maps a head's largest magnitude to the largest number of the dtype `values`. It is rounded to a normal
// number of the dtype `scales`, and is NaN if the head is not finite.
template <class Real>
JAX_ROPE_INLINE Real quantization_scale(Real largest, DType values, DType scales) {
  constexpr bool kDouble = sizeof(Real) == 8;
  constexpr Real kMin = kDouble ? DBL_MIN : FLT_MIN, kMax = kDouble ? DBL_MAX : FLT_MAX;
  const bool f16 = scales == DType::kF16, bf16 = scales == DType::kBF16, f64 = scales == DType::kF64;
  const Real min = f16 ? 0x1p-14f : f64 ? kMin : FLT_MIN, max = f16 ? 65504 : bf16 ? 0x1.FEp127f : f64 ? kMax : FLT_MAX;
  const Real exact = largest / (values == DType::kS8 ? 127 : 448), clamped = exact < min ? min : minimum(exact, max);
  const float single = static_cast<float>(clamped), half = f16 ? from_f16(to_f16(single)) : from_bf16(to_bf16(single));
  return !(largest <= kMax) ? NAN : f64 ? clamped : f16 || bf16 ? half : single;
}

}  // namespace jax_rope
