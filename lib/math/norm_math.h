// The arithmetic of a norm and of its backward pass, shared by the CPU and CUDA kernels.
#pragma once

#include "math/numbers.h"

namespace jax_rope {

template <class Real>
JAX_ROPE_INLINE Real inverse_root(Real value) {
#ifdef __CUDA_ARCH__
  return rsqrt(value);
#else
  return 1 / std::sqrt(value);
#endif
}

// Means over the channels that one norm covers, where d is a value less the pivot, and g is its cotangent times its
// weight. A layer norm's pivot is a first estimate of the mean, so a large mean costs no accuracy. An RMS norm has
// only `squares` and `products`, and the forward pass has no g.
template <class Real>
struct Moments {
  Real pivot = 0;
  Real values = 0, squares = 0;       // Of d and d * d.
  Real cotangents = 0, products = 0;  // Of g and g * d.

  JAX_ROPE_INLINE Moments averaged(Real per_count, bool centered) const {
    return {pivot, centered ? values * per_count : 0, squares * per_count, centered ? cotangents * per_count : 0,
            products * per_count};
  }
};

constexpr int kMoments = sizeof(Moments<float>) / sizeof(float);

// Its methods take numbers, or vectors of them. By default it changes nothing.
template <class Real>
class Normaliser {
 public:
  Normaliser() = default;

  JAX_ROPE_INLINE Normaliser(const Moments<Real>& means, Real eps) {
    const Real mean = means.values, variance = means.squares - mean * mean;
    // Times zero, squares that overflowed give NaN. Their inverse root would be 0, and the head silently all zeros.
    inverse_ = inverse_root((variance < 0 ? 0 : variance) + eps) + means.squares * 0;
    shift_ = mean * inverse_;
    // In this order, no factor underflows where the values are large.
    radial_ = (means.products - mean * means.cotangents) * inverse_ * inverse_;
    drift_ = means.cotangents * inverse_;
  }

  // Before the weight and the bias.
  template <bool kCentered = true, class Values>
  JAX_ROPE_INLINE Values unit(Values d) const {
    return kCentered ? d * inverse_ - shift_ : d * inverse_;
  }

  // The value's cotangent, given its `unit`.
  template <bool kCentered = true, class Values>
  JAX_ROPE_INLINE Values pull_back(Values unit, Values g) const {
    return g * inverse_ - (kCentered ? unit * radial_ + drift_ : unit * radial_);
  }

 private:
  Real inverse_ = 1, shift_ = 0, radial_ = 0, drift_ = 0;
};

}  // namespace jax_rope
