// The scale that a quantized cache keeps for one head.
#pragma once

#include <cfloat>

#include "math/numbers.h"

namespace jax_rope {

// A NaN wins.
template <class Real>
JAX_ROPE_INLINE Real larger_magnitude(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
    return a;
  }
#endif
  const auto left = bit_cast<BitsOf<Real>>(std::fabs(a)), right = bit_cast<BitsOf<Real>>(std::fabs(b));
  return bit_cast<Real>(left < right ? right : left);
}

// Maps the head's largest magnitude to the largest of `values`. It is a normal number of the dtype `scales`, or NaN.
template <class Real>
JAX_ROPE_INLINE Real head_scale(Real largest, DType values, DType scales) {
  constexpr bool kWide = sizeof(Real) == 8;
  constexpr Real kLeast = kWide ? DBL_MIN : FLT_MIN, kMost = kWide ? DBL_MAX : FLT_MAX;
  const bool f16 = scales == DType::kF16, bf16 = scales == DType::kBF16, f64 = scales == DType::kF64;
  const Real least = f16   ? 0x1p-14f
                     : f64 ? kLeast
                           : FLT_MIN,
             most = f16    ? 65504
                    : bf16 ? 0x1.FEp127f
                    : f64  ? kMost
                           : FLT_MAX;
  const Real exact = largest / (values == DType::kS8 ? 127 : 448),
             within = exact < least ? least : smaller(exact, most);
  const float single = static_cast<float>(within), half = f16 ? from_f16(to_f16(single)) : from_bf16(to_bf16(single));
  return !(largest <= kMost) ? NAN : f64 ? within : f16 || bf16 ? half : single;
}

}  // namespace jax_rope
