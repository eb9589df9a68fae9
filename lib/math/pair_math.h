// The angle and the rotation of one pair of channels, shared by the CPU and CUDA kernels. A "turn" is 2 pi radians.
#pragma once

#include "math/numbers.h"

namespace jax_rope {

template <class Real>
struct CosSin {
  Real cos, sin;
};

// The Taylor series of cos or sin: the sum over k = kFrom, kFrom + 2, ..., kLast of (-square)^((k - kFrom) / 2) / k!.
template <int kFrom, int kLast, class Real>
JAX_ROPE_INLINE Real alternating_series(Real square, double coefficient = 1.0) {
  if constexpr (kFrom == kLast) {
    return static_cast<Real>(coefficient);
  } else {
    const double next = coefficient / ((kFrom + 1) * (kFrom + 2));
    return static_cast<Real>(coefficient) - square * alternating_series<kFrom + 2, kLast>(square, next);
  }
}

// The angle is `quarters` quarter turns plus `angle`, which is within an eighth of a turn.
template <class Real>
JAX_ROPE_INLINE CosSin<Real> reduced_cos_sin(uint32_t quarters, Real angle) {
  constexpr int kOrder = sizeof(Real) == 4 ? 10 : 18;
  const Real square = angle * angle, cos = alternating_series<0, kOrder>(square);
  const Real sin = angle * alternating_series<1, kOrder - 1>(square);
  const Real x = quarters & 1 ? -sin : cos, y = quarters & 1 ? cos : sin;
  return {quarters & 2 ? -x : x, quarters & 2 ? -y : y};
}

// In radians. Range reduction is not exact for a larger angle, so that gives NaN.
constexpr float kLargestAngle = 0x1p50;

// For the position `high * 2^32 + low`.
JAX_ROPE_INLINE bool is_in_range(int32_t low, int32_t high, float frequency) {
  return fabsf(fmaf(high, 0x1p32f, low) * frequency) < kLargestAngle;
}

// An angle less a whole number of steps, of which `steps` holds the low bits.
template <class Real>
struct ReducedAngle {
  uint32_t steps;
  Real angle;
};

// Reduces the unrounded product by steps of `kQuarters` quarter turns. An FMA recovers its rounding error, and the rest
// is in double precision. There are no branches or library calls, so a loop over this vectorises.
template <class Real, int kQuarters>
JAX_ROPE_INLINE ReducedAngle<Real> reduce_angle(double position, double frequency) {
  constexpr double kStepHigh = kQuarters * 0x1.921fb54442d18p+0, kStepLow = kQuarters * 0x1.1a62633145c07p-54;
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  const double product = position * frequency, error = fma(position, frequency, -product);
  const double rounded = fma(product, 1 / kStepHigh, kRounder), steps = rounded - kRounder;
  const double reduced = fma(-steps, kStepLow, fma(-steps, kStepHigh, product)) + error;
  return {static_cast<uint32_t>(bit_cast<uint64_t>(rounded)),
          static_cast<Real>(fabs(product) < kLargestAngle ? reduced : NAN)};
}

template <class Real>
JAX_ROPE_INLINE CosSin<Real> exact_cos_sin(double position, double frequency) {
  const ReducedAngle<Real> reduced = reduce_angle<Real, 1>(position, frequency);
  return reduced_cos_sin(reduced.steps, reduced.angle);
}

// The GPU's own sine and cosine take an eighth as many instructions as the series. They are off by less than 1e-6,
// which suits results of 16 bits.
enum class Trig { kSeries, kHardware };

#ifdef __CUDACC__
// `phase` is in units of 2^-32 turns.
__device__ __forceinline__ CosSin<float> hardware_cos_sin(float phase) {
  constexpr float kRadians = 0x1.921fb54442d18p+2 * 0x1p-32;
  return {__cosf(phase * kRadians), __sinf(phase * kRadians)};
}
#endif

// A frequency in turns per position, as a 64-bit binary fraction. Its product with an integer wraps around, which is an
// exact range reduction. That needs no float64, which many GPUs run at a thirtieth of their usual rate or less.
class FixedPointFrequency {
 public:
  FixedPointFrequency() = default;

  JAX_ROPE_INLINE explicit FixedPointFrequency(float frequency) : frequency_(frequency) {
    using Uint128 = unsigned __int128;
    constexpr Uint128 kPerRadian = Uint128{0x28BE60DB} << 64 | 0x9391054A7F09D5F4;  // 2^96 / 2 pi.
    const uint32_t bits = bit_cast<uint32_t>(frequency), mantissa = (bits & 0x7FFFFF) | 0x800000;
    const uint32_t shift = 96 - 64 + 127 + 23 - (bits >> 23 & 0xFF);
    const uint64_t magnitude = kPerRadian * mantissa >> minimum(shift, 127u);
    fraction_ = frequency < 0 ? -magnitude : magnitude;
  }

  // Beyond these positions, the fraction's own rounding would show.
  JAX_ROPE_INLINE static bool is_exact_at(int64_t position) { return (position >> 34) + uint64_t{1} < 2; }

  JAX_ROPE_INLINE uint64_t fraction() const { return fraction_; }

  // As `exact_cos_sin`.
  template <Trig kTrig = Trig::kSeries>
  JAX_ROPE_INLINE CosSin<float> at(int64_t position) const {
    constexpr float kRadians = 0x1.921fb54442d18p-32;  // A quarter turn is 2^32 of them.
    const uint64_t phase = position * fraction_;
    const float angle = static_cast<int32_t>(phase >> 30) * kRadians;
    const int32_t low = position, high = (position - low) >> 32;
    const bool in_range = is_in_range(low, high, frequency_);
#ifdef __CUDA_ARCH__
    if (kTrig == Trig::kHardware) return hardware_cos_sin(in_range ? static_cast<int32_t>(phase >> 32) : NAN);
#endif
    return reduced_cos_sin((static_cast<uint32_t>(phase >> 32) + (1u << 29)) >> 30, in_range ? angle : NAN);
  }

 private:
  uint64_t fraction_ = 0;
  float frequency_ = 0;
};

// An element of 4 or 8 bytes, as `load_bits` gives it.
struct RawScalar {
  uint64_t bits;
  DType dtype;

  JAX_ROPE_INLINE bool is_integer() const { return dtype != DType::kF32 && dtype != DType::kF64; }
  JAX_ROPE_INLINE double value() const { return decode_double(bits, dtype); }
};

// cos and sin of (position + offset) * frequency, with no float64 where the dtypes allow.
template <class Real, Trig kTrig = Trig::kSeries>
JAX_ROPE_INLINE CosSin<Real> cos_sin_of(RawScalar position, RawScalar offset, RawScalar frequency) {
  if constexpr (std::is_same_v<Real, float>) {
    const int64_t first = decode_integer(position.bits, position.dtype),
                  second = decode_integer(offset.bits, offset.dtype);
    const bool integers = position.is_integer() && (offset.is_integer() || offset.bits == 0);
    if (integers && frequency.dtype == DType::kF32 && FixedPointFrequency::is_exact_at(first) &&
        FixedPointFrequency::is_exact_at(second)) {
      return FixedPointFrequency(bit_cast<float>(static_cast<uint32_t>(frequency.bits)))
          .template at<kTrig>(first + second);
    }
  }
  return exact_cos_sin<Real>(position.value() + offset.value(), frequency.value());
}

// A pair's two channels are called a and b. With tables, they may have different angles.
template <class Real>
struct PairAngles {
  CosSin<Real> a, b;
};

template <class Real>
JAX_ROPE_INLINE CosSin<Real> cos_sin_of(Real angle) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) return FixedPointFrequency(angle).at(1);
#endif
  return exact_cos_sin<Real>(1, angle);
}

// From a pair's two entries in one table: two angles, or else a cosine and a sine.
template <class Real>
JAX_ROPE_INLINE PairAngles<Real> decode_pair(bool are_angles, Real a, Real b) {
  if (!are_angles) return {{a, b}, {a, b}};
  return {cos_sin_of(a), cos_sin_of(b)};
}

// A rotated channel is own * itself + other * its partner.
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
