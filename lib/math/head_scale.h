// The scale that a quantized cache keeps for one head.
#pragma once

#include <cfloat>

#include "math/numbers.h"

namespace jax_rope {

// Compares bits, so that a NaN wins.
template <class Real>
JAX_ROPE_INLINE Real larger_magnitude(Real a, Real b) {
  const auto left = bit_cast<BitsOf<Real>>(std::fabs(a)), right = bit_cast<BitsOf<Real>>(std::fabs(b));
  return bit_cast<Real>(left < right ? right : left);
}

// Maps the head's largest magnitude to the largest of `values`. It is a normal number of the dtype `scales`, or NaN.
template <class Real>
JAX_ROPE_INLINE Real head_scale(Real largest, DType values, DType scales) {
  constexpr bool kWide = sizeof(Real) == 8;
  constexpr Real kLeast = kWide ? DBL_MIN : FLT_MIN, kMost = kWide ? DBL_MAX : FLT_MAX;
  if (!(largest <= kMost)) return NAN;
  const Real exact = largest / (values == DType::kS8 ? 127 : 448);
  const auto within = [&](Real least, Real most) { return exact < least ? least : smaller(exact, most); };
  if (scales == DType::kF16) return from_f16(to_f16(within(0x1p-14f, 65504)));
  if (scales == DType::kBF16) return from_bf16(to_bf16(within(FLT_MIN, 0x1.FEp127f)));
  return scales == DType::kF32 ? static_cast<float>(within(FLT_MIN, FLT_MAX)) : within(kLeast, kMost);
}

}  // namespace jax_rope
