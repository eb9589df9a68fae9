// The arithmetic of one pair of channels, shared by the CPU and CUDA kernels.
#pragma once

#include "math/numbers.h"

namespace jax_rope {

template <class Real>
struct CosSin {
  Real cos, sin;
};

// The sum over k from kFrom up to kLast, in steps of 2, of (-square)^((k - kFrom) / 2) / k!, given 1 / kFrom!.
template <int kFrom, int kLast, class Real>
JAX_ROPE_INLINE Real alternating_series(Real square, double coefficient = 1.0) {
  if constexpr (kFrom == kLast) {
    return static_cast<Real>(coefficient);
  } else {
    const double next = coefficient / ((kFrom + 1) * (kFrom + 2));
    return static_cast<Real>(coefficient) - square * alternating_series<kFrom + 2, kLast>(square, next);
  }
}

// Of the exact product: its rounding error is recovered, and whole quarter turns are removed in double precision. There
// are no branches or library calls, so a loop over this vectorises.
template <class Real>
JAX_ROPE_INLINE CosSin<Real> exact_cos_sin(double position, double frequency) {
  constexpr double kQuarterHigh = 0x1.921fb54442d18p+0, kQuarterLow = 0x1.1a62633145c07p-54;
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  const double product = position * frequency, error = fma(position, frequency, -product);
  const double rounded = fma(product, 1 / kQuarterHigh, kRounder), quarters = rounded - kRounder;
  const double reduced = fma(-quarters, kQuarterLow, fma(-quarters, kQuarterHigh, product)) + error;

  // Past 2^50 radians the reduction fails, and says so.
  const Real angle = static_cast<Real>(fabs(product) < 0x1p50 ? reduced : NAN), square = angle * angle;
  constexpr int kOrder = sizeof(Real) == 4 ? 10 : 18;
  const Real cos = alternating_series<0, kOrder>(square);
  const Real sin = angle * alternating_series<1, kOrder - 1>(square);

  const uint32_t quadrant = static_cast<uint32_t>(bit_cast<uint64_t>(rounded));
  const Real x = quadrant & 1 ? -sin : cos, y = quadrant & 1 ? cos : sin;
  return {quadrant & 2 ? -x : x, quadrant & 2 ? -y : y};
}

// A channel's result is own * itself + other * its partner.
template <class Real>
struct Coefficients {
  Real own, other;

  JAX_ROPE_INLINE Real operator()(Real self, Real partner) const { return own * self + other * partner; }
};

template <class Real>
struct PairCoefficients {
  Coefficients<Real> a, b;

  JAX_ROPE_INLINE PairCoefficients transposed() const { return {{a.own, b.other}, {b.own, a.other}}; }
};

// The two channels may have different entries, so the transpose swaps the sines rather than negating them.
template <class Real>
JAX_ROPE_INLINE PairCoefficients<Real> pair_coefficients(CosSin<Real> a, CosSin<Real> b, Real scale, bool transposed) {
  const Real to_a = -a.sin * scale, to_b = b.sin * scale;
  return {{a.cos * scale, transposed ? to_b : to_a}, {b.cos * scale, transposed ? to_a : to_b}};
}

}  // namespace jax_rope
